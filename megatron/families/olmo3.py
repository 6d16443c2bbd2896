"""OLMo 3: a window in some layers, which have rotary parameters of their own."""

from megatron.config import ModelConfig
from megatron.families import llama_style, olmo_style, rotary, windows
from megatron.families.family import Family, Fields
from megatron.families.settings import Settings


def _read(settings: Settings) -> Fields:
    return olmo_style.read(settings) | windows.read_layer_types(settings) | rotary.read_by_layer_kind(settings)


def _export_notes(config: ModelConfig) -> list[str]:
    notes = rotary.export_notes_by_layer_kind(config)
    if config.local_rotary_base not in (None, config.rope_theta):
        notes.append("transformers 4 gives all of this family's layers one base; load the export with transformers 5")
    return notes


FAMILY = Family(
    model_type="olmo3",
    model_class="Olmo3ForCausalLM",
    renamed=llama_style.RENAMED,
    read=_read,
    write=lambda config: rotary.write_by_layer_kind(config) | windows.write_layer_types(config),
    write_legacy=rotary.write_legacy,
    export_notes=_export_notes,
    base_model="model",
    modules=olmo_style.MODULES,
    buffers=llama_style.BUFFERS,
    overrides_tokenizer=llama_style.generic_tokenizer_differs,
)

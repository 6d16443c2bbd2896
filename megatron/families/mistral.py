"""Mistral: a sliding window in every layer, or in none."""

from megatron.config import ModelConfig
from megatron.families import llama_style, rotary
from megatron.families.family import Family, Fields
from megatron.families.settings import Settings, require


def _read(settings: Settings) -> Fields:
    window = settings["sliding_window"]
    # AutoModel loads a config with layer_types as a Ministral, which follows them. MistralForCausalLM ignores them.
    for kind in settings.get("layer_types") or ():
        require("Mistral's layer_types", kind, "sliding_attention" if window else "full_attention")
    return llama_style.read(settings) | rotary.read(settings) | {"attention_window": window}


def _write(config: ModelConfig) -> Fields:
    return rotary.write(config) | {"sliding_window": config.attention_window}


FAMILY = Family(
    model_type="mistral",
    model_class="MistralForCausalLM",
    renamed=llama_style.RENAMED,
    read=_read,
    write=_write,
    write_legacy=rotary.write_legacy,
    export_notes=rotary.export_notes,
    base_model="model",
    modules=llama_style.MODULES,
    buffers=llama_style.BUFFERS,
    overrides_tokenizer=llama_style.generic_tokenizer_differs,
)

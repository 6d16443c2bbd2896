"""Qwen3: a norm over each head of the queries and the keys, and a window in some layers."""

from megatron.families import llama_style, rotary, windows
from megatron.families.family import Family, Fields
from megatron.families.settings import Settings


def _read(settings: Settings) -> Fields:
    llama_style.refuse_attention_bias(settings)
    fields = llama_style.read(settings) | rotary.read(settings) | windows.read_layer_types(settings)
    return fields | {"qk_layernorm": True}


FAMILY = Family(
    model_type="qwen3",
    model_class="Qwen3ForCausalLM",
    renamed=llama_style.RENAMED,
    harmless=("use_sliding_window", "max_window_layers"),  # transformers expands them into layer_types
    read=_read,
    write=lambda config: rotary.write(config) | windows.write_switched_layer_types(config),
    write_legacy=lambda config: rotary.write_legacy(config) | windows.write_max_window_layers(config),
    export_notes=lambda config: rotary.export_notes(config) + windows.max_window_layers_notes(config),
    base_model="model",
    modules=llama_style.MODULES | llama_style.QK_NORMS,
    buffers=llama_style.BUFFERS,
)

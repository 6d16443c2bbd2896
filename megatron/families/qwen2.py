"""Qwen2: a bias in the QKV projection alone, and a window in some layers."""

from collections.abc import Collection

from megatron.families import llama_style, rotary, windows
from megatron.families.family import Family, Fields
from megatron.families.settings import Settings


def _read(settings: Settings) -> Fields:
    settings.require("use_mrope", None, False)
    fields = llama_style.read(settings) | rotary.read(settings) | windows.read_layer_types(settings)
    return fields | {"add_qkv_bias": True}


def _overrides_tokenizer(tokenizer_class: str, files: Collection[str]) -> bool:
    """AutoTokenizer takes any tokenizer beside this model for Qwen2's."""
    return tokenizer_class.removesuffix("Fast") != "Qwen2Tokenizer"


FAMILY = Family(
    model_type="qwen2",
    model_class="Qwen2ForCausalLM",
    renamed=llama_style.RENAMED,
    # transformers folds these two into sliding_window and layer_types.
    harmless=("use_sliding_window", "max_window_layers"),
    read=_read,
    write=lambda config: rotary.write(config) | windows.write_switched_layer_types(config),
    write_legacy=lambda config: rotary.write_legacy(config) | windows.write_max_window_layers(config),
    export_notes=lambda config: rotary.export_notes(config) + windows.max_window_layers_notes(config),
    base_model="model",
    modules=llama_style.MODULES,
    buffers=llama_style.BUFFERS,
    overrides_tokenizer=_overrides_tokenizer,
)

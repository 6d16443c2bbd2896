"""Qwen2: a bias in the QKV projection alone, and a window in some layers."""

from collections.abc import Collection

from megatron.config import ModelConfig
from megatron.families import llama_style, rotary
from megatron.families.family import Family, Fields
from megatron.families.settings import Settings
from megatron.families.windows import read_windows, write_layer_kinds

_LOCAL, _FULL = "sliding_attention", "full_attention"


def _read(settings: Settings) -> Fields:
    settings.require("use_mrope", None, False)
    windows = read_windows(settings, "sliding_window", "layer_types", local=_LOCAL, full=_FULL)
    return llama_style.read(settings) | windows | {"add_qkv_bias": True}


def _write(config: ModelConfig) -> Fields:
    kinds = write_layer_kinds(config, local=_LOCAL, full=_FULL)
    return rotary.write(config) | {
        "use_sliding_window": _LOCAL in kinds,
        "sliding_window": config.attention_window,
        "layer_types": kinds,
    }


def _write_legacy(config: ModelConfig) -> Fields:
    """transformers 4 gives a window to every layer from max_window_layers on."""
    fields = rotary.write_legacy(config)
    kinds = write_layer_kinds(config, local=_LOCAL, full=_FULL)
    if _LOCAL in kinds:
        fields["max_window_layers"] = kinds.index(_LOCAL)
    return fields


def _export_notes(config: ModelConfig) -> list[str]:
    first = _write_legacy(config).get("max_window_layers")
    if first is None or all(config.window(index) for index in range(first, config.num_layers)):
        return []
    return [f"readers that do not know layer_types will give every layer from {first} on a window"]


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
    write=_write,
    write_legacy=_write_legacy,
    export_notes=_export_notes,
    base_model="model",
    modules=llama_style.MODULES,
    buffers=llama_style.BUFFERS,
    overrides_tokenizer=_overrides_tokenizer,
)

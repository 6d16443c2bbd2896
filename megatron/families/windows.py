"""Sliding windows in some layers, which several families have."""

from collections.abc import Sequence

from megatron.config import ModelConfig
from megatron.families.family import Fields
from megatron.families.settings import Settings, require

LOCAL, FULL = "sliding_attention", "full_attention"  # the entries of layer_types


def read_windows(settings: Settings, size: str, kinds: str, *, local: str, full: str) -> Fields:
    """`size` and `kinds` name the settings that hold the window's size and the kind of each layer."""
    window = settings[size]
    layer_kinds: Sequence[str] = settings[kinds]
    for kind in layer_kinds:
        require(kinds, kind, full, local)
    layers = tuple(index for index, kind in enumerate(layer_kinds) if kind == local)
    return {"attention_window": window, "attention_window_layers": layers} if window and layers else {}


def write_layer_kinds(config: ModelConfig, *, local: str, full: str) -> list[str]:
    return [local if config.window(index) else full for index in range(config.num_layers)]


def read_layer_types(settings: Settings) -> Fields:
    return read_windows(settings, "sliding_window", "layer_types", local=LOCAL, full=FULL)


def write_layer_types(config: ModelConfig) -> Fields:
    """For a family that builds the window's mask, and so needs its size, even if no layer has one."""
    kinds = write_layer_kinds(config, local=LOCAL, full=FULL)
    return {"sliding_window": config.attention_window or 4096, "layer_types": kinds}


def write_switched_layer_types(config: ModelConfig) -> Fields:
    """For a family that has a switch for its windows."""
    switch = {"use_sliding_window": config.windows is not None, "sliding_window": config.attention_window}
    return write_layer_types(config) | switch


def write_max_window_layers(config: ModelConfig) -> Fields:
    """Before layer_types, Qwen's models gave a window to every layer from max_window_layers on."""
    kinds = write_layer_kinds(config, local=LOCAL, full=FULL)
    return {"max_window_layers": kinds.index(LOCAL)} if LOCAL in kinds else {}


def max_window_layers_notes(config: ModelConfig) -> list[str]:
    first = write_max_window_layers(config).get("max_window_layers")
    if first is None or all(config.window(index) for index in range(first, config.num_layers)):
        return []
    return [f"readers that do not know layer_types will give every layer from {first} on a window"]

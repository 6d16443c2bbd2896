"""Sliding windows in some layers, which several families have."""

from collections.abc import Sequence

from megatron.config import ModelConfig
from megatron.families.family import Fields
from megatron.families.settings import Settings, require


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

"""The files of a peft adapter, and where the logical factors lie in them."""

from pathlib import Path

from megatron.checkpointing.source import logical_tensors
from megatron.config import ModelConfig
from megatron.config.lora import TARGETS
from megatron.families.adapters import linear_paths
from megatron.families.family import Family
from megatron.families.tensors import Stored
from megatron.parallel.adapters import A, B

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # in peft's order of preference


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


def stored_factors(family: Family, config: ModelConfig) -> dict[str, Stored]:
    """By peft's key. A fused layer's B has its rows in the layer's order, and no factor is ever transposed."""
    logical, paths = logical_tensors(config), linear_paths(family)
    stored = {}
    for layer in range(config.num_layers):
        for target in config.adapter_targets:
            module = f"base_model.model.{paths[target].format(layer)}"
            parts = [logical[f"layers.{layer}.{part}.{B}"] for part in TARGETS[target]]
            head_size = config.kv_channels if family.interleaved and len(parts) > 1 else None
            stored[f"{module}.{A}.weight"] = Stored([logical[f"layers.{layer}.{target}.{A}"]], transposed=False)
            stored[f"{module}.{B}.weight"] = Stored(parts, transposed=False, head_size=head_size)
    return stored

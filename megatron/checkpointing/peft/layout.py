"""The files of a peft adapter, and where the logical factors lie in them."""

from pathlib import Path

from megatron.checkpointing.source import logical_tensors
from megatron.config import ModelConfig
from megatron.config.lora import TARGETS
from megatron.families.adapters import adapted_modules
from megatron.families.family import Family
from megatron.families.tensors import Stored
from megatron.parallel.adapters import A, B

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # in peft's order of preference


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


def stored_factors(family: Family, config: ModelConfig) -> dict[str, Stored]:
    """By peft's key. A fused layer's B has its rows in the layer's order, and no factor is ever transposed."""
    logical, stored = logical_tensors(config), {}
    for target in config.adapter_targets:
        for owner, path in adapted_modules(family, config, target).items():
            module = f"base_model.model.{path}"
            parts = [logical[f"{owner}.{part}.{B}"] for part in TARGETS[target]]
            head_size = config.kv_channels if family.interleaved and len(parts) > 1 else None
            stored[f"{module}.{A}.weight"] = Stored([logical[f"{owner}.{target}.{A}"]], transposed=False)
            stored[f"{module}.{B}.weight"] = Stored(parts, transposed=False, head_size=head_size)
    return stored

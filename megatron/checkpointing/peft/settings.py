"""Reads adapter_config.json. A setting that Lockstep cannot follow is refused by name."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron.config import ModelConfig
from megatron.config.lora import ALL_LINEAR
from megatron.errors import UsageError
from megatron.families.adapters import adapted_modules, is_named, linear_paths, routing_paths
from megatron.families.family import Family

_READ = (
    "base_model_name_or_path",
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    "target_modules",
    "exclude_modules",
)
_HARMLESS = (
    *("peft_version", "auto_mapping", "inference_mode", "runtime_config"),
    "fan_in_fan_out",  # peft sets it from each layer's class
    # These matter only together with a setting that is refused.
    *("layers_pattern", "megatron_core", "qalora_group_size", "ensure_weight_tying"),
    *("loftq_config", "corda_config", "eva_config"),
)
_ALLOWED: Mapping[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    "bias": ("none",),
    "revision": (None, "main"),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # the others may change the base's weights
}
_WAY_OUT = "merge the adapter with peft's merge_and_unload, and load the model that this gives"


def refuse_unsupported(settings: Mapping[str, Any]) -> None:
    """Any setting that is not listed above must be off, so that a newer peft's variants are refused too."""
    if "peft_type" not in settings:
        raise UsageError("it has no peft_type, so it is not the config of an adapter")
    refused = []
    for name, value in settings.items():
        is_off = value is None or value is False or value in ([], {})
        is_allowed = value in _ALLOWED[name] if name in _ALLOWED else is_off
        if not is_allowed and name not in (*_READ, *_HARMLESS):
            refused.append(f"{name} {value!r}")
    if refused:
        raise UsageError(f"{' and '.join(refused)} is not supported; {_WAY_OUT}")


def with_adapter(base: ModelConfig, family: Family, settings: Mapping[str, Any]) -> ModelConfig:
    """The defaults are peft's."""
    rank, alpha, dropout = settings.get("r", 8), settings.get("lora_alpha", 8), settings.get("lora_dropout", 0.0)
    is_stabilized = settings.get("use_rslora", False)
    if type(rank) is not int or rank < 1:
        raise UsageError(f"r must be a positive whole number, not {rank!r}")
    for name, value in (("lora_alpha", alpha), ("lora_dropout", dropout)):
        if type(value) not in (int, float):
            raise UsageError(f"{name} must be a number, not {value!r}")
    if not isinstance(is_stabilized, bool):
        raise UsageError(f"use_rslora must be true or false, not {is_stabilized!r}")
    if is_stabilized:  # rsLoRA divides alpha by the root of the rank
        alpha *= math.sqrt(rank)
    targets = _targets(family, base, settings)
    return replace(base, lora_rank=rank, lora_alpha=float(alpha), lora_dropout=float(dropout), lora_targets=targets)


def _targets(family: Family, base: ModelConfig, settings: Mapping[str, Any]) -> tuple[str, ...]:
    if routing := _chosen(settings, routing_paths(family, base)):
        raise UsageError(
            f"target_modules names {routing[0]}, but routed experts, routers and their like take no adapter; {_WAY_OUT}"
        )
    targets = []
    for target in linear_paths(family):
        paths = list(adapted_modules(family, base, target).values())
        chosen = _chosen(settings, paths)
        if chosen and chosen == paths:
            targets.append(target)
        elif chosen:
            raise UsageError(f"it adapts {chosen[0]}, but not that module in every layer; {_WAY_OUT}")
    if not targets:
        raise UsageError(f"target_modules {settings.get('target_modules')!r} names no linear layer within the layers")
    return tuple(targets)


def _chosen(settings: Mapping[str, Any], paths: list[str]) -> list[str]:
    named = [path for path in paths if _matches(settings, "target_modules", path)]
    return [path for path in named if not _matches(settings, "exclude_modules", path)]


def _matches(settings: Mapping[str, Any], name: str, path: str) -> bool:
    """The setting is a list of the endings of paths, or one regular expression for whole paths."""
    value = settings.get(name) or []
    if isinstance(value, list):
        return any(is_named(path, str(ending)) for ending in value)
    try:
        return value == ALL_LINEAR or re.fullmatch(value, path) is not None
    except (re.error, TypeError) as error:
        raise UsageError(f"{name} {value!r} is neither a list of names nor a regular expression") from error

"""transformers' `rope_parameters`, in both directions. Its older keys for the same settings are the legacy ones."""

import math
from collections.abc import Mapping
from typing import Any

from megatron.config import ModelConfig
from megatron.config.architecture import SCALING_FIELDS
from megatron.errors import UsageError
from megatron.families.family import Fields
from megatron.families.settings import Settings, require
from megatron.families.windows import FULL, LOCAL
from megatron.model.rotary_scaling import PARAMETER_NAMES, scaling_parameters

ORIGINAL_LENGTH, PARTIAL = "original_max_position_embeddings", "partial_rotary_factor"
# A config may also have these beside its rope_parameters, where an old value would contradict a new one.
TOP_LEVEL_KEYS = (ORIGINAL_LENGTH, PARTIAL, "rope_theta")
_KNOWN_PARAMETERS = {"rope_type", "type", "mscale", "mscale_all_dim", *TOP_LEVEL_KEYS, *PARAMETER_NAMES.values()}


def read(settings: Settings, *, partial: bool = False) -> Fields:
    """For a family whose layers share their parameters. With `partial`, it can rotate a part of each head."""
    parameters = dict(settings["rope_parameters"])
    if any(isinstance(value, Mapping) for value in parameters.values()):
        raise UsageError("rope_parameters for each kind of layer are not supported; this family's layers share theirs")
    original_length = settings.get(ORIGINAL_LENGTH)
    if original_length is not None:  # transformers prefers it to the one among the parameters
        parameters[ORIGINAL_LENGTH] = original_length
    for name in (PARTIAL, "rope_theta"):
        used = parameters.get(name, 1)
        if settings.get(name) not in (None, used):
            raise UsageError(
                f"{name} {settings[name]!r} is not supported: transformers 5 uses {used!r} for this config; "
                "make them agree"
            )
    return _read_parameters(parameters, settings, partial)


def read_by_layer_kind(settings: Settings) -> Fields:
    """For a family that has one set of parameters for the layers with a window, and one for the others."""
    by_kind, kinds = settings["rope_parameters"], settings["layer_types"]
    if outside := sorted(by_kind.keys() - {FULL, LOCAL}):
        raise UsageError(
            f"rope_parameters.{outside[0]} is not supported: transformers ignores it in this family; "
            f"move it into rope_parameters.{FULL} or rope_parameters.{LOCAL}"
        )
    for parameters in by_kind.values():
        # transformers does not follow other values of these two in the parameters of one kind of layer.
        require("rope_parameters.truncate", parameters.get("truncate"), None, True)
        require("rope_parameters.type", parameters.get("type"), None, parameters.get("rope_type"))
    full = _read_parameters(by_kind[FULL], settings, partial=False)
    if LOCAL not in kinds:
        return full
    if not settings["sliding_window"]:
        raise UsageError(f"layer_types has {LOCAL}, but sliding_window gives no size; set it")
    local = _read_parameters(by_kind[LOCAL], settings, partial=False)
    if local["rope_scaling"] is None:
        return full | {"rope_local_theta": local["rope_theta"]}
    if local != full and FULL in kinds:
        raise UsageError(
            f"rope_parameters.{LOCAL} with a scaling of its own is not supported; "
            f"Lockstep leaves those layers unscaled, or gives them the parameters of {FULL}"
        )
    return local


def _read_parameters(parameters: Mapping[str, Any], settings: Settings, partial: bool) -> Fields:
    kind = parameters.get("rope_type", "default")
    require("rope_type", kind, "default", *SCALING_FIELDS)
    for name, value in parameters.items():
        if name not in _KNOWN_PARAMETERS:
            require(f"rope_parameters.{name}", value, None)
    if not partial:
        require(PARTIAL, parameters.get(PARTIAL), None, 1)
    fields = {
        "use_rotary_position_embeddings": True,
        "rotary_percent": parameters.get(PARTIAL),
        "rope_theta": parameters["rope_theta"],
        "rope_scaling": None if kind == "default" else kind,
    }
    if kind == "default":
        return fields
    parameters = _with_implied_values(parameters, settings["max_position_embeddings"])
    return fields | {field: parameters.get(PARAMETER_NAMES[field]) for field in SCALING_FIELDS[kind]}


def _with_implied_values(given: Mapping[str, Any], context_length: int) -> Fields:
    """A scaling's parameters, with those that transformers derives from others when they are left out."""
    parameters = {ORIGINAL_LENGTH: context_length, **given}
    kind = parameters["rope_type"]
    _require_positive(parameters, ORIGINAL_LENGTH)
    if parameters.get("factor") is None and kind in ("yarn", "longrope"):
        parameters["factor"] = context_length / parameters[ORIGINAL_LENGTH]
    _require_positive(parameters, "factor")
    if kind != "yarn":
        return parameters
    parameters["truncate"] = bool(parameters.get("truncate", True))
    for name in ("beta_fast", "beta_slow"):
        parameters[name] = parameters.get(name) or None  # zero also means the default
    if parameters.get("attention_factor") is None and parameters.get("mscale") and parameters.get("mscale_all_dim"):
        _require_positive(parameters, "mscale", "mscale_all_dim")
        growth = 0.1 * math.log(max(parameters["factor"], 1))
        numerator, denominator = (1 + growth * parameters[name] for name in ("mscale", "mscale_all_dim"))
        parameters["attention_factor"] = numerator / denominator
    return parameters


def _require_positive(parameters: Mapping[str, Any], *names: str) -> None:
    for name in names:
        value = parameters.get(name)
        if not isinstance(value, int | float) or not value > 0:
            raise UsageError(f"rope_parameters.{name} must be a positive number, not {value!r}")


def write(config: ModelConfig, *, partial: bool = False) -> Fields:
    parameters = {**scaling_parameters(config), "rope_theta": float(config.rope_theta)}
    if partial:
        parameters[PARTIAL] = float(config.rotary_percent)
    return {"rope_parameters": parameters}


def write_by_layer_kind(config: ModelConfig) -> Fields:
    full = write(config)["rope_parameters"]
    local = dict(full)
    if config.rope_local_theta is not None:
        local = {"rope_type": "default", "rope_theta": float(config.rope_local_theta)}
    return {"rope_parameters": {FULL: full, LOCAL: local}}


def write_legacy(config: ModelConfig) -> Fields:
    """transformers 5 prefers `rope_scaling` to `rope_parameters`, so these keys must say everything too."""
    scaling = {**scaling_parameters(config), "type": config.rope_scaling} if config.rope_scaling else None
    fields: Fields = {"rope_theta": float(config.rope_theta), "rope_scaling": scaling}
    if config.rope_scaling == "longrope":  # transformers 4 looks for its threshold only here
        fields[ORIGINAL_LENGTH] = config.rope_original_max_position_embeddings
    return fields


def has_implied_factor(config: ModelConfig) -> bool:
    """Whether the scaling's factor is the ratio of the two lengths, which is what older readers take it for."""
    return config.rope_scaling_factor == context_length(config) / config.rope_original_max_position_embeddings


def context_length(config: ModelConfig) -> int:
    """A rotary model of ours need not state one, but transformers' configs do."""
    return config.max_position_embeddings or 2048


def export_notes(config: ModelConfig) -> list[str]:
    if config.rope_scaling != "longrope" or has_implied_factor(config):
        return []
    return [
        f"LongRoPE's factor {config.rope_scaling_factor} is not the ratio of the two context lengths, "
        "which transformers 4 assumes; load the export with transformers 5"
    ]


def export_notes_by_layer_kind(config: ModelConfig) -> list[str]:
    notes = export_notes(config)
    if config.rope_scaling and config.windows and config.rope_local_theta is None:
        notes.append("transformers 4 does not scale the layers with a window; load the export with transformers 5")
    return notes

"""transformers' `rope_parameters`, in both directions."""

from collections.abc import Mapping

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.families.family import Fields
from megatron.families.settings import Settings, require

_FACTOR = {"factor": "rope_scaling_factor"}
# For each rope_type: transformers' name -> ModelConfig's.
_SCALINGS: Mapping[str, Mapping[str, str]] = {
    "default": {},
    "linear": _FACTOR,
    "llama3": {
        **_FACTOR,
        "low_freq_factor": "rope_low_freq_factor",
        "high_freq_factor": "rope_high_freq_factor",
        "original_max_position_embeddings": "rope_original_max_position_embeddings",
    },
}
_KNOWN_PARAMETERS = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}.union(*_SCALINGS.values())


def read(settings: Settings) -> Fields:
    parameters = dict(settings["rope_parameters"])
    if any(isinstance(value, Mapping) for value in parameters.values()):
        raise UsageError("rope_parameters for each kind of layer are not supported; Lockstep's layers share theirs")
    original_length = settings.get("original_max_position_embeddings")
    if original_length is not None:  # transformers prefers it to the one among the parameters
        parameters["original_max_position_embeddings"] = original_length
    kind = parameters.get("rope_type", "default")
    require("rope_type", kind, *_SCALINGS)
    for name, value in parameters.items():
        if name not in _KNOWN_PARAMETERS:
            require(f"rope_parameters.{name}", value, None)
    settings.require("partial_rotary_factor", None, 1)
    require("partial_rotary_factor", parameters.get("partial_rotary_factor"), None, 1)
    return {
        "use_rotary_position_embeddings": True,
        "rope_theta": parameters["rope_theta"],
        "rope_scaling": None if kind == "default" else kind,
        **{ours: parameters[name] for name, ours in _SCALINGS[kind].items()},
    }


def write(config: ModelConfig) -> Fields:
    return {"rope_parameters": {**_scaling(config), "rope_theta": float(config.rope_theta)}}


def write_legacy(config: ModelConfig) -> Fields:
    scaling = {**_scaling(config), "type": config.rope_scaling} if config.rope_scaling else None
    return {"rope_theta": float(config.rope_theta), "rope_scaling": scaling}


def _scaling(config: ModelConfig) -> Fields:
    kind = config.rope_scaling or "default"
    require("rope_scaling", kind, *_SCALINGS)
    return {"rope_type": kind, **{name: getattr(config, ours) for name, ours in _SCALINGS[kind].items()}}

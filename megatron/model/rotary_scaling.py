"""The parameters of a rotary scaling in transformers' terms, and YaRN's and LongRoPE's frequencies by its formulas."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch

from megatron.config import ModelConfig
from megatron.config.architecture import SCALING_FIELDS

# ModelConfig's name -> the key in transformers' `rope_parameters`.
PARAMETER_NAMES = {
    "rope_scaling_factor": "factor",
    "rope_original_max_position_embeddings": "original_max_position_embeddings",
    "rope_low_freq_factor": "low_freq_factor",
    "rope_high_freq_factor": "high_freq_factor",
    "rope_attention_factor": "attention_factor",
    "rope_beta_fast": "beta_fast",
    "rope_beta_slow": "beta_slow",
    "rope_truncate": "truncate",
    "rope_short_factors": "short_factor",
    "rope_long_factors": "long_factor",
}


class ScaledFrequencies(NamedTuple):
    """Plain numbers, since a cached tensor would keep the device and the mode of the call that made it."""

    short: list[float]  # for a sequence within the original context
    long: list[float]
    attention_factor: float


def scaling_parameters(config: ModelConfig) -> dict[str, Any]:
    """`rope_parameters` without the base."""
    parameters: dict[str, Any] = {"rope_type": config.rope_scaling or "default"}
    for field in SCALING_FIELDS[config.rope_scaling] if config.rope_scaling else ():
        value = getattr(config, field)
        if value is not None:
            parameters[PARAMETER_NAMES[field]] = list(value) if isinstance(value, tuple) else value
    return parameters


@lru_cache(maxsize=16)
def scaled_frequencies(config: ModelConfig) -> ScaledFrequencies:
    from transformers import PreTrainedConfig  # slow to import
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    assert config.rope_scaling is not None
    original = config.rope_original_max_position_embeddings
    # A model with one head, all of which rotates. These are set afterwards, so that no check of a whole model runs.
    theirs = PreTrainedConfig()
    vars(theirs).update(
        hidden_size=config.rotary_channels,
        num_attention_heads=1,
        max_position_embeddings=original,
        rope_parameters=scaling_parameters(config) | {"rope_theta": config.rope_theta},
    )
    formula = ROPE_INIT_FUNCTIONS[config.rope_scaling]
    with torch.device("cpu"):
        (short, factor), (long, _) = (formula(theirs, seq_len=length) for length in (original, original + 1))
    return ScaledFrequencies(short.tolist(), long.tolist(), factor)

"""Rotary positions: channel i turns with channel i + half, as in transformers' Llama."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron.config import ModelConfig
from megatron.kernels.elementwise import rotate


class Rotation(NamedTuple):
    """Made afresh for each pass and never stored in a module, so casting the model cannot round the angles."""

    cos: Tensor  # [s, b or 1, 1, rotating channels / 2], fp32
    sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, config: ModelConfig) -> "Rotation":
        """`positions` is [b or 1, s]."""
        angles = positions.T[:, :, None, None].float() * _frequencies(config, positions.device)
        return cls(angles.cos(), angles.sin())

    def __call__(self, heads: Tensor) -> Tensor:
        return rotate(heads, self.cos, self.sin)


def _frequencies(config: ModelConfig, device: torch.device) -> Tensor:
    channels = config.rotary_channels
    plain = 1.0 / config.rope_theta ** (torch.arange(0, channels, 2, dtype=torch.float32, device=device) / channels)
    if config.rope_scaling is None:
        return plain
    slowed = plain / config.rope_scaling_factor
    if config.rope_scaling == "linear":
        return slowed
    # llama3: channels that turned often within the original context stay, the slow ones slow down, and the rest blend.
    turns = plain * config.rope_original_max_position_embeddings / (2 * torch.pi)
    low, high = config.rope_low_freq_factor, config.rope_high_freq_factor
    return torch.lerp(slowed, plain, ((turns - low) / (high - low)).clamp(0, 1))

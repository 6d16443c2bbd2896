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
        channels = config.rotary_channels
        exponents = torch.arange(0, channels, 2, dtype=torch.float32, device=positions.device) / channels
        angles = positions.T[:, :, None, None].float() * (1.0 / config.rope_theta**exponents)
        return cls(angles.cos(), angles.sin())

    def __call__(self, heads: Tensor) -> Tensor:
        return rotate(heads, self.cos, self.sin)

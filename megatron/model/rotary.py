"""Rotary positions: channel i turns with channel i + half, as in transformers' Llama."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron.config import ModelConfig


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
        half = self.cos.size(3)
        first, second, still = heads.split([half, half, heads.size(3) - 2 * half], dim=3)
        turned = torch.addcmul(first * self.cos, second, -self.sin), torch.addcmul(second * self.cos, first, self.sin)
        return torch.cat([*(part.to(heads.dtype) for part in turned), still], dim=3)

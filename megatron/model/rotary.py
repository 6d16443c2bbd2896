"""Rotary positions: channel i turns with channel i + half, as in transformers' Llama."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.execution.context import Rotation
from megatron.kernels.transfer import to_device


def rotation_at(positions: Tensor, config: ModelConfig) -> Rotation:
    """`positions` is [b or 1, s]."""
    angles = positions.T[:, :, None, None].float() * _frequencies(config, positions.device)
    return Rotation(angles.cos(), angles.sin())


def given_rotation(
    table: Tensor | Sequence[Tensor], positions: Tensor, config: ModelConfig, device: torch.device
) -> Rotation:
    """Megatron's `rotary_pos_emb`: angles, or their (cos, sin), as [positions, 1, 1, channels] with equal halves."""
    cos, sin = (table.float().cos(), table.float().sin()) if isinstance(table, Tensor) else table
    needed = int(positions.max()) + 1 if positions.numel() else 0
    if cos.dim() != 4 or cos.shape[1:3] != (1, 1) or len(cos) < needed or cos.size(3) > config.kv_channels:
        raise UsageError(
            f"rotary_pos_emb has shape {list(cos.shape)}, not [at least {needed}, 1, 1, at most {config.kv_channels}]; "
            "leave it out and set use_rotary_position_embeddings in the config"
        )
    rows = to_device(positions, device).T
    return Rotation(*(to_device(part, device)[rows, 0, :, : part.size(3) // 2].float() for part in (cos, sin)))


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

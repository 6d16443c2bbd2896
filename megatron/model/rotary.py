"""Rotary positions: channel i turns with channel i + half, as in transformers' Llama."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.execution.context import Rotation
from megatron.kernels.transfer import to_device
from megatron.model.rotary_scaling import scaled_frequencies


def rotation_at(positions: Tensor, config: ModelConfig, lengths: Tensor | None = None) -> Rotation:
    """`positions` is [b or 1, s].

    LongRoPE chooses its frequencies by the length of a token's sequence. `lengths` gives that in a shape that
    broadcasts to the positions'. The default is transformers' rule: the highest position, plus one.
    """
    if config.rope_scaling not in ("yarn", "longrope"):
        return _rotation(positions, _frequencies(config, positions.device))
    short, long, factor = scaled_frequencies(config)
    frequencies = to_device(torch.tensor(short, device="cpu"), positions.device)
    if config.rope_scaling == "longrope" and positions.numel():
        lengths = positions.max() + 1 if lengths is None else to_device(lengths, positions.device)
        is_long = torch.atleast_2d(lengths).T[:, :, None, None] > config.rope_original_max_position_embeddings
        frequencies = to_device(torch.tensor(long, device="cpu"), positions.device).where(is_long, frequencies)
    cos, sin = _rotation(positions, frequencies)
    return Rotation(cos * factor, sin * factor)


def local_rotation_at(positions: Tensor, config: ModelConfig) -> Rotation:
    """For the layers with a window, if they have a base of their own."""
    assert config.rope_local_theta is not None
    return _rotation(positions, _plain_frequencies(config.rope_local_theta, config.rotary_channels, positions.device))


def _rotation(positions: Tensor, frequencies: Tensor) -> Rotation:
    angles = positions.T[:, :, None, None].float() * frequencies
    return Rotation(angles.cos(), angles.sin())


def given_rotation(
    table: Tensor | Sequence[Tensor], positions: Tensor, config: ModelConfig, device: torch.device
) -> Rotation:
    """Megatron's `rotary_pos_emb`: angles, or their (cos, sin), as [positions, 1, 1, channels] with equal halves."""
    if config.local_rotary_base:
        raise UsageError(
            "rotary_pos_emb is one table, and this model's layers with a window need another; leave it out"
        )
    cos, sin = (table.float().cos(), table.float().sin()) if isinstance(table, Tensor) else table
    needed = int(positions.max()) + 1 if positions.numel() else 0
    if cos.dim() != 4 or cos.shape[1:3] != (1, 1) or len(cos) < needed or cos.size(3) > config.kv_channels:
        raise UsageError(
            f"rotary_pos_emb has shape {list(cos.shape)}, not [at least {needed}, 1, 1, at most {config.kv_channels}]; "
            "leave it out and set use_rotary_position_embeddings in the config"
        )
    rows = to_device(positions, device).T
    return Rotation(*(to_device(part, device)[rows, 0, :, : part.size(3) // 2].float() for part in (cos, sin)))


def _plain_frequencies(base: float, channels: int, device: torch.device) -> Tensor:
    return 1.0 / base ** (torch.arange(0, channels, 2, dtype=torch.float32, device=device) / channels)


def _frequencies(config: ModelConfig, device: torch.device) -> Tensor:
    plain = _plain_frequencies(config.rope_theta, config.rotary_channels, device)
    if config.rope_scaling is None:
        return plain
    slowed = plain / config.rope_scaling_factor
    if config.rope_scaling == "linear":
        return slowed
    # llama3: channels that turned often within the original context stay, the slow ones slow down, and the rest blend.
    turns = plain * config.rope_original_max_position_embeddings / (2 * torch.pi)
    low, high = config.rope_low_freq_factor, config.rope_high_freq_factor
    return torch.lerp(slowed, plain, ((turns - low) / (high - low)).clamp(0, 1))

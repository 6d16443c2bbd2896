"""Attention masks as transformers means them."""

from dataclasses import replace

import torch
from torch import Tensor

from megatron.config import ModelConfig
from megatron.kernels import Mask
from megatron.model.masks import read_mask


def read_their_mask(
    mask: Tensor | None, config: ModelConfig, batch: int, past: int, new: int, device: torch.device, always_causal: bool
) -> Mask:
    """A boolean 4-D mask marks visible pairs. With `always_causal`, a 4-D mask adds to causality and the windows."""
    if mask is not None and mask.dim() == 4 and mask.dtype == torch.bool:
        mask = ~mask
    ours = read_mask(mask, config, batch, past, new, device)
    if ours.key_segments is None:
        return replace(ours, causal=True, query_offset=past) if always_causal else ours
    # Padding is never seen, but it sees the tokens before it, so a loss or a continuation there is transformers' too.
    places = torch.arange(past + new, device=ours.key_segments.device) * (ours.key_segments != 0)
    return replace(ours, query_segments=ours.key_segments.gather(1, places.cummax(1).values[:, past:]))


def packed_documents(positions: Tensor) -> Tensor:
    """transformers starts a new document wherever the positions do not go up by one."""
    return (positions.diff(prepend=positions[:, :1]) != 1).cumsum(1)

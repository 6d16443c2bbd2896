"""Reads the masks and positions that callers pass."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.kernels import Mask
from megatron.kernels.transfer import to_device


def read_mask(
    mask: Tensor | Mask | None, config: ModelConfig, batch: int, past: int, new: int, device: torch.device
) -> Mask:
    """`past` and `new` count the whole sequence, on all ranks."""
    total = past + new
    if isinstance(mask, Mask):
        return mask
    if mask is None:
        return Mask(query_offset=past)
    if mask.requires_grad:
        raise UsageError("the attention mask requires a gradient, which attention does not compute; detach it")
    shape = list(mask.shape)
    if shape in ([batch, total], [1, total]):
        # The host plans attention's launches from the segments. A decoding step has none to plan.
        mask = to_device(mask, device) if new == 1 else mask.cpu()
        if mask.is_floating_point() and not (mask >= 0).all():
            raise UsageError("a [b, s] attention mask holds 0 for padding and document ids; an additive mask is 4-D")
        segments = mask.expand(batch, total)
        return Mask(query_offset=past, query_segments=segments[:, past:], key_segments=segments)
    heads = config.num_attention_heads
    if mask.dim() == 4 and shape[0] in (1, batch) and shape[1] in (1, heads):
        if mask.dtype != torch.bool and not mask.is_floating_point():
            raise UsageError(f"a 4-D attention mask must be boolean (True hides) or float (added), not {mask.dtype}")
        # Megatron's generation loops pass one square mask for the longest sequence.
        if shape[2] == shape[3] >= total:
            # A 4-D mask replaces a window, which the compact form would add.
            if not past and not config.attention_window and (compact := _compact(mask[:, :, :total, :total], batch)):
                return compact
            return Mask(causal=False, explicit=to_device(mask[:, :, past:total, :total], device))
        if shape[2:] in ([new, total], [1, total]):
            return Mask(causal=False, explicit=to_device(mask, device).expand(-1, -1, new, -1))
    raise UsageError(
        f"the attention mask has shape {shape}; for {past} cached and {new} new tokens, over all ranks, it must be "
        f"[{batch}, {total}] or [{batch} or 1, {heads} or 1, {new} or 1, {total}]"
    )


def _compact(hidden: Tensor, batch: int) -> Mask | None:
    """Megatron's scripts spell out causality and documents pair by pair, which no fused kernel reads."""
    if hidden.dtype != torch.bool or hidden.size(1) != 1 or not hidden.numel():
        return None
    hidden = hidden[:, 0]
    starts = hidden.diagonal(-1, 1, 2)  # of documents: a token that does not see the one before it
    segments = F.pad(starts.cumsum(1), (1, 0)) + 1
    if not torch.equal(hidden, ~(segments[:, :, None] == segments[:, None]).tril_()):
        return None
    segments = segments.cpu().expand(batch, -1)
    return Mask(query_segments=segments, key_segments=segments) if segments.max() > 1 else Mask()


def checked_positions(position_ids: Tensor, batch: int, tokens: int) -> Tensor:
    if list(position_ids.shape) not in ([batch, tokens], [1, tokens], [tokens]):
        raise UsageError(
            f"position_ids has shape {list(position_ids.shape)}, not [{batch} or 1, {tokens}]: "
            "one position for each new token on this rank"
        )
    return torch.atleast_2d(position_ids)


def counted_positions(mask: Mask, past: int, new: int) -> Tensor:
    """[b or 1, new], for all ranks' tokens. Padding is not counted."""
    if mask.key_segments is None:
        return torch.arange(past, past + new, device="cpu")[None]
    return ((mask.key_segments != 0).cumsum(1)[:, past:] - 1).clamp_(min=0)

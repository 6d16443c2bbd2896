"""From windows of tokens to what the model and the loss take."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron.run_config import DataConfig


class Batch(NamedTuple):
    """Every tensor is `[b, s]`."""

    tokens: Tensor
    labels: Tensor
    loss_mask: Tensor
    position_ids: Tensor | None  # None: 0, 1, 2, ...
    attention_mask: Tensor | None  # each token's document, counted from 1; None: one document


def make_batch(text: Tensor, config: DataConfig, eod: int) -> Batch:
    """`text` is `[b, s + 1]`. An end-of-document token belongs to the document that it ends."""
    tokens, labels = text[:, :-1].contiguous(), text[:, 1:].contiguous()
    ends = tokens == eod
    loss_mask = (~ends).float() if config.eod_mask_loss else torch.ones_like(tokens, dtype=torch.float32)
    position_ids = documents = None
    if config.reset_position_ids:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        # What rolls around from the last place lands on place 0 and so counts for nothing.
        position_ids = places - (places * ends.roll(1, dims=1)).cummax(dim=1).values
    if config.reset_attention_mask:
        documents = 1 + ends.cumsum(dim=1) - ends.long()
    return Batch(tokens, labels, loss_mask, position_ids, documents)

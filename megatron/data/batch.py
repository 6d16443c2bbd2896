"""From windows of tokens to what the model and the loss take."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron.config.run import DataConfig


class Batch(NamedTuple):
    """Every tensor is `[b, s]`."""

    tokens: Tensor
    labels: Tensor
    loss_mask: Tensor
    position_ids: Tensor | None  # None: 0, 1, 2, ...
    attention_mask: Tensor | None  # each token's document, counted from 1; None: one document


def make_batch(text: Tensor, config: DataConfig, eod: int) -> Batch:
    """`text` is `[b, s + 1]`."""
    tokens, labels = text[:, :-1].contiguous(), text[:, 1:].contiguous()
    options = config.reset_position_ids, config.reset_attention_mask, config.eod_mask_loss
    return Batch(tokens, labels, *document_marks(tokens, eod, *options))


def document_marks(
    tokens: Tensor, eod: int, reset_position_ids: bool, reset_attention_mask: bool, eod_mask_loss: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """A batch's last three tensors. An end-of-document token belongs to the document that it ends."""
    ends = tokens == eod
    loss_mask = (~ends).float() if eod_mask_loss else torch.ones_like(tokens, dtype=torch.float32)
    position_ids = documents = None
    if reset_position_ids:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        # What rolls around from the last place lands on place 0 and so counts for nothing.
        position_ids = places - (places * ends.roll(1, dims=1)).cummax(dim=1).values
    if reset_attention_mask:
        documents = 1 + ends.cumsum(dim=1) - ends.long()
    return loss_mask, position_ids, documents


def document_lengths(position_ids: Tensor) -> Tensor:
    """The length of each token's document, where a position of 0 starts one. Both tensors are `[b, s]`."""
    documents = (position_ids == 0).cumsum(dim=1)
    rows, tokens = position_ids.shape
    lengths = position_ids.new_zeros(rows, tokens + 1).scatter_reduce_(1, documents, position_ids + 1, "amax")
    return lengths.gather(1, documents)

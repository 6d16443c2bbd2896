"""The two passes that the loss makes over its logits: one that reads them, and one that overwrites them.

`logits` is [tokens, columns]. Column 0 is the word `first_word`, and the columns from `words` on are padding.
"""

from typing import Any

import torch
from torch import Tensor

from megatron.kernels.fused.launch import TILE, blocks, launch, power_of_two, with_strides

_RUN = 8  # neighbouring logits that one thread loads at once


@torch.library.custom_op("lockstep::logsumexp_and_target", mutates_args=())
def logsumexp_and_target(logits: Tensor, labels: Tensor, first_word: int, words: int) -> tuple[Tensor, Tensor]:
    """For each token, in fp32: the logsumexp over these words, and its label's logit or 0 if that is not among them."""
    lse, target = _new_outputs(logits)
    tokens, width = logits.shape
    tile = min(max(power_of_two(width), _RUN), TILE)
    arguments = with_strides(logits), with_strides(labels.expand(tokens)), lse, target, first_word, words
    launch("logsumexp_and_target", tokens, logits, *arguments, tile=tile, WIDTH=width, LANES=tile // _RUN, RUN=_RUN)
    return lse, target


@logsumexp_and_target.register_fake
def _new_outputs(logits: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens = logits.size(0)
    return logits.new_empty(tokens, dtype=torch.float32), logits.new_empty(tokens, dtype=torch.float32)


@torch.library.custom_op("lockstep::logits_to_gradient", mutates_args=("logits",))
def logits_to_gradient(
    logits: Tensor, labels: Tensor, lse: Tensor, factors: Tensor, first_word: int, words: int
) -> None:
    """The logits become softmax minus one-hot, times `factors`. `lse` is over the words of all ranks."""
    tokens, width = logits.shape
    tile = min(power_of_two(width), TILE)
    per_token = (with_strides(tensor.expand(tokens)) for tensor in (labels, lse, factors))
    arguments = with_strides(logits), *per_token, first_word, words
    launch("logits_to_gradient", tokens * blocks(width, tile), logits, *arguments, tile=tile, WIDTH=width, COLUMNS=tile)


@logits_to_gradient.register_fake
def _(logits: Tensor, *_: Any) -> None:
    return None

"""Generation with LongRoPE, whose frequencies change when a text outgrows the model's original context.

The cached keys are then out of date, so the whole text is read again, at the token where transformers' Phi-3 does that.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from megatron.config import ModelConfig

_prompt_length: ContextVar[int] = ContextVar("prompt_length", default=0)


def original_length(config: ModelConfig) -> int | None:
    """The most tokens that take the short factors, or None if the model has no LongRoPE."""
    return config.rope_original_max_position_embeddings if config.rope_scaling == "longrope" else None


@contextmanager
def chunks_as_one_prompt(
    model: PreTrainedModel, config: ModelConfig, args: Sequence[Any], options: Mapping[str, Any]
) -> Iterator[None]:
    """Around a `generate`. If it reads the prompt in chunks, each takes the frequencies of the whole prompt."""
    given = args[1] if len(args) > 1 else options.get("generation_config")
    configured = getattr(given, "prefill_chunk_size", None) or model.generation_config.prefill_chunk_size
    is_needed = original_length(config) is not None and options.get("prefill_chunk_size", configured)
    token = _prompt_length.set(_longest_prompt(args, options) if is_needed else 0)
    try:
        yield
    finally:
        _prompt_length.reset(token)


def _longest_prompt(args: Sequence[Any], options: Mapping[str, Any]) -> int:
    if options.get("position_ids") is not None:
        return int(options["position_ids"].max()) + 1
    if options.get("attention_mask") is not None:
        return int(options["attention_mask"].sum(-1).max())
    ids = args[0] if args else options.get("input_ids", options.get("inputs"))
    return 0 if ids is None else ids.size(1)


def rotary_lengths(positions: Tensor) -> Tensor | None:
    """For a `Call` within `chunks_as_one_prompt`. None leaves the length to the positions."""
    if not _prompt_length.get():
        return None
    return (positions.max() + 1).clamp(min=_prompt_length.get()).expand(torch.atleast_2d(positions).shape)


class JoinedTexts:
    """The texts of several ranks in one batch. Each rank's rows take the frequencies that they would take alone."""

    def __init__(self, original: int, tokens: Tensor, counts: list[int], widths: list[int]) -> None:
        """`tokens` are the joined prompts. Each rank has brought `counts` rows of `widths` tokens."""
        self._steps_to_original = [original - width for width in widths]
        self._steps = 0  # since the prompts
        self.tokens = tokens  # [rows, tokens, (id, mask, position)]
        self.lengths = _own_lengths(tokens, counts)  # [rows, tokens], by which each token's frequencies were chosen

    def keep(self, rows: Tensor) -> None:
        self.tokens, self.lengths = self.tokens[rows], self.lengths[rows]

    def add(self, tokens: Tensor, counts: list[int]) -> bool:
        """Adds one token to each row, and returns whether the texts must be read again."""
        self.tokens = torch.cat([self.tokens, tokens], dim=1)
        self.lengths = torch.cat([self.lengths, _own_lengths(tokens, counts)], dim=1)
        is_outgrown = False
        for lengths, steps in zip(self.lengths.split(counts), self._steps_to_original, strict=True):
            if len(lengths) and steps == self._steps:
                lengths[:, :-1] = lengths[:, -1:]
                is_outgrown = True
        self._steps += 1
        return is_outgrown


def _own_lengths(tokens: Tensor, counts: list[int]) -> Tensor:
    """For each token, the highest position in its rank's rows, plus one."""
    positions = tokens[:, :, 2].split(counts)
    return torch.cat([(own.max() + 1).expand_as(own) for own in positions if len(own)])

"""Loads a checkpoint into a model with a larger vocabulary. Each new row starts from the mean of the old ones."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from megatron.checkpointing.source import EMBEDDING
from megatron.config import ModelConfig
from megatron.parallel.slices import Reader, Slice

_TABLES = (EMBEDDING, "output_layer.weight")  # the logical tensors with a row for each word
_BLOCK_VALUES = 2**22  # how much of a table is held at a time to take its mean


def with_new_words(read: Reader, loaded: ModelConfig) -> Reader:
    """`read` gives the weights of `loaded`. The result also gives slices of tables that have more rows."""
    old_words = loaded.vocab_size or 0

    def old_rows(name: str, rows: range) -> Tensor:
        return read(Slice(name, (old_words, loaded.hidden_size), 0, rows))

    @cache
    def mean_row(name: str) -> Tensor:
        # Every layout adds the same blocks in the same order. numpy's order does not depend on the number of threads.
        total = np.zeros(loaded.hidden_size, np.float64)
        block_rows = max(1, _BLOCK_VALUES // loaded.hidden_size)
        for start in range(0, old_words, block_rows):
            block = old_rows(name, range(start, min(start + block_rows, old_words)))
            total += block.float().numpy(force=True).sum(axis=0, dtype=np.float64)
        return torch.from_numpy(total / old_words).to(block)

    def read_grown(part: Slice) -> Tensor:
        if part.name not in _TABLES or part.shape[0] <= old_words:
            return read(part)
        start, stop = part.span.start, part.span.stop
        pieces = []
        if start < old_words:
            pieces.append(old_rows(part.name, range(start, min(stop, old_words))))
        if stop > old_words:
            pieces.append(mean_row(part.name).expand(stop - max(start, old_words), -1))
        return torch.cat(pieces)

    return read_grown


def new_words_note(loaded: ModelConfig, model: ModelConfig) -> str | None:
    """None if the vocabulary has not grown."""
    old_words, words = loaded.vocab_size or 0, model.vocab_size or 0
    if words <= old_words:
        return None
    tables = "the embedding and of the output layer" if model.untie_embeddings_and_output_weights else "the embedding"
    frozen = ", and stays there, since LoRA trains no embedding" if model.lora_rank else ""
    return (
        f"the vocabulary grows from {old_words} to {words} words; "
        f"each new row of {tables} starts from the mean of the old rows{frozen}"
    )

"""The records for training, validation and test, and the order in which a run takes them."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np
import torch

from megatron.data.chats import Conversation
from megatron.data.gpt_dataset import SPLITS
from megatron.data.shares import split_ranges
from megatron.errors import UsageError
from megatron.kernels.dropout import derive_seed


class Records(Protocol):
    """Each is one conversation, or the chosen and the rejected one."""

    lengths: np.ndarray  # [records, 1 or 2]
    target_counts: np.ndarray  # shaped as `lengths`
    fingerprint: str

    def __getitem__(self, index: int) -> tuple[Conversation, ...]: ...


class Split:
    """Some of the records. With a seed they are for training: shuffled anew in each epoch, and without an end."""

    def __init__(self, records: Records, indices: np.ndarray | None = None, seed: int | None = None) -> None:
        self.records, self._seed = records, seed
        self.indices = np.arange(len(records.lengths)) if indices is None else indices

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, consumed: int, count: int) -> list[int]:
        """The records that follow so many. Every evaluation starts again from the first, and ends with the last."""
        if self._seed is None:
            return self.indices[:count].tolist()
        places = (divmod(position, len(self)) for position in range(consumed, consumed + count))
        return [int(self.indices[_shuffled(len(self), self._seed, epoch)[place]]) for epoch, place in places]


Splits = tuple[Split | None, Split | None, Split | None]


def divide(records: Records, shares: str, seed: int) -> Splits:
    """By --split. Files are often sorted by their source, so the held-out records are drawn at random."""
    order = _shuffled(len(records.lengths), 0, "split")
    parts = [np.sort(order[span.start : span.stop]) for span in split_ranges(shares, len(order))]
    train, valid, test = (
        Split(records, part, seed if name == "train" else None) if len(part) else None
        for name, part in zip(SPLITS, parts, strict=True)
    )
    return train, valid, test


def read_splits(
    paths: dict[str, Sequence[str]], shares: str | None, seed: int, load: Callable[[Sequence[str]], Records]
) -> Splits:
    """`paths` has what --data-path names under "all", and what the other three flags name under their splits."""
    if paths["all"] and paths["train"]:
        raise UsageError("--data-path and --train-data-path each name the training data; keep one")
    if shares is not None:
        if any(paths[name] for name in SPLITS) or not paths["all"]:
            raise UsageError("--split divides --data-path, so it cannot go with a data path for one of the splits")
        return divide(load(paths["all"]), shares, seed)
    training = paths["all"] or paths["train"]
    valid, test = (Split(load(paths[name])) if paths[name] else None for name in ("valid", "test"))
    return Split(load(training), seed=seed) if training else None, valid, test


@lru_cache(maxsize=2)
def _shuffled(size: int, *seed: int | str) -> np.ndarray:
    return torch.randperm(size, generator=torch.Generator().manual_seed(derive_seed(*seed)), device="cpu").numpy()

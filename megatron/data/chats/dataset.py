"""The tokenized conversations of a run, after those that are too long have been dealt with."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from megatron.data.chats.cache import Tokenized, tokenized
from megatron.data.chats.encoding import Conversation
from megatron.data.chats.files import find_chat_files, place
from megatron.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Chats:
    """Records of one conversation each, or of a chosen and a rejected one. The tokens stay on disk."""

    lengths: np.ndarray  # [records, 1], or [records, 2] for pairs: the tokens of each conversation
    target_counts: np.ndarray  # shaped as `lengths`
    fingerprint: str  # of the tokens and targets
    notes: list[str]  # lines for the user

    def __init__(self, data: Tokenized, paths: list[Path], pairs: bool, longest: int | None, too_long: str) -> None:
        self._data, self._paths = data, paths
        self._unit = "pair" if pairs else "conversation"
        self._entries = np.array(data.entries).reshape(-1, 2 if pairs else 1)
        self.lengths, self.target_counts = self._entries["length"].copy(), self._entries["targets"].copy()
        self._starts = self.lengths.cumsum().reshape(self.lengths.shape) - self.lengths
        changes = []
        if longest is not None and self.lengths.max() > longest:
            changes = self._fit(longest, too_long)
        self.notes = [
            f"{_count(len(self), self._unit)}, {_count(self.lengths.sum(), 'token')} and "
            f"{_count(self.target_counts.sum(), 'target')}; the longest has {_count(self.lengths.max(), 'token')}",
            *changes,
            *(f"{remark}: {count:,}" for remark, count in data.remarks.items()),
        ]
        kept = self._starts.tobytes() + self.lengths.tobytes()
        self.fingerprint = hashlib.sha256(data.digest.encode() + kept).hexdigest()[:32]

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> tuple[Conversation, ...]:
        spans = map(slice, self._starts[index], self._starts[index] + self.lengths[index])
        return tuple(
            Conversation(np.array(self._data.tokens[span], np.int64), np.array(self._data.is_target[span]))
            for span in spans
        )

    def place(self, index: int) -> str:
        """The file of a record, and its line or row."""
        entry = self._entries[index, 0]
        return place(self._paths[entry["file"]], entry["line"])

    def _fit(self, longest: int, too_long: str) -> list[str]:
        """Cut or drop the records that are too long, and say what was done."""
        sizes = self.lengths.max(axis=1)
        is_long = sizes > longest
        share = f"{is_long.sum():,} of {_count(len(self), self._unit)}"
        if too_long == "refuse":
            first = int(is_long.argmax())
            raise UsageError(
                f"{self.place(first)}: the conversation has {sizes[first]} tokens, more than --seq-length {longest} "
                f"(too long: {share}); use --seq-length {sizes.max()}, "
                "or --long-conversations truncate or --long-conversations drop"
            )
        if too_long == "drop":
            is_kept = ~is_long
            changes = [f"dropped {share} for being longer than --seq-length {longest}"]
        else:
            targets_before = self.target_counts.sum()
            for where in map(tuple, np.argwhere(self.lengths > longest)):
                self.target_counts[where] = self._data.is_target[self._starts[where] :][:longest].sum()
            self.lengths = np.minimum(self.lengths, longest)
            is_kept = self.target_counts.all(axis=1)
            lost = targets_before - self.target_counts[is_kept].sum()
            changes = [f"cut {share} to --seq-length {longest}, which lost {_count(lost, 'target')}"]
            if not is_kept.all():
                changes.append(f"dropped {(~is_kept).sum():,} of those, which had no target left")
        if not is_kept.any():
            raise UsageError(
                f"--long-conversations {too_long} leaves nothing to train on at --seq-length {longest}; "
                f"the shortest {self._unit} needs --seq-length {sizes.min()}, and the longest {sizes.max()}"
            )
        self._entries, self._starts = self._entries[is_kept], self._starts[is_kept]
        self.lengths, self.target_counts = self.lengths[is_kept], self.target_counts[is_kept]
        return changes


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def load_chats(
    paths: Sequence[str],
    tokenizer: PreTrainedTokenizerBase,
    *,
    pairs: bool,
    longest: int | None,
    too_long: str,
    cache_folder: str | None,
    shows_progress: bool,
) -> Chats:
    """The records of these files, folders and patterns. Every rank gets the same result or the same error."""
    if too_long not in ("refuse", "truncate", "drop"):
        raise UsageError(f"--long-conversations {too_long} is unknown; use refuse, truncate or drop")
    files = find_chat_files(paths)
    return Chats(tokenized(files, tokenizer, pairs, cache_folder, shows_progress), files, pairs, longest, too_long)

"""Cuts documents into the windows over which the loss is measured."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from megatron.data.tokenizer import Tokenizer, added_tokens
from megatron.errors import UsageError, is_first_local_rank


@dataclass(frozen=True)
class Windows:
    tokens: np.ndarray  # [windows, length + 1]: the last token is only a label
    documents: int  # that were read
    skipped: int  # of those, for being shorter than a window
    is_packed: bool


def cut_windows(documents: Iterable[np.ndarray], tokenizer: Tokenizer, length: int, most: int, packs: bool) -> Windows:
    """The first `most` windows. They do not overlap, and each lies within one document unless `packs` is set.

    If the tokenizer begins every text with a token, so does every window: some models fail without it.
    """
    start = np.array(added_tokens(tokenizer)[0], np.int64)
    size = length + 1 - len(start)
    windows: list[np.ndarray] = []
    rest = start[:0]  # what is too short for a window, and is carried over to the next document when packing
    read = skipped = longest = total = 0
    with tqdm(documents, "reading", unit=" documents", delay=2, disable=not is_first_local_rank()) as progress:
        for document in filter(len, progress):
            read, longest, total = read + 1, max(longest, len(document)), total + len(document)
            text = np.concatenate([rest, document]) if len(rest) else document
            if not len(rest) and np.array_equal(text[: len(start)], start):
                text = text[len(start) :]
            count = min(len(text) // size, most - len(windows))
            windows += [np.concatenate([start, part]) for part in text[: count * size].reshape(count, size)]
            if packs:
                rest = text[count * size :]
            elif not count:
                skipped += 1
            if len(windows) == most:
                break
    if not windows:
        raise UsageError(_too_little_text(length, longest, total, packs))
    return Windows(np.stack(windows), read, skipped, packs)


def _too_little_text(length: int, longest: int, total: int, packs: bool) -> str:
    need = f"a window of --seq-length {length} needs {length + 1} tokens"
    if packs or total <= length:
        return f"{need}, but --data-path has {total} in all; give more text, or lower --seq-length"
    return (
        f"{need}, but the longest document of --data-path has {longest}; give longer documents, lower --seq-length, "
        "or join them with --pack-documents"
    )

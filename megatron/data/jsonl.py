"""JSON Lines to tokens, a chunk of lines at a time."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megatron import text_files
from megatron.data.index import Index
from megatron.data.tokenizer import Tokenizer
from megatron.errors import UsageError

CHUNK_BYTES = 2**18

Document = list[list[int]]  # its sequences


class Chunk(NamedTuple):
    path: Path
    first_line: int
    lines: list[bytes]


class EncodedChunk(NamedTuple):
    input_bytes: int
    columns: list[tuple[np.ndarray, Index]]  # for each key, the tokens and how they divide


def read_chunks(paths: Sequence[Path]) -> Iterator[Chunk]:
    for path in paths:
        with text_files.open_bytes(path) as file:
            number = 1
            while lines := file.readlines(CHUNK_BYTES):
                yield Chunk(path, number, lines)
                number += len(lines)


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    keys: Sequence[str]
    append_eod: bool
    dtype: np.dtype

    def __call__(self, chunk: Chunk) -> EncodedChunk:
        columns: dict[str, list[Document]] = {key: [] for key in self.keys}
        for number, line in enumerate(chunk.lines, chunk.first_line):
            try:
                if (record := _parse(line)) is not None:
                    for key, documents in columns.items():
                        documents.append(self._document(_texts(record, key)))
            except UsageError as error:
                raise UsageError(f"{chunk.path}, line {number}: {error}") from None
        return EncodedChunk(sum(map(len, chunk.lines)), [self._pack(documents) for documents in columns.values()])

    def _document(self, texts: list[str]) -> Document:
        sequences = [ids for ids in map(self.tokenizer.tokenize, texts) if ids]
        if sequences and self.append_eod:
            sequences[-1].append(self.tokenizer.eod)
        return sequences

    def _pack(self, documents: list[Document]) -> tuple[np.ndarray, Index]:
        sequences = list(chain.from_iterable(documents))
        lengths = np.fromiter(map(len, sequences), np.int32)
        boundaries = np.fromiter(accumulate(map(len, documents), initial=0), np.int64)
        return np.fromiter(chain.from_iterable(sequences), self.dtype), Index(self.dtype, lengths, boundaries)


def _parse(line: bytes) -> dict[str, Any] | None:
    """The line's object, or None for a blank line."""
    rule = 'each line must be one object, such as {"text": "..."}'
    if not (text := text_files.decode(line).rstrip()):
        return None
    try:
        record = json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(f"not JSON ({error.msg}: column {error.colno}); {rule}") from error
    if not isinstance(record, dict):
        raise UsageError(f"{text[:40]} is not a JSON object; {rule}")
    return record


def _texts(record: dict[str, Any], key: str) -> list[str]:
    if key not in record:
        raise UsageError(f"there is no key {key!r}, only {list(record)}; name the right one with --json-keys")
    value = record[key]
    texts = value if isinstance(value, list) else [value]
    for text in texts:
        if not isinstance(text, str):
            raise UsageError(f"{key!r} is {json.dumps(value)[:40]}; it must be a string or a list of strings")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(f"{key!r} holds {text[error.start]!a}, half of a surrogate pair; remove it") from error
    return texts

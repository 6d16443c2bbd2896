"""Lines of JSON, or a table's rows, to tokens, a chunk at a time."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from megatron.config import text_files
from megatron.data.index import Index
from megatron.data.inputs import Chunk
from megatron.data.tokenizer import Tokenizer, marker_pattern
from megatron.errors import UsageError

Document = list[list[int]]  # its sequences


class EncodedChunk(NamedTuple):
    input_bytes: int
    columns: list[tuple[np.ndarray, Index]]  # for each key, the tokens and how they divide
    markers: Counter[str]  # how often the text spells each of the tokenizer's special tokens


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    keys: Sequence[str]
    append_eod: bool
    dtype: np.dtype

    def __call__(self, chunk: Chunk) -> EncodedChunk:
        columns: dict[str, list[Document]] = {key: [] for key in self.keys}
        pattern, markers, size = marker_pattern(self.tokenizer), Counter[str](), 0
        for number, line in enumerate(chunk.lines, chunk.first_line):
            try:
                record = _parse(line) if isinstance(line, bytes) else line
                if record is not None:
                    for key, documents in columns.items():
                        texts = _texts(record, key)
                        documents.append(self._document(texts))
                        markers.update(marker for text in texts for marker in pattern.findall(text))
            except UsageError as error:
                unit = "line" if isinstance(line, bytes) else "row"
                raise UsageError(f"{chunk.path}, {unit} {number}: {error}") from None
            size += len(line) if isinstance(line, bytes) else sum(len(text or "") for text in line.values())
        return EncodedChunk(size, [self._pack(documents) for documents in columns.values()], markers)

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
    text = text_files.decode(line).rstrip()
    if not text:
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
            raise UsageError(
                f"{key!r} is {json.dumps(value, default=repr)[:40]}; it must be a string or a list of strings"
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(f"{key!r} holds {text[error.start]!a}, half of a surrogate pair; remove it") from error
    return texts

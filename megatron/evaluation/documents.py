"""Held-out documents as token ids, from indexed datasets or from the text itself."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from megatron.config import text_files
from megatron.config.text_files import holds_records
from megatron.data.corpus import Corpus
from megatron.data.inputs import find_files, read_chunks
from megatron.data.jsonl import Encoder
from megatron.data.shares import split_ranges
from megatron.data.tokenizer import Tokenizer
from megatron.errors import UsageError

# A text file may be far larger than what is wanted of it. No tokenizer's tokens are this long on average.
_MOST_BYTES_PER_TOKEN = 64


def read_documents(
    names: Sequence[str], tokenizer: Tokenizer, *, key: str | None, split: str | None, append_eod: bool, wanted: int
) -> Iterator[np.ndarray]:
    """Every name is checked at once, and a document is read when it is asked for.

    The caller needs at most `wanted` tokens. `append_eod` applies to text; an indexed dataset is read as it is.
    """
    encoder = Encoder(tokenizer, [key or "text"], append_eod, np.dtype(np.int64))
    readers: list[Iterator[np.ndarray]] = []
    paths: list[Path] = []
    for name in names:
        prefix = name.removesuffix(".bin").removesuffix(".idx")
        if prefix != name or Path(f"{name}.idx").exists() or Path(f"{name}.bin").exists():
            corpus = Corpus(prefix)
            count = len(corpus.lengths)
            readers.append(map(corpus.read, split_ranges(split, count)[1] if split is not None else range(count)))
        elif split is not None:
            raise UsageError(f"--split divides an indexed dataset, and {name} is none; leave it out")
        else:
            for path in find_files(name, "--data-path"):
                paths.append(path)
                readers.append(_records(path, encoder) if holds_records(path) else _text(path, encoder, wanted))
    if key is not None and not any(map(holds_records, paths)):
        raise UsageError("--json-key is for files named .jsonl, .parquet and the like, and --data-path has none")
    if tokenizer.parses_markers and not paths:
        raise UsageError("--parse-special-tokens is for text, and --data-path is tokenized already; leave it out")
    return chain.from_iterable(readers)


def _records(path: Path, encoder: Encoder) -> Iterator[np.ndarray]:
    """Each line of JSON, or row of a table, is a document."""
    for chunk in read_chunks([path], encoder.keys):
        ((tokens, index),) = encoder(chunk).columns
        starts = np.append(index.starts(), index.tokens)[index.boundaries]
        yield from np.split(tokens, starts[1:-1])


def _text(path: Path, encoder: Encoder, wanted: int) -> Iterator[np.ndarray]:
    """The whole file is one document."""
    with text_files.open_bytes(path) as file:
        content = b"".join(file.readlines(wanted * _MOST_BYTES_PER_TOKEN))
    try:
        ids = encoder.tokenizer.tokenize(text_files.decode(content).replace("\r\n", "\n"))
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    if ids and encoder.append_eod:
        ids.append(encoder.tokenizer.eod)
    yield np.array(ids, np.int64)

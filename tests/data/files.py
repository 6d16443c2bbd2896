"""Dataset files written and read without the product's code."""

import struct
import warnings
from pathlib import Path

import numpy as np

TYPE_CODES = {"uint16": 8, "int32": 4}


def documents(count, *, first=0, seed=0, longest=12):
    """Documents of 2 or more tokens, in which no token occurs twice."""
    ends = first + np.cumsum([0, *np.random.default_rng(seed).integers(2, longest + 1, count)])
    return [list(range(ends[number], ends[number + 1])) for number in range(count)]


def write(prefix, sequences, *, dtype="uint16", lengths=None, offsets=None, boundaries=None):
    lengths = np.array(lengths or [len(sequence) for sequence in sequences], "<i4")
    offsets = np.array(offsets or (np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize, "<i8")
    boundaries = np.array(boundaries or range(len(lengths) + 1), "<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, TYPE_CODES[dtype], len(lengths), len(boundaries))
    Path(f"{prefix}.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + boundaries.tobytes())
    np.array([token for sequence in sequences for token in sequence], dtype).tofile(f"{prefix}.bin")
    return str(prefix)


def write_legacy(prefix, sequences):
    write(prefix, sequences, dtype="int32")
    count, lengths = len(sequences), [len(sequence) for sequence in sequences]
    header = b"TNTIDX\0\0" + struct.pack("<6Q", 1, 4, 4, count, count, count + 1)
    body = np.array([*range(count + 1), *np.cumsum([0, *lengths]), *lengths, *range(count + 1)], "<i8")
    Path(f"{prefix}.idx").write_bytes(header + body.tobytes())
    return str(prefix)


def read(prefix):
    """Each document's sequences, as megatron-core sees them."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about apex and Transformer Engine
        from megatron.core.datasets.indexed_dataset import IndexedDataset

    dataset = IndexedDataset(str(prefix))
    marks = dataset.document_indices.tolist()
    return [[dataset[i].tolist() for i in range(marks[d], marks[d + 1])] for d in range(len(marks) - 1)]


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}

"""Read a dataset's `.idx`, and check it against its `.bin` before anything relies on either."""

import logging
import struct
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from megatron.errors import UsageError, is_first_local_rank

MMAP_MAGIC, MMAP_HEADER = b"MMIDIDX\0\0", struct.Struct("<9sQBQQ")
_LEGACY_MAGIC, _LEGACY_HEADER = b"TNTIDX\0\0", struct.Struct("<8s6Q")
TOKEN_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_BLOCK = 2**20  # offsets that are checked at once
_REMAKE = "copy it again or rerun preprocessing"


@dataclass(frozen=True)
class Index:
    """How the tokens in a `.bin`, which lie back to back, divide into sequences and documents."""

    dtype: np.dtype
    lengths: np.ndarray  # tokens in each sequence
    boundaries: np.ndarray  # each document's first sequence, then the number of sequences
    legacy: bool = False  # from a file in the lazy or cached format
    corrected: bool = False  # the file's own lengths or offsets are wrong

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum(dtype=np.int64))

    @property
    def documents(self) -> int:
        return len(self.boundaries) - 1

    def starts(self) -> np.ndarray:
        """The position of each sequence's first token."""
        return np.cumsum(self.lengths, dtype=np.int64) - self.lengths


def read_index(prefix: str) -> Index:
    """The index that describes `PREFIX.bin` truly. Raises UsageError if the files do not yield one."""
    idx, data = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")
    for path in (idx, data):
        if not path.is_file():
            raise UsageError(f"{path} does not exist; {_describe_neighbours(path.parent)}")
    try:
        with idx.open("rb") as file, data.open("rb"):
            head = file.read(_LEGACY_HEADER.size)
        if head.startswith(MMAP_MAGIC):
            index = _read_mmap(idx, head)
        elif head.startswith(_LEGACY_MAGIC):
            index = _read_legacy(idx, head)
        else:
            raise UsageError(f"{idx} is not a dataset index; {_REMAKE}")
    except struct.error as error:
        raise UsageError(f"{idx} is truncated inside its header; {_REMAKE}") from error
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or idx}: {error.strerror}") from error

    if not index.boundaries.size or index.boundaries[-1] != len(index.lengths) or index.lengths.min(initial=0) < 0:
        raise UsageError(f"{idx} is damaged: its documents do not add up to its sequences; {_REMAKE}")
    size, expected = data.stat().st_size, index.tokens * index.dtype.itemsize
    if size == expected:
        return index
    corrected = _count_eod(index, data) if size > expected else None
    if corrected is not None:
        logging.getLogger(__name__).log(
            logging.WARNING if is_first_local_rank() else logging.DEBUG,
            "%s leaves out the end-of-document tokens in %s, as Megatron-DeepSpeed's --append-eod does; "
            "they are counted here, so each document is read whole and the samples differ from those that it reads",
            idx,
            data.name,
        )
        return corrected
    cause = "it is truncated" if size < expected else "the two do not belong together"
    raise UsageError(f"{data} has {size} bytes but {idx.name} describes {expected}, so {cause}; {_REMAKE}")


def _describe_neighbours(folder: Path) -> str:
    rule = "a dataset is a .bin and an .idx, named by their path without the ending"
    found = sorted(str(path.with_suffix("")) for path in folder.glob("*.idx") if path.with_suffix(".bin").is_file())
    return f"{rule}, such as {', '.join(found[:3])}" if found else rule


def _token_type(idx: Path, version: int, code: int) -> np.dtype:
    if version != 1 or code not in TOKEN_TYPES:
        raise UsageError(f"{idx} has version {version} and type {code}, not version 1 and integer tokens; {_REMAKE}")
    return np.dtype(TOKEN_TYPES[code])


def _map_arrays(idx: Path, offset: int, *layout: tuple[str, int]) -> list[np.ndarray]:
    """The arrays that follow one another from `offset`, each given as its type and length."""
    content = np.memmap(idx, mode="r")
    needed = offset + sum(np.dtype(dtype).itemsize * count for dtype, count in layout)
    if len(content) < needed:
        raise UsageError(f"{idx} is truncated: it has {len(content)} of {needed} bytes; {_REMAKE}")
    arrays = []
    for dtype, count in layout:
        arrays.append(np.frombuffer(content, dtype, count, offset))
        offset += arrays[-1].nbytes
    return arrays


def _read_mmap(idx: Path, head: bytes) -> Index:
    _, version, code, sequences, marks = MMAP_HEADER.unpack_from(head)
    dtype = _token_type(idx, version, code)
    lengths, offsets, boundaries = _map_arrays(
        idx, MMAP_HEADER.size, ("<i4", sequences), ("<i8", sequences), ("<i8", marks)
    )
    return Index(dtype, lengths, boundaries, corrected=not _follow_from(offsets, lengths, dtype.itemsize))


def _follow_from(offsets: np.ndarray, lengths: np.ndarray, token_bytes: int) -> bool:
    """Some merge tools summed offsets in 32 bits. The lengths are trusted instead, if they fit the file."""
    for start in range(0, len(offsets), _BLOCK):
        steps = np.diff(offsets[start : start + _BLOCK + 1])
        if (steps != lengths[start : start + len(steps)].astype(np.int64) * token_bytes).any():
            return False
    return not offsets[:1].any()


def _read_legacy(idx: Path, head: bytes) -> Index:
    _, version, code, _, sequences, sizes, marks = _LEGACY_HEADER.unpack_from(head)
    dtype = _token_type(idx, version, code)
    counts = (sequences + 1, sequences + 1, sizes, marks)
    _, starts, _, boundaries = _map_arrays(idx, _LEGACY_HEADER.size, *(("<i8", count) for count in counts))
    return Index(dtype, np.diff(starts).astype(np.int32), boundaries, legacy=True)


def _count_eod(index: Index, data: Path) -> Index | None:
    """The index with one more token in each document, if that fits the file and all end in the same token."""
    last_sequences = index.boundaries[1:][np.diff(index.boundaries) > 0] - 1
    if data.stat().st_size != (index.tokens + len(last_sequences)) * index.dtype.itemsize:
        return None
    lengths = index.lengths.copy()
    lengths[last_sequences] += 1
    # A spread of documents is proof enough, and all of them would mean reading the whole file.
    probes = last_sequences[:: max(1, len(last_sequences) // 1000)]
    endings = np.memmap(data, index.dtype, mode="r")[np.cumsum(lengths, dtype=np.int64)[probes] - 1]
    return replace(index, lengths=lengths, corrected=True) if (endings == endings[0]).all() else None

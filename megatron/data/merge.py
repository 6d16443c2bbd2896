"""Join indexed datasets. The result always has a sound index in the current format."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from megatron.data.index import read_index
from megatron.data.writer import DatasetWriter, write_datasets
from megatron.errors import UsageError

_BLOCK_BYTES = 2**24


def find_datasets(sources: Sequence[str], output_prefix: str) -> list[str]:
    """Each source is a prefix, or a folder of datasets in name order. An earlier result of this merge is left out."""
    if len(sources) == 1 and not Path(sources[0]).is_dir():
        return list(sources)  # which may be rewritten in place
    prefixes: list[str] = []
    for source in map(Path, sources):
        prefixes += _datasets_in(source) if source.is_dir() else [str(source)]
    output = Path(f"{output_prefix}.bin").resolve()
    inputs = [prefix for prefix in prefixes if Path(f"{prefix}.bin").resolve() != output]
    if inputs != prefixes and not _is_merge_of(output_prefix, inputs):
        raise UsageError(
            f"--output-prefix {output_prefix} would replace a dataset in --input {' '.join(sources)}; "
            "choose another prefix, or delete that dataset first"
        )
    return inputs


def _datasets_in(folder: Path) -> list[str]:
    names = {path.stem for path in folder.glob("[!.]*") if path.suffix in (".bin", ".idx")}
    if not names:
        raise UsageError(f"--input {folder} holds no .bin and .idx files")
    return [str(folder / name) for name in sorted(names)]


def _is_merge_of(prefix: str, parts: Sequence[str]) -> bool:
    lengths = [read_index(part).lengths.copy() for part in parts]  # a copy does not hold its file open
    return len(parts) > 1 and np.array_equal(read_index(prefix).lengths, np.concatenate(lengths))


def merge(prefixes: Sequence[str], output_prefix: str) -> DatasetWriter:
    # Every input is checked before any is copied. An index holds its file open, so none is kept meanwhile.
    types = {read_index(prefix).dtype: prefix for prefix in prefixes}
    dtype = np.result_type(*types)
    if len(types) > 1:
        logging.getLogger(__name__).warning(
            "%s, so the result is %s; check that one tokenizer made them all",
            " and ".join(f"{prefix} stores {own}" for own, prefix in types.items()),
            dtype,
        )
    size = sum(Path(f"{prefix}.bin").stat().st_size for prefix in prefixes)
    with (
        write_datasets([output_prefix], dtype) as (writer,),
        tqdm(desc="merging", total=size, unit="B", unit_scale=True) as progress,
    ):
        for prefix in prefixes:
            index = read_index(prefix)
            writer.add_documents(index)
            with Path(f"{prefix}.bin").open("rb") as file:
                while block := file.read(_BLOCK_BYTES):
                    writer.add_tokens(np.frombuffer(block, index.dtype))
                    progress.update(len(block))
    return writer

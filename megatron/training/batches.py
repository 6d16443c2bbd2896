"""A global batch as the loop takes it, and the reader that cuts one into micro-batches of equal size."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import partial
from itertools import tee
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from megatron.config.run import RunConfig
from megatron.errors import UsageError

Batches = Sequence[Iterator[Any]]  # the same micro-batches for each of this rank's stages


class GlobalBatch(NamedTuple):
    micro_batches: Batches  # this rank's
    count: int  # type: ignore[assignment]  # of those micro-batches. It is the same on all ranks
    samples: int  # on all ranks together, as the tokens are
    tokens: int
    sample_length: int  # of the sample that the average token lies in, for counting attention's FLOPs


def shortened(batch: GlobalBatch, length: int) -> GlobalBatch:
    """With only the first `length` tokens of each sample. They are cut before a task makes masks or splits them."""
    if length == batch.sample_length:
        return batch
    cut = partial(_cut_samples, whole=batch.sample_length, length=length)
    micro_batches = [map(cut, stream) for stream in batch.micro_batches]
    return batch._replace(micro_batches=micro_batches, tokens=batch.samples * length, sample_length=length)


def _cut_samples(micro_batch: Any, whole: int, length: int) -> Any:
    """A dimension after the batch's runs over tokens if it is as long as a sample, with or without its last label."""
    was_cut = False

    def cut(value: Any) -> Any:
        nonlocal was_cut
        if isinstance(value, Mapping):
            return {name: cut(each) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(*map(cut, value)) if hasattr(value, "_fields") else type(value)(map(cut, value))
        if not isinstance(value, Tensor):
            return value
        for dim, size in enumerate(value.shape[1:], start=1):
            if size in (whole, whole + 1):
                value, was_cut = value.narrow(dim, 0, length + size - whole), True
        return value.contiguous()

    result = cut(micro_batch)
    if not was_cut:
        raise UsageError(
            f"curriculum_learning finds nothing to cut: no tensor of a sample has {whole} or {whole + 1} tokens; "
            "make the samples --seq-length long, or turn it off"
        )
    return result


class BatchReader(Protocol):
    """Ranks that work on one sample each read it for themselves, so every stage has its masks and positions."""

    def read(self, samples: int) -> GlobalBatch: ...

    def close(self) -> None: ...


class EqualBatches:
    """Every micro-batch has --micro-batch-size samples of --seq-length tokens."""

    def __init__(self, stream: Generator[Any, None, None], run: RunConfig, ranks: int, stages: int) -> None:
        self._stream, self._length = stream, run.data.seq_length
        self._by_stage: Batches = tee(stream, stages) if stages > 1 else [stream]
        self._samples_at_once = run.schedule.micro_batch_size * ranks

    def read(self, samples: int) -> GlobalBatch:
        count = samples // self._samples_at_once
        return GlobalBatch(self._by_stage, count, samples, samples * self._length, self._length)

    def close(self) -> None:
        self._stream.close()

"""A global batch as the loop takes it, and the reader that cuts one into micro-batches of equal size."""

from collections.abc import Generator, Iterator, Sequence
from itertools import tee
from typing import Any, NamedTuple, Protocol

from megatron.config.run import RunConfig

Batches = Sequence[Iterator[Any]]  # the same micro-batches for each of this rank's stages


class GlobalBatch(NamedTuple):
    micro_batches: Batches  # this rank's
    count: int  # type: ignore[assignment]  # of those micro-batches. It is the same on all ranks
    samples: int  # on all ranks together, as the tokens are
    tokens: int
    sample_length: int  # of the sample that the average token lies in, for counting attention's FLOPs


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

"""The datasets of a run, and the stream of micro-batches that one data-parallel rank reads from each."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader

from megatron.config.run import DataConfig
from megatron.data.blend import BlendedDataset
from megatron.data.gpt_dataset import SPLITS, Datasets, SplitBuilder
from megatron.data.samplers import in_order, reshuffled
from megatron.data.windows import GPTDataset
from megatron.errors import UsageError


class Samples(Protocol):
    """One of our datasets, or a script's own."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any: ...


def build_datasets(config: DataConfig, samples: tuple[int, int, int], seed: int) -> Datasets:
    """Training, validation and test data. None where no samples are asked for, or where the last two have no data."""
    builder = SplitBuilder(config, seed)
    train, valid, test = (
        builder.build(split, count) if count else None for split, count in zip(SPLITS, samples, strict=True)
    )
    if train is None and samples[0]:
        if not config.data_path:
            raise UsageError("there is no training data; give --data-path or --train-data-path")
        raise UsageError(
            f"--split {config.split!r} leaves nothing of {' '.join(config.data_path)} to train on; "
            "raise its first weight"
        )
    return train, valid, test


def corpus_fingerprints(dataset: Samples | None) -> dict[str, str]:
    """By prefix. A script's own kind of dataset has none."""
    parts = dataset.parts if isinstance(dataset, BlendedDataset) else [dataset]
    return {part.corpus.prefix: part.corpus.content_fingerprint for part in parts if isinstance(part, GPTDataset)}


def micro_batches(
    dataset: Samples,
    config: DataConfig,
    *,
    consumed_samples: int,
    micro_batch_size: int,
    dp_rank: int,
    dp_size: int,
    shuffled_for: Sequence[int] | None = None,
) -> Generator[Any, None, None]:
    """Endless batches of stacked samples, on the CPU. Workers start with the first one and stop on `close()`."""
    place = (len(dataset), consumed_samples, micro_batch_size, dp_rank, dp_size)
    if config.dataloader_type == "cyclic":
        sampler = reshuffled(*place, sharded=config.data_sharding, shuffled_for=shuffled_for)
    else:
        sampler = in_order(*place)
    loader: DataLoader[Any] = DataLoader(
        dataset,  # type: ignore[arg-type]  # it needs no more than `Samples` has
        batch_sampler=sampler,
        num_workers=config.num_workers,
        worker_init_fn=_outlive_signals,
        # Otherwise it seeds its workers from the global generator, and a resumed run gets other dropout masks.
        generator=torch.Generator(),
    )
    return _read(loader)


def _read(loader: Iterable[Any]) -> Generator[Any, None, None]:
    yield from loader


def _outlive_signals(worker: int) -> None:
    # Launchers signal a rank's group and schedulers every process, and a worker's death would fail the rank before it
    # could save. Workers still exit with their rank, which they watch, and when it tells them to.
    os.setpgrp()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=_exit_on_ranks_signal, daemon=True).start()


def _exit_on_ranks_signal() -> None:
    rank = multiprocessing.parent_process()
    while rank and signal.sigwaitinfo([signal.SIGTERM]).si_pid != rank.pid:
        pass
    os._exit(0)

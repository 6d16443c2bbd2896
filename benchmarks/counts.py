"""Counts what traced code asks of an H100: launches and their bytes, collectives, and waits."""

import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from megatron.config.devices import DEVICES
from megatron.planning.tracing import fake_machine
from megatron.planning.tracing.fake_tensors import Listener
from megatron.planning.tracing.memory import DEVICE
from megatron.planning.tracing.work import Message, Work


@dataclass
class Counts:
    launches: Counter[str] = field(default_factory=Counter)  # by operator
    moved: Counter[str] = field(default_factory=Counter)  # bytes outside matrix products and attention, by operator
    collectives: Counter[str] = field(default_factory=Counter)  # by kind
    collective_bytes: Counter[str] = field(default_factory=Counter)
    waits: Counter[str] = field(default_factory=Counter)  # of the host for the GPU, by the code that waited
    stream_waits: Counter[str] = field(default_factory=Counter)  # of one stream for another
    peak_bytes: int = 0

    def copy(self) -> "Counts":
        return self - Counts()

    def __sub__(self, earlier: "Counts") -> "Counts":
        counters = {name: value for name, value in vars(self).items() if isinstance(value, Counter)}
        return replace(self, **{name: value - getattr(earlier, name) for name, value in counters.items()})


class Counting(Listener):
    """Making one turns this process, for the rest of its life, into one rank among H100s."""

    def __init__(self, rank: int, ranks: int) -> None:
        tracer = fake_machine.install(DEVICES["h100"], rank, ranks)
        tracer.listener, self.memory = self, tracer.memory
        self.counts = Counts()
        self.graphs: list[Counts] = []  # what each CUDA graph has recorded
        graph = type("Graph", (), {"replay": lambda _: self.counts.launches.update(["graph"])})
        fake_machine.replace_attributes(torch.cuda, CUDAGraph=graph, graph=self._record_graph)

    @contextmanager
    def counting(self) -> Iterator[Counts]:
        outer, self.counts = self.counts, Counts()
        earlier_peak = self.memory.take_peak()
        yield self.counts
        self.counts.peak_bytes = self.memory.peak[DEVICE]
        self.counts, self.memory.peak = outer, list(map(max, self.memory.peak, earlier_peak))

    def run(self, work: Work) -> None:
        if work.place == DEVICE:
            self.counts.launches[work.name] += 1
            if not (work.is_product or work.is_attention):
                self.counts.moved[work.name] += work.moved

    def send(self, message: Message, result: Any) -> None:
        self.counts.collectives[message.kind] += 1
        self.counts.collective_bytes[message.kind] += message.size

    def host_waits(self) -> None:
        self.counts.waits[_caller()] += 1

    def stream_waits(self) -> None:
        self.counts.stream_waits[_caller()] += 1

    @contextmanager
    def _record_graph(self, *_: Any, **__: Any) -> Iterator[None]:
        with self.counting() as recorded:
            yield
        self.graphs.append(recorded)


def _caller() -> str:
    """The innermost function of the product or of its libraries."""
    frames = [frame for frame in traceback.extract_stack() if _package(frame.filename)]
    return f"{_package(frames[-1].filename)}/{Path(frames[-1].filename).name}:{frames[-1].name}" if frames else "?"


def _package(filename: str) -> str | None:
    if "/planning/tracing/" in filename:
        return None
    return next((name for name in ("megatron", "deepspeed", "transformers") if f"/{name}/" in filename), None)

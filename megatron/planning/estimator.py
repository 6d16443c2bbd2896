"""Estimates runs. Each trace takes a process of its own, since it cannot undo what it replaces."""

import copy
import gc
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from megatron.config.run import RunConfig
from megatron.planning import cpu
from megatron.planning.estimate import Estimate, combine
from megatron.planning.machine import Machine
from megatron.planning.stand_ins import stand_ins
from megatron.planning.tracing.timeline import Request, Timeline, trace

_MOST_PROCESSES = 8


class Estimator:
    """It keeps the traces, since layouts share many. `fake_machine.prepare` must have come first."""

    def __init__(self, machine: Machine, dtype: torch.dtype) -> None:
        self._traces: dict[str, Timeline] = {}  # by the request's text
        if machine.device.is_cpu:
            cpu.process_bytes()  # before this process grows
            (device,) = _in_new_processes(partial(cpu.measured, dtype=dtype), [machine])
            machine = replace(machine, device=device)
        self.machine = machine

    def with_ranks(self, ranks: int) -> "Estimator":
        """On more machines of the same kind."""
        other = copy.copy(self)
        other.machine = replace(self.machine, ranks=ranks)
        return other

    def estimate(self, runs: Sequence[RunConfig]) -> list[Estimate]:
        all_stand_ins = [stand_ins(run, self.machine.device.is_cpu) for run in runs]
        needed = {repr(request): request for each in all_stand_ins for request in each.requests}
        new = {key: request for key, request in needed.items() if key not in self._traces}
        timelines = _in_new_processes(partial(_trace_quietly, machine=self.machine), list(new.values()))
        self._traces.update(zip(new, timelines, strict=True))
        return [
            combine(run, each, [self._traces[repr(request)] for request in each.requests], self.machine)
            for run, each in zip(runs, all_stand_ins, strict=True)
        ]


def _trace_quietly(request: Request, machine: Machine) -> Timeline:
    silence = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):  # the run's log, its warnings and its progress bars
        os.dup2(silence, stream)
    torch.set_num_threads(1)
    gc.freeze()  # DeepSpeed collects garbage several times for each engine, which would walk through every module
    return trace(request, machine.device, machine.ranks_per_node)


def _in_new_processes(function: Callable[[Any], Any], arguments: Sequence[Any]) -> list[Any]:
    """They are forked, so that they need not import anything. A pool would use each again, or hang if one died."""
    most = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
    futures: list[Future[Any]] = []
    with ExitStack() as stack:
        for argument in arguments:
            running = [future for future in futures if not future.done()]
            if len(running) >= most:
                wait(running, return_when=FIRST_COMPLETED)
            process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("fork")))
            futures.append(process.submit(function, argument))
        return [future.result() for future in futures]

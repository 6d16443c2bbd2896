"""Ranks on a CPU: this machine's figures, and the memory that a process has beside its tensors."""

import os
import sys
import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

import psutil
import torch

from megatron.config.devices import FIGURES, GIB, Device
from megatron.kernels import attention
from megatron.kernels.linear import linear
from megatron.planning.machine import Machine
from megatron.planning.tracing.timeline import Timeline

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
# These two are fitted to runs. The second is for the libraries' workspaces, which grow with the matrices up to a limit.
_RUNNING_BYTES = 40 * 2**20  # of the kernels' code and the data's indices
_MOST_WORKSPACE_BYTES = 48 * 2**20


def measured(machine: Machine, dtype: torch.dtype) -> Device:
    """Its device, with this machine's figures where the user gave none. torch's threads do not survive a fork."""
    torch.set_num_threads(machine.threads)
    side, tokens, heads, size = 512, 1024, 4, 64
    matrix, large = torch.ones(side, side, dtype=dtype, requires_grad=True), torch.ones(2**24)
    query = torch.ones(tokens, 1, heads, size, dtype=dtype, requires_grad=True)
    here = Device(
        name="cpu",
        memory=machine_bytes() / GIB / min(machine.ranks, machine.ranks_per_node),
        tflops=6 * side**3 / 1e12 / _seconds(lambda: linear(matrix, matrix).backward(matrix)),
        attention_tflops=7
        * tokens**2
        * heads
        * size
        / 1e12
        / _seconds(lambda: attention(query, query, query).backward(query)),
        bandwidth=2 * large.nbytes / 1e9 / _seconds(large.neg_),
        cores=len(os.sched_getaffinity(0)),
    )
    return replace(here, **{name: getattr(machine.device, name) for name in FIGURES if getattr(machine.device, name)})


def machine_bytes() -> int:
    """A container may have less than its machine."""
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return min(psutil.virtual_memory().total, sys.maxsize if limit == "max" else int(limit))


def _seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=8))


@cache
def process_bytes() -> int:
    """A rank imports what this process has imported."""
    return psutil.Process().memory_info().rss


def resident_bytes(whole: Timeline) -> int:
    """Of a rank's process, at its peak."""
    return process_bytes() + _RUNNING_BYTES + whole.heap + min(whole.heap // 4, _MOST_WORKSPACE_BYTES)

"""Records calls as CUDA graphs, and replays them."""

import atexit
import gc
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist

from megatron.parallel.group import Group

_one_at_a_time = threading.Lock()  # torch allows one recording in a process
_with_collectives: WeakSet["Graphs"] = WeakSet()


def can_record(device: torch.device, group: Group) -> bool:
    """gloo works on the host, which a graph does not record."""
    return device.type == "cuda" and (group.size == 1 or group.uses_nccl)


class Graphs:
    """One graph for each key. They share their scratch memory, since they run in turn and leave no result there."""

    def __init__(self, has_collectives: bool) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._has_run: set[Hashable] = set()
        self._stream = torch.cuda.Stream()
        if has_collectives:
            _clear_before_groups_end()
            _with_collectives.add(self)

    def run(self, key: Hashable, calls: Callable[[], None]) -> None:
        """`calls` must do the same, to the same memory, whenever it comes with this key."""
        if key not in self._has_run:
            # The first run is a plain one, which lets the libraries set themselves up outside the recording.
            calls()
            self._has_run.add(key)
            return
        if key not in self._graphs:
            self._graphs[key] = self._record(calls)
        self._graphs[key].replay()

    def _record(self, calls: Callable[[], None]) -> torch.cuda.CUDAGraph:
        graph, earlier = torch.cuda.CUDAGraph(), next(iter(self._graphs.values()), None)
        pool = None if earlier is None else earlier.pool()
        recording = torch.cuda.graph(graph, pool=pool, stream=self._stream, capture_error_mode="thread_local")
        with _one_at_a_time, _no_garbage_collection(), recording:
            calls()
        return graph

    def clear(self) -> None:
        self._graphs.clear()
        self._has_run.clear()


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """It might destroy a deleted model's graphs, which CUDA forbids during a recording."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def _clear_before_groups_end() -> None:
    """NCCL cannot close a group while a graph holds one of its collectives: `destroy_process_group` would hang.

    torch has no hook for a group's end, so the method that `destroy_process_group` calls is wrapped.
    """
    shutdown = dist.ProcessGroup.shutdown

    def clear_all() -> None:
        for graphs in list(_with_collectives):
            graphs.clear()

    @wraps(shutdown)
    def clear_and_shut_down(group: Any) -> None:
        clear_all()
        shutdown(group)

    dist.ProcessGroup.shutdown = clear_and_shut_down  # type: ignore[method-assign, assignment]
    atexit.register(clear_all)

"""Named stopwatches, for --timing-log-level and for scripts."""

import time
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from megatron.errors import UsageError
from megatron.parallel.group import Group


class Timer:
    def __init__(self, name: str, is_exact: bool) -> None:
        self.name, self.is_exact = name, is_exact
        self._seconds = 0.0
        self._start: float | None = None

    def _now(self, barrier: bool) -> float:
        if barrier and dist.is_initialized():
            dist.barrier()
        if self.is_exact and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    def start(self, barrier: bool = False) -> None:
        if self._start is not None:
            raise UsageError(f"the timer {self.name!r} is running already; stop it first")
        self._start = self._now(barrier)

    def stop(self, barrier: bool = False) -> None:
        if self._start is None:
            raise UsageError(f"the timer {self.name!r} is not running; start it first")
        self._seconds += self._now(barrier) - self._start
        self._start = None

    def reset(self) -> None:
        self._seconds, self._start = 0.0, None

    def elapsed(self, reset: bool = True, barrier: bool = False) -> float:
        """Seconds. A running timer runs on."""
        if self._start is not None:
            self.stop(barrier)
            self.start()
        seconds = self._seconds
        if reset:
            self._seconds = 0.0
        return seconds

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()


class Timers:
    """A timer above `level` does not wait for the GPU, and is printed only if it is asked for by name."""

    def __init__(self, level: int, option: str, ranks: Group) -> None:
        self._level, self._option, self._ranks = level, option, ranks
        self._timers: dict[str, Timer] = {}

    def __call__(self, name: str, log_level: int | None = None) -> Timer:
        if name not in self._timers:
            self._timers[name] = Timer(name, (2 if log_level is None else log_level) <= self._level)
        return self._timers[name]

    def log(
        self,
        names: Iterable[str] | None = None,
        rank: int | None = None,
        normalizer: float = 1.0,
        reset: bool = True,
        barrier: bool = False,
    ) -> None:
        """Every rank calls this, and `rank` or else the last one prints."""
        if names is None:
            names = [name for name, timer in self._timers.items() if timer.is_exact]
        by_rank = self._seconds_by_rank(names, reset, barrier)
        printing_rank = self._ranks.size - 1 if rank is None else rank
        if self._ranks.rank != printing_rank or not any(by_rank):
            return
        heading = {"max": "max time", "minmax": "(min, max) time", "all": "times"}[self._option]
        lines = [f"{heading} across ranks (ms):"]
        for name in dict.fromkeys(name for times in by_rank for name in times):
            values = [1000 * times[name] / normalizer for times in by_rank if name in times]
            shown = {"max": [max(values)], "minmax": [min(values), max(values)], "all": values}[self._option]
            text = ", ".join(f"{value:.2f}" for value in shown)
            lines.append(f"    {name + ' ':.<48}: " + (f"({text})" if len(shown) > 1 else text))
        print("\n".join(lines), flush=True)

    def write(
        self,
        names: Iterable[str],
        writer: Any,
        iteration: int,
        normalizer: float = 1.0,
        reset: bool = False,
        barrier: bool = False,
    ) -> None:
        """Every rank calls this. Those with a `writer` draw the slowest rank's seconds, as `NAME-time`."""
        if normalizer <= 0:
            raise UsageError(f"normalizer is {normalizer}; it must be above 0")
        by_rank = self._seconds_by_rank(names, reset, barrier)
        if writer is None:
            return
        for name in dict.fromkeys(name for times in by_rank for name in times):
            writer.add_scalar(f"{name}-time", max(times.get(name, 0.0) for times in by_rank) / normalizer, iteration)

    def _seconds_by_rank(self, names: Iterable[str], reset: bool, barrier: bool) -> list[dict[str, float]]:
        if barrier:
            self._ranks.gather_ints(0)
        own = {name: self._timers[name].elapsed(reset) for name in names if name in self._timers}
        return self._ranks.gather_objects(own)

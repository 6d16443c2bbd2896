"""Where the time of a training step on the CPU goes, by torch's profiler."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from unittest import mock

import torch

from megatron.kernels import native

# A kind of work, and parts of the names of its operators.
KINDS = {
    "Products": ("Matmul", "aten::mm", "aten::addmm", "mkldnn"),
    "Attention": ("Flash", "flash_attention"),
    "Messages": ("c10d", "all_to_all", "_Pair"),
}


def profile_rows(steps: Mapping[str, Callable[[], object]], rounds: int) -> list[dict[str, str]]:
    """Each step's mean milliseconds by kind of work. The steps take turns."""
    seconds: dict[str, Counter[str]] = {name: Counter() for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            profile = Profile()
            step()
            seconds[name].update(profile.stop())
    return [profile_row(name, by_kind, rounds) for name, by_kind in seconds.items()]


def profile_row(side: str, seconds: Mapping[str, float], steps: int = 1) -> dict[str, str]:
    return {"Side": side, **{f"{kind}, ms": f"{1e3 * total / steps:,.0f}" for kind, total in seconds.items()}}


class Profile:
    """Records from the moment at which it is made."""

    def __init__(self) -> None:
        run_op = native.Call.on_cpu

        def run_named_op(call: native.Call) -> None:
            """The profiler does not see our C++ ops by itself."""
            with torch.profiler.record_function(type(call._problem).__name__):
                run_op(call)

        self._stack = ExitStack()
        self._stack.enter_context(mock.patch.object(native.Call, "on_cpu", run_named_op))
        self._profiler = self._stack.enter_context(torch.profiler.profile())
        self._start = time.perf_counter()

    def stop(self) -> dict[str, float]:
        """The seconds by kind of work."""
        whole = time.perf_counter() - self._start
        self._stack.close()
        events = self._profiler.key_averages()
        seconds = {
            kind: sum(event.self_cpu_time_total for event in events if any(name in event.key for name in names)) / 1e6
            for kind, names in KINDS.items()
        }
        return {"Step": whole, **seconds, "The rest": whole - sum(seconds.values())}

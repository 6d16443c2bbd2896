"""Where the time of a training step on the CPU goes, by torch's profiler."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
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
            seconds[name].update(_profile(step))
    return [
        {"Side": name, **{f"{kind}, ms": f"{1e3 * total / rounds:,.0f}" for kind, total in by_kind.items()}}
        for name, by_kind in seconds.items()
    ]


def _profile(step: Callable[[], object]) -> dict[str, float]:
    run_op = native.Call.on_cpu

    def run_named_op(call: native.Call) -> None:
        """The profiler does not see our C++ ops by itself."""
        with torch.profiler.record_function(type(call._problem).__name__):
            run_op(call)

    with mock.patch.object(native.Call, "on_cpu", run_named_op), torch.profiler.profile() as profiler:
        start = time.perf_counter()
        step()
        whole = time.perf_counter() - start
    events = profiler.key_averages()
    seconds = {
        kind: sum(event.self_cpu_time_total for event in events if any(name in event.key for name in names)) / 1e6
        for kind, names in KINDS.items()
    }
    return {"Step": whole, **seconds, "The rest": whole - sum(seconds.values())}

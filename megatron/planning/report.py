"""What `plan` prints."""

from collections.abc import Sequence
from typing import Any

from megatron.config.devices import GIB
from megatron.planning.estimate import Estimate
from megatron.planning.machine import Machine
from megatron.planning.search import Plan


def as_json(plans: Sequence[Plan]) -> dict[str, Any]:
    return {
        "layouts": [
            {
                "flags": " ".join(plan.flags),
                "peak_bytes": plan.estimate.peak_bytes,
                "parts": plan.estimate.parts._asdict(),
                "host_bytes": plan.estimate.host_bytes,
                "bytes_within_machines": plan.estimate.bytes_within_machines,
                "bytes_between_machines": plan.estimate.bytes_between_machines,
                "step_seconds": plan.estimate.step_seconds,
                "global_batch_size": plan.estimate.samples,
                "seq_length": plan.seq_length,
                "ranks": plan.ranks,
                "fits": plan.fits,
            }
            for plan in plans
        ]
    }


def describe_machine(machine: Machine) -> str:
    nodes = -(-machine.ranks // machine.ranks_per_node)
    ranks = f"{_count(machine.ranks, 'rank')} on {_count(nodes, 'machine')}"
    return f"{ranks}, with {size(machine.usable_bytes)} for a rank to use\n--device {machine.device}"


def describe(plan: Plan, machine: Machine) -> str:
    estimate, tokens = plan.estimate, plan.estimate.samples * plan.seq_length
    parts = ", ".join(f"{name} {size(value)}" for name, value in estimate.parts._asdict().items())
    lines = [
        " ".join(plan.flags),
        f"memory  {size(estimate.peak_bytes)}: {parts}",
        f"host    {'the same memory' if machine.device.is_cpu else size(estimate.host_bytes)}",
        f"sent    {size(estimate.bytes_within_machines)} within machines and {size(estimate.bytes_between_machines)} "
        "between them, by a rank in a step",
        f"step    {_figure(estimate.step_seconds)} s for {_count(estimate.samples, 'sample')}, or "
        f"{tokens / estimate.step_seconds:,.0f} tokens/s",
    ]
    return "\n    ".join(lines)


def describe_excess(estimate: Estimate, machine: Machine) -> str:
    """It is empty if the run fits."""
    needs = [("of memory", estimate.peak_bytes, machine.usable_bytes)]
    if not machine.device.is_cpu:
        needs.append(("of host memory", estimate.host_bytes, machine.usable_host_bytes))
    return " and ".join(
        f"{size(needed)} {kind} on a rank, where {size(usable)} can be used"
        for kind, needed, usable in needs
        if needed > usable
    )


def size(count: float) -> str:
    return f"{_figure(count / GIB)} GiB" if count >= GIB else f"{count / 2**20:.0f} MiB"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"

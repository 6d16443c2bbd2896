"""Which kernels have run in this process, so that a run can name them. Nothing is decided from this record."""

from collections import defaultdict
from collections.abc import Iterable

_used: set[tuple[str, str]] = set()


def record(operation: str, kernel: str) -> None:
    _used.add((operation, kernel))


def take() -> set[tuple[str, str]]:
    """The (operation, kernel) pairs that have run since the last call."""
    used = set(_used)
    _used.clear()
    return used


def describe(used: Iterable[tuple[str, str]]) -> str:
    """Such as `attention: cuda-flash, cudnn; loss: triton`."""
    kernels = defaultdict(list)
    for operation, kernel in sorted(set(used)):
        kernels[operation].append(kernel)
    return "; ".join(f"{operation}: {', '.join(names)}" for operation, names in kernels.items())

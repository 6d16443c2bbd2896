"""How far a layout's trial lies from one process's."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from megatron.checkpointing.native import MASTER, WEIGHTS
from megatron.checkpointing.source import logical_tensors
from megatron.parallel.slices import Slice
from megatron.verification.trial import Trial


class Difference(NamedTuple):
    """Relative to the size of the expected values; infinite if one side is not finite."""

    quantity: str
    place: str
    value: float


def differences(layout: Trial, expected: Trial) -> list[Difference]:
    """In the order in which a fault would reach them. One in a gradient spreads towards the input."""
    steps = [
        [
            Difference(quantity, f"step {index + 1}", _relative(abs(ours[index] - theirs[index]), abs(theirs[index])))
            for index in range(len(theirs))
        ]
        for quantity, ours, theirs in (
            ("loss", layout.losses, expected.losses),
            ("gradient norm", layout.grad_norms, expected.grad_norms),
        )
    ]
    first, *later = zip(*steps, strict=True)
    gradients = list(_by_tensor("gradient", _gradient, layout, expected))
    weights = _by_tensor("weight", _weight, layout, expected)
    return [first[0], *reversed(gradients), first[1], *(each for pair in later for each in pair), *weights]


def _gradient(trial: Trial, part: Slice) -> Tensor:
    """The first step's, before clipping: Adam's first moment is a known multiple of it."""
    optimizer = trial.run.optimizer
    clipping = min(1, optimizer.clip_grad / (trial.grad_norms[0] + 1e-6)) if optimizer.clip_grad else 1
    return trial.first.reader("exp_avg")(part) / ((1 - optimizer.adam_beta1) * clipping)


def _weight(trial: Trial, part: Slice) -> Tensor:
    return trial.last.reader(MASTER if MASTER in trial.last.tensors else WEIGHTS)(part)


def _by_tensor(
    quantity: str, read: Callable[[Trial, Slice], Tensor], layout: Trial, expected: Trial
) -> Iterator[Difference]:
    """A bias is measured against its whole module: a key's has a gradient of exactly zero, and so no size."""
    errors, sizes = {}, defaultdict[object, float](float)
    for part in logical_tensors(expected.last.config).values():
        theirs = read(expected, part)
        errors[part] = (read(layout, part) - theirs).abs().max().item()
        sizes[part.address[:2]] = max(sizes[part.address[:2]], theirs.abs().max().item())
    for part, error in errors.items():
        yield Difference(quantity, part.name, _relative(error, sizes[part.address[:2]]))


def _relative(error: float, size: float) -> float:
    return error and (error / size if size and math.isfinite(error) else math.inf)

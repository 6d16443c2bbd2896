"""How far a layout's trial lies from one process's."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from megatron.checkpointing.native import MASTER, WEIGHTS
from megatron.checkpointing.source import logical_tensors
from megatron.parallel.slices import Slice
from megatron.verification.trial import Trial

STEP_QUANTITIES = ("loss", "balance loss", "gradient norm")  # compared at every step; the second, only with experts
TENSOR_QUANTITIES = ("gradient", "weight")  # compared for every tensor


class Difference(NamedTuple):
    quantity: str
    place: str  # a step, or the name of a logical tensor
    value: float  # relative to the size of the expected values; infinite if one side is not finite


def differences(actual: Trial, expected: Trial) -> list[Difference]:
    """In the order in which a fault would reach them. A wrong gradient spreads from the loss towards the input."""
    losses = _by_step("loss", actual.losses, expected.losses)
    balances = _by_step("balance loss", actual.balance_losses, expected.balance_losses)
    norms = _by_step("gradient norm", actual.grad_norms, expected.grad_norms)
    gradients = _by_tensor("gradient", _gradient, actual, expected)
    ordered = [losses[0], *balances[:1], *reversed(gradients), norms[0]]
    for step in range(1, len(losses)):
        ordered += [losses[step], *balances[step : step + 1], norms[step]]
    return ordered + _by_tensor("weight", _weight, actual, expected)


def _by_step(quantity: str, actual: Sequence[float], expected: Sequence[float]) -> list[Difference]:
    return [
        Difference(quantity, f"step {step}", _relative(abs(ours - theirs), abs(theirs)))
        for step, (ours, theirs) in enumerate(zip(actual, expected, strict=True), 1)
    ]


def _gradient(trial: Trial, part: Slice) -> Tensor:
    """The first step's, before clipping: Adam's first moment is a known multiple of it."""
    optimizer = trial.run.optimizer
    clipping = 1.0
    if optimizer.clip_grad:
        clipping = min(1.0, optimizer.clip_grad / (trial.grad_norms[0] + 1e-6))
    return trial.first.reader("exp_avg")(part) / ((1 - optimizer.adam_beta1) * clipping)


def _weight(trial: Trial, part: Slice) -> Tensor:
    """The last step's, from the fp32 copy if the run keeps one."""
    kind = MASTER if MASTER in trial.last.tensors else WEIGHTS
    return trial.last.reader(kind)(part)


def _by_tensor(
    quantity: str, read: Callable[[Trial, Slice], Tensor], actual: Trial, expected: Trial
) -> list[Difference]:
    """Each error is relative to the largest value in its module, since the key bias's own gradient is exactly zero.

    So is that of an expert without tokens, and a layer's experts therefore count as one.
    """
    errors = []
    module_sizes: dict[tuple[int | None, str], float] = defaultdict(float)
    logical = logical_tensors(expected.last.config).values()
    for part in (part for part in logical if part.name in expected.last.tensors["exp_avg"]):  # the others are frozen
        layer, module, _ = part.address
        module = re.sub(r"experts\.\d+", "experts", module)
        reference = read(expected, part)
        error = (read(actual, part) - reference).abs().max().item()
        errors.append((part.name, (layer, module), error))
        module_sizes[layer, module] = max(module_sizes[layer, module], reference.abs().max().item())
    return [Difference(quantity, name, _relative(error, module_sizes[owner])) for name, owner, error in errors]


def _relative(error: float, size: float) -> float:
    if error == 0:
        return 0.0
    if size == 0 or not math.isfinite(error):
        return math.inf
    return error / size

"""The rounding floor: how far two correct runs of one model lie apart, only because they round differently."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from megatron.config.limits import ROUNDING_MARGIN
from megatron.config.run import RunConfig
from megatron.errors import UsageError
from megatron.model.experts import ExpertMLP
from megatron.verification.compare import STEP_QUANTITIES, TENSOR_QUANTITIES, Difference, differences
from megatron.verification.trial import Trial, run_trial

_MOST_TRIALS = 3
_TIE = 4  # two of a router's logits that are closer than so many rounding errors may come out in either order
_QUANTITIES = (*STEP_QUANTITIES, *TENSOR_QUANTITIES)


def _round_otherwise(model: nn.Module, *, seed: int) -> None:
    """Moves the last bit of the embedding's output at random, so that later sums round otherwise."""
    generator = torch.Generator().manual_seed(seed)

    def move_last_bit(module: nn.Module, inputs: object, hidden: Tensor) -> Tensor:
        directions = torch.randint(-1, 2, hidden.shape, generator=generator, device="cpu").to(hidden)
        return hidden + hidden.detach() * directions * torch.finfo(hidden.dtype).eps

    model.get_submodule("embedding").register_forward_hook(move_last_bit)
    if seed == _MOST_TRIALS - 1:
        # Rounding seldom changes a choice of experts, so it may have done so in the layout and in no trial so far.
        for module in model.modules():
            if isinstance(module, ExpertMLP):
                module.router.register_forward_hook(partial(_turn_closest_tie, module.config.topk))


def _turn_closest_tie(topk: int, router: nn.Module, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
    """Swaps the two logits of a call that decide a choice by the least, if rounding could have swapped them."""
    values, experts = logits.detach().flatten(0, 1).sort(descending=True)
    first = 0 if topk == 2 else topk - 1  # with two experts, the balance loss counts the better one
    gaps = (values[:, :-1] - values[:, 1:])[:, first:topk]
    if not gaps.numel() or gaps.min() > _TIE * torch.finfo(inputs[0].dtype).eps * values.square().mean().sqrt():
        return logits
    token, place = divmod(int(gaps.argmin()), gaps.size(1))
    pair = slice(first + place, first + place + 2)
    change = torch.zeros_like(values)
    change[token, experts[token, pair]] = values[token, pair].flip(0) - values[token, pair]
    return logits + change.view_as(logits)


@dataclass(frozen=True)
class Limits:
    """The largest relative difference that is accepted, for each quantity."""

    by_quantity: dict[str, float]
    description: str

    @classmethod
    def fixed(cls, tolerance: float) -> "Limits":
        return cls(dict.fromkeys(_QUANTITIES, tolerance), f"{tolerance:.2g}")

    @classmethod
    def above(cls, floors: dict[str, float]) -> "Limits":
        by_quantity = {quantity: ROUNDING_MARGIN * floor for quantity, floor in floors.items()}
        return cls(by_quantity, f"{ROUNDING_MARGIN} times the rounding floor")

    def exceeded_by(self, difference: Difference) -> bool:
        return difference.value > self.by_quantity[difference.quantity]


def measure_floors(run: RunConfig, expected: Trial, found: Sequence[Difference], folder: Path) -> dict[str, float]:
    """Repeats the one-process `run` with other rounding, and compares it with its `expected` result.

    One measurement may be low by chance, so a few more are taken while the layout's `found` differences are too large.
    """
    measured: list[Difference] = []
    for seed in range(_MOST_TRIALS):
        trial = run_trial(run, folder, add_hooks=partial(_round_otherwise, seed=seed))
        measured += differences(trial, expected)
        shutil.rmtree(folder)
        floors = _rounding_floors(measured)
        if not all(math.isfinite(floor) for floor in floors.values()):
            raise UsageError("one process gives results that are not finite, so there is nothing to compare with")
        limits = Limits.above(floors)
        if not any(limits.exceeded_by(difference) for difference in found):
            break
    return floors


def _rounding_floors(measured: Sequence[Difference]) -> dict[str, float]:
    """For each quantity, the largest of the differences between correct runs."""
    # No result is known more closely than its own last bit.
    compared = {difference.quantity for difference in measured}
    floors = {quantity: torch.finfo(torch.float32).eps for quantity in _QUANTITIES if quantity in compared}
    for difference in measured:
        floors[difference.quantity] = max(floors[difference.quantity], difference.value)
    # Two runs may round a loss, a norm or a small update alike by luck. The gradients show rounding more reliably.
    return {quantity: max(floor, floors["gradient"]) for quantity, floor in floors.items()}

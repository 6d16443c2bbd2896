"""The rounding floor: how far two correct runs of one model lie apart, only because they round differently."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.config.run import RunConfig
from megatron.data.tokenizer import Tokenizer
from megatron.parallel.initialization import Initializer
from megatron.parallel.stage import Stage
from megatron.training.timers import Timers
from megatron.verification.compare import Difference
from megatron.verification.trial import RandomTask

MARGIN = 3  # a difference of more than this many floors is a fault


class OtherRounding(RandomTask):
    """Moves the last bit of the embedding's output at random. Every later sum then rounds differently."""

    def __init__(self, run: RunConfig, tokenizer: Tokenizer, timers: Timers, *, seed: int) -> None:
        super().__init__(run, tokenizer, timers)
        self.generator = torch.Generator().manual_seed(seed)

    def model(self, config: ModelConfig, stage: Stage, initializer: Initializer) -> nn.Module:
        model = super().model(config, stage, initializer)
        model.get_submodule("embedding").register_forward_hook(self._move_last_bit)
        return model

    def _move_last_bit(self, module: nn.Module, inputs: object, hidden: Tensor) -> Tensor:
        directions = torch.randint(-1, 2, hidden.shape, generator=self.generator, device="cpu").to(hidden)
        return hidden + hidden.detach() * directions * torch.finfo(hidden.dtype).eps


@dataclass(frozen=True)
class Limits:
    """The largest relative difference that is accepted, for each quantity."""

    by_quantity: dict[str, float]

    @classmethod
    def fixed(cls, tolerance: float) -> "Limits":
        return cls(dict.fromkeys(("loss", "gradient norm", "gradient", "weight"), tolerance))

    @classmethod
    def above(cls, floors: dict[str, float]) -> "Limits":
        return cls({quantity: MARGIN * floor for quantity, floor in floors.items()})

    def exceeded_by(self, difference: Difference) -> bool:
        return difference.value > self.by_quantity[difference.quantity]


def rounding_floors(measured: Iterable[Difference]) -> dict[str, float]:
    """For each quantity, the largest of the differences between correct runs."""
    # No result is known more closely than its own last bit.
    floors = Limits.fixed(torch.finfo(torch.float32).eps).by_quantity
    for difference in measured:
        floors[difference.quantity] = max(floors[difference.quantity], difference.value)
    # Two runs may round a loss, a norm or a small update alike by luck. The gradients show rounding more reliably.
    return {quantity: max(floor, floors["gradient"]) for quantity, floor in floors.items()}

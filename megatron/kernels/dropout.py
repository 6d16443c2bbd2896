"""Dropout whose mask is a function of a seed, so that it can be replayed, shared or kept apart at will."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def derive_seed(*labels: int | str) -> int:
    """A 63-bit seed that is unrelated to the one for any other labels."""
    return int.from_bytes(hashlib.blake2b(repr(labels).encode(), digest_size=8).digest()) >> 1


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the device's default generator for a while: torch's fused kernels take no generator of ours."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)


@dataclass(frozen=True, eq=False)
class Dropout:
    """One use of dropout. Attention's backward pass must get the very object that its forward pass got."""

    probability: float
    seed: int
    # Where a back end leaves, under a tile's seed, the generator state that its backward kernel asks for.
    states: dict[int, Any] = field(default_factory=dict)

    def part(self, *labels: int) -> "Dropout":
        return Dropout(self.probability, derive_seed(self.seed, *labels), self.states)

    def __call__(self, tensor: Tensor) -> Tensor:
        with seeded(self.seed, tensor.device):
            # The mask is drawn in memory order.
            return F.dropout(tensor.contiguous(), self.probability)

"""Keeps the ranks of a tensor-parallel model on the same inputs and the same random numbers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from megatron.errors import UsageError
from megatron.parallel.checksum import checksum
from megatron.parallel.group import Group

_FINISHED = -1  # no checksum is negative


def require_same(group: Group, *inputs: Tensor | None) -> None:
    """Ranks with different inputs would add up parts of different answers."""
    if group.size > 1:
        _agree(group, checksum(*inputs))


@contextmanager
def one_generation(group: Group) -> Iterator[None]:
    """All ranks sample with the first one's random state, and must stop together."""
    if group.size == 1:
        yield
        return
    generators = [torch.default_generator]
    if torch.cuda.is_available():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    own = [generator.get_state() for generator in generators]
    first = group.gather_objects(own)[0]
    # Ranks that were seeded alike must stay alike, so only a state that differed is put back.
    differing = [index for index, state in enumerate(own) if not torch.equal(state, first[index])]
    for index in differing:
        generators[index].set_state(first[index])
    try:
        yield
    finally:
        for index in differing:
            generators[index].set_state(own[index])
    _agree(group, _FINISHED)


def _agree(group: Group, value: int) -> None:
    values = group.gather_ints(value)
    if len(set(values)) > 1:
        what = "stopped generating at different tokens" if _FINISHED in values else "were given different inputs"
        raise UsageError(
            f"the {group.size} tensor-parallel ranks {what}; call the model with the same arguments on each"
        )

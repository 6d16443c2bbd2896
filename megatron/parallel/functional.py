"""torch's functional collectives: they return at once, and a compiled graph can hold them and keeps their order.

The operators are private. tests/parallel/test_overlap.py and tests/model/test_compile.py fail if one moves.
`group` is a process group's name, and a result holds nothing until it has passed through `wait`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_OPS = torch.ops._c10d_functional


def wait(result: Tensor) -> Tensor:
    """It waits for every collective that writes to the same storage, and so for the other slices of a tensor too."""
    return _OPS.wait_tensor(result)


def all_reduce(tensor: Tensor, group: str) -> Tensor:
    return _OPS.all_reduce(tensor.contiguous(), "sum", group)


def all_reduce_in_place(tensor: Tensor, group: str) -> Tensor:
    """For a contiguous tensor, outside compiled graphs."""
    return _OPS.all_reduce_(tensor, "sum", group)


def all_gather(part: Tensor, group: str, size: int) -> Tensor:
    return _OPS.all_gather_into_tensor(part.contiguous(), size, group)


def reduce_scatter(whole: Tensor, group: str, size: int) -> Tensor:
    return _OPS.reduce_scatter_tensor(whole.contiguous(), "sum", size, group)


def reduce_scatter_into(part: Tensor, whole: Tensor, group: str, size: int) -> Tensor:
    """For a contiguous `part`, outside compiled graphs."""
    return _OPS.reduce_scatter_tensor_out(whole.contiguous(), "sum", size, group, out=part)


def all_to_all(tensor: Tensor, group: str, sent: Sequence[int], received: Sequence[int]) -> Tensor:
    return _OPS.all_to_all_single(tensor.contiguous(), list(received), list(sent), group)

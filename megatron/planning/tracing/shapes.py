"""Remembers what an operator returned for arguments of some shapes. torch's shape functions are slow Python."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

Recipe = Callable[[Sequence[Tensor]], Any]  # it makes the result anew, given the tensors among the arguments


def signature(value: Any, tensors: list[Tensor]) -> Hashable:
    """All of an argument that decides a result's shape. The tensors in it are added to `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple([signature(each, tensors) for each in value])
    return value, type(value).__name__  # 1 and 1.0 are equal, but give other dtypes


def recipe_for(result: Any, tensors: Sequence[Tensor]) -> Recipe | None:
    """None if the result is a view of an argument."""
    if isinstance(result, list | tuple):
        recipes = [recipe for each in result if (recipe := recipe_for(each, tensors))]
        if len(recipes) < len(result):
            return None
        kind = list if isinstance(result, list) else tuple
        return lambda given: kind([recipe(given) for recipe in recipes])
    if not isinstance(result, Tensor):
        return lambda given: result
    for index, tensor in enumerate(tensors):
        if tensor is result:
            return partial(_argument, index)
    if any(tensor.untyped_storage() is result.untyped_storage() for tensor in tensors):
        return None
    return partial(_new, result.shape, result.stride(), result.dtype)


def _argument(index: int, given: Sequence[Tensor]) -> Tensor:
    return given[index]


def _new(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, given: Sequence[Tensor]) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")

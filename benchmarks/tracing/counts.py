"""What one operator costs: a launch and its bytes, a collective, or a wait."""

import traceback
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor
from torch._C import TensorBase
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "mv", "addmv", "_grouped_mm"}
_NO_KERNEL = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "lift_fresh"),
    *("record_stream", "set_", "resize_", "is_pinned", "is_same_size", "wait_tensor"),
    "_has_compatible_shallow_copy_type",
}
_OVERWRITES = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}  # these do not read their first argument
_READS_ONLY_A_SHAPE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_PICKS = {"embedding", "index_select", "gather", "index"}  # of their first argument these read what they return
_PLACES = {"index_copy_", "index_put_", "scatter_", "scatter_add_"}  # of it these write only what they are given
_COLLECTIVES = {
    "all-reduce": ("allreduce", "all_reduce"),
    "all-gather": ("allgather", "all_gather"),
    "reduce-scatter": ("reduce_scatter",),
    "all-to-all": ("alltoall", "all_to_all"),
    "send": ("send",),
    "receive": ("recv",),
}


def is_fake(value: Any) -> bool:
    """Whether it is a tensor on the GPU that is not there."""
    return isinstance(value, Tensor) and vars(TensorBase)["is_meta"].__get__(value)


@dataclass
class Counts:
    launches: Counter[str] = field(default_factory=Counter)  # by operator
    moved: Counter[str] = field(default_factory=Counter)  # bytes outside matrix products and attention, by operator
    collectives: Counter[str] = field(default_factory=Counter)  # by kind
    collective_bytes: Counter[str] = field(default_factory=Counter)
    waits: Counter[str] = field(default_factory=Counter)  # of the host for the GPU, by the code that waited
    stream_waits: Counter[str] = field(default_factory=Counter)  # of one stream for another
    peak_bytes: int = 0

    def copy(self) -> "Counts":
        return self - Counts()

    def __sub__(self, earlier: "Counts") -> "Counts":
        counters = {name: value for name, value in vars(self).items() if isinstance(value, Counter)}
        return replace(self, **{name: value - getattr(earlier, name) for name, value in counters.items()})

    def add_wait(self) -> None:
        self.waits[_caller()] += 1

    def add_stream_wait(self) -> None:
        self.stream_waits[_caller()] += 1

    def add_operator(self, operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        name = operator.overloadpacket.__name__
        if operator.is_view or name in _NO_KERNEL or operator.namespace == "prim":
            return
        if "c10d" in operator.namespace:
            kind = next((kind for kind, words in _COLLECTIVES.items() if any(word in name for word in words)), name)
            self.collectives[kind] += 1
            # The whole tensor: the input of a reduce-scatter, and the output of an all-gather.
            self.collective_bytes[kind] += max(_bytes(each) for each in (*args, result))
            return
        self.launches[name] += 1
        if name not in _PRODUCTS and "attention" not in name:
            self.moved[name] += _traffic(name, operator, args, kwargs, result)


def _traffic(name: str, operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
    """Each input is read once and each output written once, as if there were no cache."""
    schema = operator._schema
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    total = 0
    for position, argument in enumerate(schema.arguments):
        size = _bytes(given.get(argument.name))
        is_written = argument.alias_info is not None and argument.alias_info.is_write
        if position == 0 and name in _READS_ONLY_A_SHAPE:
            continue
        if position == 0 and name in _PICKS:
            total += _bytes(result)
        elif position == 0 and name in _PLACES:
            total += _bytes(args[1:])
        elif is_written and not (argument.is_out or (position == 0 and name in _OVERWRITES)):
            total += 2 * size
        else:
            total += size
    returns_an_argument = any(value.alias_info is not None for value in schema.returns)
    return total if returns_an_argument else total + _bytes(result)


def _bytes(value: Any) -> int:
    """Of the tensors on the GPU. A dimension that is expanded counts once."""
    total = 0
    for tensor in tree_leaves(value):
        if is_fake(tensor):
            elements = 1
            for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
                elements *= size if stride else min(size, 1)
            total += elements * tensor.element_size()
    return total


def _caller() -> str:
    """The innermost function of the product or of its libraries."""
    frames = [frame for frame in traceback.extract_stack() if _package(frame.filename)]
    return f"{_package(frames[-1].filename)}/{Path(frames[-1].filename).name}:{frames[-1].name}" if frames else "?"


def _package(filename: str) -> str | None:
    return next((name for name in ("megatron", "deepspeed", "transformers") if f"/{name}/" in filename), None)

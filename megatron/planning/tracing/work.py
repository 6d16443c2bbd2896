"""What one operator asks of the machine: arithmetic and memory traffic, or a message to other ranks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch._ops import OpOverload
from torch.distributed.distributed_c10d import _resolve_process_group

# Each matrix product, and the place of its first factor among its arguments.
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "_grouped_mm": 0, "_linear_pointwise": 0}
_PRODUCTS |= {"addmm": 1, "addmm_": 1, "baddbmm": 1, "addmv": 1}
_NO_KERNEL = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "lift_fresh"),
    *("record_stream", "set_", "resize_", "is_pinned", "is_same_size", "_has_compatible_shallow_copy_type"),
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


class Work(NamedTuple):
    """One kernel."""

    name: str
    place: int  # where it runs
    moved: int  # bytes of that place's memory
    flops: int = 0  # of a matrix product
    copied: int = 0  # bytes between the device and the host

    @property
    def is_attention(self) -> bool:
        return "attention" in self.name

    @property
    def is_product(self) -> bool:
        return self.name in _PRODUCTS


class Message(NamedTuple):
    """One collective, send or receive."""

    kind: str
    size: int  # bytes of the whole tensor: the input of a reduce-scatter, and the output of an all-gather
    group: Any
    shares: Sequence[int] | None  # an all-to-all's rows for each rank, unless they are equal
    is_awaited: bool  # whether it is a functional collective, which `wait_tensor` ends
    is_background: bool  # whether it returns at once, with a handle that the tracer does not see again
    takes_list: bool  # whether its parts are separate tensors


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return []


def count_bytes(tensors: Sequence[Tensor]) -> int:
    """A dimension that is expanded counts once."""
    total = 0
    for tensor in tensors:
        elements = 1
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
            elements *= size if stride else min(size, 1)
        total += elements * tensor.element_size()
    return total


def describe_work(
    operator: OpOverload,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    result: Any,
    place: int,
    place_of: Callable[[Tensor], int | None],
) -> Work | None:
    """None for an operator that launches nothing."""
    name = operator.overloadpacket.__name__
    if name in _NO_KERNEL:
        return None

    def bytes_here(value: Any) -> int:
        return count_bytes([tensor for tensor in tensors_in(value) if place_of(tensor) == place])

    return Work(name, place, _traffic(name, operator, args, kwargs, result, bytes_here), _flops(name, args))


def describe_message(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Message:
    name, given = operator.overloadpacket.__name__, _by_name(operator, args, kwargs)
    is_functional = "group_name" in given
    group = (
        _resolve_process_group(given["group_name"])
        if is_functional
        else dist.ProcessGroup.unbox(given["process_group"])
    )
    splits = [given.get(key) or () for key in ("input_split_sizes", "output_split_sizes")]
    return Message(
        kind=next((kind for kind, words in _COLLECTIVES.items() if any(word in name for word in words)), name),
        size=max(count_bytes(tensors_in(each)) for each in (*args, result)),
        group=group,
        shares=max(splits, key=sum) or None,
        is_awaited=is_functional,
        is_background=not is_functional and given.get("async_op", True),
        takes_list=name in ("allgather_", "reduce_scatter_"),
    )


def _by_name(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs


def _flops(name: str, args: Sequence[Any]) -> int:
    if name not in _PRODUCTS:
        return 0
    left, right = args[_PRODUCTS[name] :][:2]
    if name == "_linear_pointwise":
        return 2 * left.numel() * len(right)
    return 2 * left.numel() * (right.size(-1) if right.dim() > 1 else 1)


def _traffic(
    name: str,
    operator: OpOverload,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    result: Any,
    bytes_of: Callable[[Any], int],
) -> int:
    """Each input is read once and each output written once, as if there were no cache."""
    schema, given = operator._schema, _by_name(operator, args, kwargs)
    total = 0
    for position, argument in enumerate(schema.arguments):
        size = bytes_of(given.get(argument.name))
        is_written = argument.alias_info is not None and argument.alias_info.is_write
        if position == 0 and name in _READS_ONLY_A_SHAPE:
            continue
        if position == 0 and name in _PICKS:
            total += bytes_of(result)
        elif position == 0 and name in _PLACES:
            total += bytes_of(args[1:])
        elif is_written and not (argument.is_out or (position == 0 and name in _OVERWRITES)):
            total += 2 * size
        else:
            total += size
    returns_an_argument = any(value.alias_info is not None for value in schema.returns)
    return total if returns_an_argument else total + bytes_of(result)

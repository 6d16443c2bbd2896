"""Where a family keeps each logical tensor among transformers' tensors."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.errors import UsageError
from megatron.families.family import EXPERTS, Family
from megatron.parallel.slices import Slice


class Stored(NamedTuple):
    """One of transformers' tensors."""

    parts: list[Slice]  # the logical tensors whose rows lie in it
    transposed: bool
    head_size: int | None = None  # if set, the parts take turns with this many rows. Otherwise they lie end to end.
    experts: int | None = None  # if set, it has a first dimension for so many experts, each with equally many parts

    @property
    def shape(self) -> tuple[int, ...]:
        shape = (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])
        if self.experts:
            return self.experts, shape[0] // self.experts, *shape[1:]
        return shape[::-1] if self.transposed else shape

    def join(self, values: Mapping[str, Tensor]) -> Tensor:
        """From its parts' values by logical name. Under tensor parallelism a rank may have none of some part."""
        pieces = [values[part.name] for part in self.parts if part.name in values]
        if self.head_size:
            tensor = torch.stack([piece.unflatten(0, (-1, self.head_size)) for piece in pieces], dim=1).flatten(0, 2)
        else:
            tensor = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        if self.experts:
            return tensor.unflatten(0, (self.experts, -1))
        return tensor.t() if self.transposed else tensor


class Place(NamedTuple):
    """Where a logical tensor lies in one of transformers' tensors: in equal blocks of rows, evenly spaced."""

    key: str
    first_row: int
    transposed: bool
    block_rows: int  # one head's rows if the stored tensor is interleaved, and otherwise all
    block_stride: int
    expert: int | None = None  # its place along the first dimension, if the stored tensor stacks experts

    def region(self, part: Slice) -> tuple[slice, ...]:
        """The index of the least range of the stored tensor that has all of this slice."""
        index = [slice(0, size) for size in part.shape]
        index[part.dim] = slice(part.span.start, part.span.stop)
        rows = index[0]
        first = self._stored_row(rows.start)
        index[0] = slice(first, self._stored_row(rows.stop - 1) + 1 if rows.stop > rows.start else first)
        if self.expert is not None:
            return slice(self.expert, self.expert + 1), *index
        return tuple(reversed(index)) if self.transposed else tuple(index)

    def to_logical(self, region: Tensor, part: Slice) -> Tensor:
        """The slice, from the values of its region."""
        if self.expert is not None:
            region = region[0]
        values = region.t() if self.transposed else region
        rows = part.span if part.dim == 0 else range(part.shape[0])
        if len(values) == len(rows):
            return values
        first = self._stored_row(rows.start)
        return values[[self._stored_row(row) - first for row in rows]]

    def read(self, stored: Tensor, part: Slice) -> Tensor:
        return self.to_logical(stored[self.region(part)], part)

    def _stored_row(self, row: int) -> int:
        block, within = divmod(row, self.block_rows)
        return self.first_row + block * self.block_stride + within


def _table_row(part: Slice) -> tuple[str, int | None]:
    """The name of its module in a family's table, and the index of its expert if it belongs to a routed one."""
    _, module, _ = part.address
    if not module.startswith(f"{EXPERTS}."):
        return module, None
    expert, projection = module.removeprefix(f"{EXPERTS}.").split(".", 1)
    return f"{EXPERTS}.{projection}", int(expert)


def _is_stacked(family: Family, part: Slice) -> bool:
    module, expert = _table_row(part)
    return expert is not None and family.modules[module].count("{}") == 1


def stored_key(family: Family, part: Slice) -> str:
    """The key of the tensor that holds `part`, in a model that has a head."""
    if part.name == "output_layer.weight":
        return family.head_key
    (layer, _, kind), (module, expert) = part.address, _table_row(part)
    if module not in family.modules:
        raise UsageError(f"{family.model_class} has no place for the tensor {part.name}")
    path = family.prefix + family.modules[module].format(layer, expert)
    return path if _is_stacked(family, part) else f"{path}.{kind}"


def stored_tensors(family: Family, logical: Iterable[Slice], head_size: int) -> dict[str, Stored]:
    """By transformers' key, in the order of `logical`."""
    parts_by_key = defaultdict(list)
    for part in logical:
        parts_by_key[stored_key(family, part)].append(part)
    table_order = list(family.modules)

    def order(part: Slice) -> tuple[int, int]:
        module, expert = _table_row(part)
        return expert or 0, table_order.index(module)

    stored = {}
    for key, parts in parts_by_key.items():
        if len(parts) > 1:
            parts.sort(key=order)
        if _is_stacked(family, parts[0]):
            stored[key] = Stored(parts, transposed=False, experts=len({_table_row(part)[1] for part in parts}))
            continue
        is_layer_matrix = parts[0].address[0] is not None and len(parts[0].shape) == 2
        is_interleaved = family.interleaved and len(parts) > 1
        stored[key] = Stored(parts, family.transposed and is_layer_matrix, head_size if is_interleaved else None)
    return stored


def places(stored: Mapping[str, Stored]) -> dict[str, Place]:
    """By logical name."""
    found = {}
    for key, (parts, transposed, head_size, experts) in stored.items():
        block_rows = [head_size or part.shape[0] for part in parts]
        stride, rows_before = sum(block_rows) // (experts or 1), 0
        for part, rows in zip(parts, block_rows, strict=True):
            expert, first_row = divmod(rows_before, stride)
            found[part.name] = Place(key, first_row, transposed, rows, stride, expert if experts else None)
            rows_before += rows
    return found

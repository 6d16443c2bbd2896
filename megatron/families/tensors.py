"""Where a family keeps each logical tensor among transformers' tensors."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.errors import UsageError
from megatron.families.family import Family
from megatron.parallel.slices import Slice


class Stored(NamedTuple):
    """One of transformers' tensors."""

    parts: list[Slice]  # the logical tensors whose rows lie end to end in it
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        shape = (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])
        return shape[::-1] if self.transposed else shape

    def join(self, values: Mapping[str, Tensor]) -> Tensor:
        """From its parts' values by logical name. Under tensor parallelism a rank may have none of some part."""
        pieces = [values[part.name] for part in self.parts if part.name in values]
        tensor = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        return tensor.t() if self.transposed else tensor


class Place(NamedTuple):
    """Where a logical tensor lies in one of transformers' tensors."""

    key: str
    first_row: int
    transposed: bool

    def region(self, part: Slice) -> tuple[slice, ...]:
        """The index of this slice in the stored tensor."""
        index = [slice(0, size) for size in part.shape]
        index[part.dim] = slice(part.span.start, part.span.stop)
        index[0] = slice(index[0].start + self.first_row, index[0].stop + self.first_row)
        return tuple(reversed(index)) if self.transposed else tuple(index)

    def to_logical(self, values: Tensor) -> Tensor:
        return values.t() if self.transposed else values

    def view(self, stored: Tensor, part: Slice) -> Tensor:
        return self.to_logical(stored[self.region(part)])


def stored_key(family: Family, part: Slice) -> str:
    """The key of the tensor that holds `part`, in a model that has a head."""
    if part.name == "output_layer.weight":
        return family.head_key
    layer, module, kind = part.address
    if module not in family.modules:
        raise UsageError(f"{family.model_class} has no place for the tensor {part.name}")
    return f"{family.prefix}{family.modules[module].format(layer)}.{kind}"


def stored_tensors(family: Family, logical: Iterable[Slice]) -> dict[str, Stored]:
    """By transformers' key, in the order of `logical`."""
    parts_by_key = defaultdict(list)
    for part in logical:
        parts_by_key[stored_key(family, part)].append(part)
    table_order = list(family.modules)
    stored = {}
    for key, parts in parts_by_key.items():
        if len(parts) > 1:
            parts.sort(key=lambda part: table_order.index(part.address[1]))
        is_layer_matrix = parts[0].address[0] is not None and len(parts[0].shape) == 2
        stored[key] = Stored(parts, family.transposed and is_layer_matrix)
    return stored


def places(stored: Mapping[str, Stored]) -> dict[str, Place]:
    """By logical name."""
    found = {}
    for key, (parts, transposed) in stored.items():
        first_row = 0
        for part in parts:
            found[part.name] = Place(key, first_row, transposed)
            first_row += part.shape[0]
    return found

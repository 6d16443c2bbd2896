"""Each parameter as slices of logical tensors: the one description behind initialisation and checkpoints.

A logical tensor is a weight of the unsplit model, with Q, K, V, gate and up kept apart and no vocabulary padding.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

OWN_PREFIX = "own."  # of the logical names of the tensors that a user has added to a model


@dataclass(frozen=True)
class Slice:
    name: str  # of the logical tensor
    shape: tuple[int, ...]  # of the logical tensor
    dim: int
    span: range  # along `dim`

    @classmethod
    def whole(cls, name: str, *shape: int) -> "Slice":
        return cls(name, shape, 0, range(shape[0]))

    @property
    def address(self) -> tuple[int | None, str, str]:
        """The layer, the module, and "weight" or "bias": `layers.3.mlp.up.bias` is (3, "mlp.up", "bias")."""
        *path, kind = self.name.split(".")
        return (int(path[1]), ".".join(path[2:]), kind) if path[0] == "layers" else (None, path[0], kind)


Reader = Callable[[Slice], Tensor]


@dataclass(frozen=True)
class Layout:
    """A parameter is its slices end to end, and then padding up to `length`."""

    slices: Sequence[Slice]
    sharded: bool  # False: every TP rank holds the same. True: no two hold the same element.
    length: int = 0
    is_copy: bool = False  # of a parameter that another pipeline stage holds
    is_expert: ClassVar[bool] = False  # False: every expert-parallel rank holds the same

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.slices[0]
        length = max(self.length, sum(len(part.span) for part in self.slices))
        return (*first.shape[: first.dim], length, *first.shape[first.dim + 1 :])

    def is_first_holder(self, tp_rank: int, ep_rank: int = 0) -> bool:
        """Whether no earlier TP or expert-parallel rank has the same elements."""
        return (self.sharded or tp_rank == 0) and (self.is_expert or ep_rank == 0)

    def is_counted(self, tp_rank: int, ep_rank: int = 0) -> bool:
        """True on just so many of the ranks in `mesh.weights_group` that together they have each element once."""
        return self.is_first_holder(tp_rank, ep_rank) and not self.is_copy

    def views(self, tensor: Tensor) -> Iterator[tuple[Slice, Tensor]]:
        """The non-empty slices, and their places in a tensor shaped like the parameter."""
        start = 0
        for part in self.slices:
            if part.span:
                yield part, tensor.narrow(part.dim, start, len(part.span))
            start += len(part.span)

    def allocate(self, dtype: torch.dtype, device: torch.device | str | None = None) -> Tensor:
        """A tensor shaped like the parameter, in which only the padding has been set, to zero."""
        tensor = torch.empty(self.shape, dtype=dtype, device=device)
        filled = sum(len(part.span) for part in self.slices)
        if filled < self.length:
            tensor.narrow(self.slices[0].dim, filled, self.length - filled).zero_()
        return tensor

    def assemble(self, read: Reader, dtype: torch.dtype, device: torch.device | str | None = None) -> Tensor:
        tensor = self.allocate(dtype, device)
        if not tensor.is_meta:
            for part, view in self.views(tensor):
                view.copy_(read(part))
        return tensor


@dataclass(frozen=True)
class ExpertLayout(Layout):
    """The parameter has a new first dimension, for its `experts`. Each has equally many of the slices, in order."""

    experts: int = 1
    is_expert: ClassVar[bool] = True

    def _of_expert(self, place: int) -> Layout:
        count = len(self.slices) // self.experts
        return Layout(self.slices[place * count : (place + 1) * count], self.sharded, self.length)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.experts, *self._of_expert(0).shape

    def views(self, tensor: Tensor) -> Iterator[tuple[Slice, Tensor]]:
        for place in range(self.experts):
            yield from self._of_expert(place).views(tensor[place])

    def allocate(self, dtype: torch.dtype, device: torch.device | str | None = None) -> Tensor:
        return (torch.zeros if self.length else torch.empty)(self.shape, dtype=dtype, device=device)


class SlicedModule(nn.Module):
    """A module that owns parameters. It keeps their layouts, because copying a parameter drops its attributes."""

    def __init__(self) -> None:
        super().__init__()
        self.layouts: dict[str, Layout] = {}

    def new_parameter(self, name: str, layout: Layout, values: Tensor) -> nn.Parameter:
        self.layouts[name] = layout
        parameter = nn.Parameter(values)
        # Without this mark, a DeepSpeed engine that the user makes leaves most shards out of its gradient norm.
        parameter.tensor_model_parallel = layout.sharded  # type: ignore[attr-defined]
        return parameter


def parameter_layouts(model: nn.Module) -> Iterator[tuple[nn.Parameter, Layout]]:
    """Every parameter once, in the same order on every rank."""
    for module in model.modules():
        if isinstance(module, SlicedModule):
            yield from ((module.get_parameter(name), layout) for name, layout in module.layouts.items())


@torch.no_grad()
def load_logical(model: nn.Module, read: Reader) -> None:
    """Fill a model's parameters. `read` is asked only for this rank's slices."""
    for parameter, layout in parameter_layouts(model):
        parameter.copy_(layout.assemble(read, parameter.dtype, parameter.device))

"""Each parameter as slices of logical tensors: the one description behind initialisation and checkpoints.

A logical tensor is a weight of the unsplit model, with Q, K, V, gate and up kept apart and no vocabulary padding.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megatron.kernels.dropout import derive_seed
from megatron.parallel.mesh import Mesh
from megatron.parallel.random_blocks import Block, draw_blocks

_RANDOM_ROWS = 256  # a logical tensor is drawn in blocks of this many rows, so a rank draws little beyond its own
_initializes = ContextVar("initializes", default=True)
_seed: ContextVar[int | None] = ContextVar("seed", default=None)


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

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.slices[0]
        length = max(self.length, sum(len(part.span) for part in self.slices))
        return (*first.shape[: first.dim], length, *first.shape[first.dim + 1 :])

    def views(self, tensor: Tensor) -> Iterator[tuple[Slice, Tensor]]:
        """The non-empty slices, and their places in a tensor shaped like the parameter."""
        start = 0
        for part in self.slices:
            if part.span:
                yield part, tensor.narrow(part.dim, start, len(part.span))
            start += len(part.span)

    def assemble(self, read: Reader, dtype: torch.dtype, device: torch.device | str | None = None) -> Tensor:
        tensor = torch.empty(self.shape, dtype=dtype, device=device)
        if tensor.is_meta:
            return tensor
        dim, filled = self.slices[0].dim, sum(len(part.span) for part in self.slices)
        if filled < self.length:
            tensor.narrow(dim, filled, self.length - filled).zero_()
        if isinstance(read, _Normal):
            read.fill(list(self.views(tensor)))
        else:
            for part, view in self.views(tensor):
                view.copy_(read(part))
        return tensor


class SlicedModule(nn.Module):
    """A module that owns parameters. It keeps their layouts, because copying a parameter drops its attributes."""

    def __init__(self) -> None:
        super().__init__()
        self.layouts: dict[str, Layout] = {}

    def new_parameter(self, name: str, layout: Layout, read: Reader, dtype: torch.dtype) -> nn.Parameter:
        self.layouts[name] = layout
        values = layout.assemble(read, dtype) if _initializes.get() else torch.empty(layout.shape, dtype=dtype)
        parameter = nn.Parameter(values)
        # Without this mark, a DeepSpeed engine that the user makes leaves most shards out of its gradient norm.
        parameter.tensor_model_parallel = layout.sharded  # type: ignore[attr-defined]
        return parameter


@contextmanager
def uninitialized() -> Iterator[None]:
    """Build modules without drawing their weights, which are about to be loaded."""
    token = _initializes.set(False)
    try:
        yield
    finally:
        _initializes.reset(token)


@contextmanager
def one_seed(mesh: Mesh) -> Iterator[None]:
    """Modules built within share a seed, so that a stage's weights do not depend on what it builds before them."""
    draws = _seed.get() is None and _initializes.get()
    token = _seed.set(mesh.draw_seed(all_stages=True) if draws else _seed.get())
    try:
        yield
    finally:
        _seed.reset(token)


def parameter_layouts(model: nn.Module) -> Iterator[tuple[nn.Parameter, Layout]]:
    """Every parameter once, in the same order on every rank."""
    for module in model.modules():
        if isinstance(module, SlicedModule):
            yield from ((module.get_parameter(name), layout) for name, layout in module.layouts.items())


def constant(value: float) -> Reader:
    return lambda part: torch.tensor(value, dtype=torch.float32, device="cpu")


def normal(std: float, mesh: Mesh) -> Reader:
    """Random values that depend on the seed and on their place in the logical tensor, not on the layout or device."""
    with one_seed(mesh):
        return _Normal(std, _seed.get() or 0)


@dataclass(frozen=True)
class _Normal:
    std: float
    seed: int

    def __call__(self, part: Slice) -> Tensor:
        return Layout([part], sharded=False).assemble(self, torch.float32, "cpu")

    def fill(self, views: Sequence[tuple[Slice, Tensor]]) -> None:
        """Each block goes straight to its place."""
        blocks, places = [], []
        for part, view in views:
            if view.untyped_storage().device.type == "meta":  # a fake tensor, which only claims to be on a device
                continue
            span, rows = part.span, view.movedim(part.dim, 0)
            for start in range(span.start // _RANDOM_ROWS * _RANDOM_ROWS, span.stop, _RANDOM_ROWS):
                length = min(_RANDOM_ROWS, part.shape[part.dim] - start)
                blocks.append(Block(derive_seed(self.seed, part.name, start), length, rows.size(1), self.std))
                first, stop = max(start, span.start), min(start + length, span.stop)
                places.append((rows[first - span.start : stop - span.start], slice(first - start, stop - start)))
        for (place, own_rows), values in zip(places, draw_blocks(blocks), strict=True):
            _store(values[own_rows], place)


def _store(values: Tensor, place: Tensor) -> None:
    if place.is_cpu and place.stride(1) != 1:
        # torch transposes in tiles only into a contiguous tensor. Even with two more copies that is twice as fast.
        place.T.copy_(values.to(place.dtype).T.contiguous())
    else:
        place.copy_(values.to(place.device))  # moved first, so that a GPU does the rounding


@torch.no_grad()
def load_logical(model: nn.Module, read: Reader) -> None:
    """Fill a model's parameters. `read` is asked only for this rank's slices."""
    for parameter, layout in parameter_layouts(model):
        parameter.copy_(layout.assemble(read, parameter.dtype, parameter.device))

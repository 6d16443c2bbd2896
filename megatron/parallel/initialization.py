"""Initial weights. A random value depends on the seed and on its place in the logical tensor, and on nothing else."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron.kernels.dropout import derive_seed
from megatron.parallel.mesh import Mesh
from megatron.parallel.random_blocks import Block, draw_blocks
from megatron.parallel.slices import Layout

_RANDOM_ROWS = 256  # a logical tensor is drawn in blocks of this many rows, so a rank draws little beyond its own
_default: ContextVar["Initializer | None"] = ContextVar("default_initializer", default=None)


@dataclass(frozen=True)
class Initializer:
    """A model's modules share one, so that a pipeline stage's weights do not depend on what it builds before them."""

    seed: int | None  # None leaves the random weights unset, for a model that is about to be loaded

    @classmethod
    def default(cls, mesh: Mesh) -> "Initializer":
        """For a module that was given none: a new seed from torch's generator, unless `as_default` has set one."""
        return _default.get() or cls(mesh.draw_seed(all_stages=True))

    @contextmanager
    def as_default(self) -> Iterator[None]:
        """For code that builds a model but cannot be given an argument, such as a script's model provider."""
        token = _default.set(self)
        try:
            yield
        finally:
            _default.reset(token)

    def normal(self, layout: Layout, std: float, dtype: torch.dtype) -> Tensor:
        if self.seed is None:
            return torch.empty(layout.shape, dtype=dtype)
        tensor = layout.allocate(dtype)
        if tensor.untyped_storage().device.type == "meta":  # also a fake tensor, which only claims to be on a device
            return tensor
        blocks, targets = [], []
        for part, view in layout.views(tensor):
            span, rows = part.span, view.movedim(part.dim, 0)
            for start in range(span.start // _RANDOM_ROWS * _RANDOM_ROWS, span.stop, _RANDOM_ROWS):
                length = min(_RANDOM_ROWS, part.shape[part.dim] - start)
                blocks.append(Block(derive_seed(self.seed, part.name, start), length, rows.size(1), std))
                first, stop = max(start, span.start), min(start + length, span.stop)
                targets.append((rows[first - span.start : stop - span.start], slice(first - start, stop - start)))
        for (target, own_rows), values in zip(targets, draw_blocks(blocks), strict=True):
            _store(values[own_rows], target)
        return tensor


UNINITIALIZED = Initializer(None)


def constant(layout: Layout, value: float, dtype: torch.dtype) -> Tensor:
    return layout.assemble(lambda part: torch.tensor(value, dtype=torch.float32, device="cpu"), dtype)


def _store(values: Tensor, target: Tensor) -> None:
    if target.is_cpu and target.stride(1) != 1:
        # torch transposes in tiles only into a contiguous tensor. Even with two more copies that is twice as fast.
        target.T.copy_(values.to(target.dtype).T.contiguous())
    else:
        target.copy_(values.to(target.device))  # moved first, so that a GPU does the rounding

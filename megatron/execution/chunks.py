"""Hidden states as FPDT's chunks, which pass from one module to the next without ever being joined."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from megatron.execution import offload
from megatron.execution.context import Context
from megatron.execution.hooks import is_watched
from megatron.execution.offload import Tensors


@dataclass
class Pieces:
    """One tensor for each chunk, by its number, on the device or offloaded."""

    device: torch.device
    is_offloaded: bool
    stored: dict[int, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._storage = offload.choose_storage(self.device, self.is_offloaded)

    def like(self, stored: Iterable[Tensor] = ()) -> "Pieces":
        """Others in the same place."""
        return Pieces(self.device, self.is_offloaded, dict(enumerate(stored)))

    def put(self, index: int, tensor: Tensor) -> None:
        (self.stored[index],) = self._storage.store(tensor)

    def flush(self) -> None:
        """Call it after the last `put`."""
        self._storage.flush()

    def read(self, order: Iterable[int] | None = None) -> Iterator[Tensor]:
        """Each in turn, on the device."""
        return self._fetch(self.stored.__getitem__, order)

    def take(self, order: Iterable[int] | None = None) -> Iterator[Tensor]:
        """The same, and each is forgotten once it has been read."""
        return self._fetch(self.stored.pop, order)

    def _fetch(self, find: Callable[[int], Tensor], order: Iterable[int] | None) -> Iterator[Tensor]:
        groups: Iterator[Tensors] = ([find(index)] for index in (sorted(self.stored) if order is None else order))
        return (tensor for (tensor,) in self._storage.fetch(groups))


class Contents(NamedTuple):
    values: Pieces
    grads: Pieces  # the backward pass of the values' one reader puts them here, and that of their maker takes them

    @classmethod
    def empty(cls, context: Context) -> "Contents":
        """One chunk is worth offloading only if it has to wait for the backward pass."""
        waits = context.chunk_count > 1 or torch.is_grad_enabled()
        values = Pieces(context.device, context.config.offloads_layer_inputs and waits)
        return cls(values, values.like())


class Chunks(NamedTuple):
    """Hidden states, [s, b, h], for exactly one reader.

    Autograd sees only `link`, an empty tensor on the device that orders the backward passes. Given the chunks, it
    would hold all their gradients until a layer ends, and would run the layers of offloaded ones on another thread than
    ZeRO's gradient hooks, whose collectives would then race with the layers'.
    """

    link: Tensor
    contents: Callable[[], Contents]  # ZeRO-3 rebuilds the containers that a module is given, but leaves a function

    @property
    def dtype(self) -> torch.dtype:
        return self.contents().values.stored[0].dtype


def new_link(device: torch.device) -> Tensor:
    return torch.empty(0, device=device, dtype=torch.float32)


def as_chunks(hidden: Tensor | Chunks, context: Context) -> Chunks:
    if isinstance(hidden, Chunks):
        return hidden
    contents = Contents.empty(context)
    return Chunks(_Split.apply(hidden, contents, context.own_chunk_lengths), lambda: contents)


def as_tensor(hidden: Tensor | Chunks) -> Tensor:
    return _Join.apply(hidden.link, hidden.contents()) if isinstance(hidden, Chunks) else hidden


def joined_if_watched(module: nn.Module, hidden: Tensor | Chunks) -> Tensor | Chunks:
    """An input or output of the module, as a tensor if a user's code sees it.

    Joining involves no other rank. A hook may be on some ranks only, so it must decide nothing else: neither which
    collectives run, nor how often a module is called, which ZeRO-3 compares between the ranks.
    """
    return as_tensor(hidden) if is_watched(module) else hidden


def add_chunks(hidden: Chunks, other: Chunks) -> Chunks:
    """Their sum. `other` may have a batch of 1."""
    first = hidden.contents()
    target = Contents(first.values.like(), first.grads.like())
    return Chunks(_Add.apply(hidden.link, other.link, first, other.contents(), target), lambda: target)


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, link: Tensor, other_link: Tensor, first: Contents, second: Contents, target: Contents
    ) -> Tensor:
        ctx.input_grads, ctx.output_grads = (first.grads, second.grads), target.grads
        ctx.batches = [source.values.stored[0].size(1) for source in (first, second)]
        for index, (left, right) in enumerate(zip(first.values.take(), second.values.take(), strict=True)):
            target.values.put(index, left + right)
        target.values.flush()
        return new_link(link.device)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, link: Tensor) -> tuple[Tensor | None, ...]:
        wanted = [side for side in range(2) if ctx.needs_input_grad[side]]
        for index, grad in enumerate(ctx.output_grads.take()):
            for side in wanted:
                ctx.input_grads[side].put(index, grad.sum_to_size(len(grad), ctx.batches[side], grad.size(2)))
        for side in wanted:
            ctx.input_grads[side].flush()
        return link, link, None, None, None


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, target: Contents, lengths: Sequence[int]) -> Tensor:
        ctx.grads = target.grads
        _split_into(target.values, hidden, lengths)
        return new_link(hidden.device)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, link: Tensor) -> tuple[Tensor | None, ...]:
        return _joined(ctx.grads), None, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, source: Contents) -> Tensor:
        ctx.grads, ctx.lengths = source.grads, _lengths(source.values)
        return _joined(source.values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _split_into(ctx.grads, grad, ctx.lengths)
        return new_link(grad.device), None


def _lengths(pieces: Pieces) -> list[int]:
    return [len(pieces.stored[index]) for index in sorted(pieces.stored)]


def _split_into(pieces: Pieces, whole: Tensor, lengths: Sequence[int]) -> None:
    for index, piece in enumerate(whole.detach().split(list(lengths))):
        pieces.put(index, piece)
    pieces.flush()


def _joined(pieces: Pieces) -> Tensor:
    lengths, shape, dtype = _lengths(pieces), pieces.stored[0].shape, pieces.stored[0].dtype
    whole = torch.empty(sum(lengths), *shape[1:], dtype=dtype, device=pieces.device)
    for place, piece in zip(whole.split(lengths), pieces.take(), strict=True):
        place.copy_(piece)
    return whole

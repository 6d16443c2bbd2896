"""Offloads tensors to pinned host memory. Copies run on a second stream, one step ahead of or behind the computation.

On the CPU the streams do nothing, and the same copies are made in the same order.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

Tensors = Sequence[Tensor]  # tensors that move together
_Transfer = tuple[Tensors, Any]  # the tensors of a copy, and the event that follows it on the copy stream


class Storage:
    """Where finished tensors wait. This one leaves them where they are."""

    def store(self, *tensors: Tensor, into: Tensors = ()) -> Tensors:
        """`into` is an earlier result of the same shapes, whose room is used again."""
        return tensors

    def fetch(self, stored: Iterable[Tensors]) -> Iterator[Tensors]:
        """Each group of tensors in turn, on the device."""
        return iter(stored)

    def flush(self) -> None:
        """Let go of the originals of what was stored."""


class HostStorage(Storage):
    def __init__(self, device: torch.device) -> None:
        self._device, self._streams, self._copier = device, torch.get_device_module(device), _copy_stream(device)
        self._leaving: deque[_Transfer] = deque()

    def store(self, *tensors: Tensor, into: Tensors = ()) -> Tensors:
        copies = into or [host_buffer(tensor) for tensor in tensors]
        # The originals are held until the computation has waited for their copy, or their memory could be reused.
        self._leaving.append((tensors, self._copy(copies, tensors)))
        self._release(keep=1)
        return copies

    def fetch(self, stored: Iterable[Tensors]) -> Iterator[Tensors]:
        upcoming = map(self.start_fetch, stored)
        return self._double_buffer(next(upcoming, None), upcoming)

    def _double_buffer(self, ahead: _Transfer | None, upcoming: Iterator[_Transfer]) -> Iterator[Tensors]:
        while ahead:
            current, ahead = ahead, next(upcoming, None)
            yield self.finish_fetch(*current)

    def start_fetch(self, stored: Tensors) -> _Transfer:
        copies = [torch.empty_like(tensor, device=self._device) for tensor in stored]
        if self._device.type == "cuda":
            for copy in copies:
                copy.record_stream(self._copier)  # in case it is dropped before anyone has waited for it
        return copies, self._copy(copies, stored)

    def finish_fetch(self, copies: Tensors, done: Any) -> Tensors:
        self._streams.current_stream(self._device).wait_event(done)
        return copies

    def flush(self) -> None:
        self._release(keep=0)

    def _copy(self, targets: Tensors, sources: Tensors) -> Any:
        """One stream carries both directions, so a fetch can never overtake the copy that it reads."""
        self._copier.wait_stream(self._streams.current_stream(self._device))
        with self._streams.stream(self._copier):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source.detach(), non_blocking=True)
        return self._copier.record_event()

    def _release(self, keep: int) -> None:
        while len(self._leaving) > keep:
            self._streams.current_stream(self._device).wait_event(self._leaving.popleft()[1])


def choose_storage(device: torch.device, offloads: bool) -> Storage:
    return HostStorage(device) if offloads else Storage()


def host_buffer(like: Tensor) -> Tensor:
    return torch.empty_like(like, device="cpu", pin_memory=like.is_cuda)


def join_on_host(parts: Iterable[Tensors], length: int) -> Tensors:
    """Each part's first tensor end to end, each part's second, and so on. The computation's own stream copies them."""
    wholes: Tensors = ()
    start = 0
    for tensors in parts:
        wholes = wholes or [host_buffer(each.new_empty(()).expand(length, *each.shape[1:])) for each in tensors]
        for whole, tensor in zip(wholes, tensors, strict=True):
            whole[start : start + len(tensor)].copy_(tensor, non_blocking=True)
        start += len(tensors[0])
    return wholes


@cache
def _copy_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()


class OffloadedInputs:
    """Offloads what autograd saves under `saving()`. Backward reads it last first, so each read starts the next."""

    def __init__(self, device: torch.device) -> None:
        self._storage = HostStorage(device)
        self._last: _Offloaded | None = None

    @contextmanager
    def saving(self) -> Iterator[None]:
        with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
            yield

    def finish(self) -> None:
        self._storage.flush()
        self._last = None

    def _pack(self, tensor: Tensor) -> Any:
        if not tensor.numel():
            return tensor.detach()
        self._last = _Offloaded(self._storage.store(tensor), self._last)
        return self._last

    def _unpack(self, item: Any) -> Tensor:
        if isinstance(item, Tensor):
            return item
        arriving, item.arriving = item.arriving or self._storage.start_fetch(item.tensors), None
        if item.previous and not item.previous.arriving:
            item.previous.arriving = self._storage.start_fetch(item.previous.tensors)
        return self._storage.finish_fetch(*arriving)[0]


class _Offloaded:
    def __init__(self, tensors: Tensors, previous: "_Offloaded | None") -> None:
        self.tensors, self.previous = tensors, previous
        self.arriving: _Transfer | None = None

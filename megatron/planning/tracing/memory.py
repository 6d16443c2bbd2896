"""Where each traced tensor lies, and how many bytes are alive there."""

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron.planning.tracing.heap import Heap

DEVICE, HOST = 0, 1  # when the CPU computes, everything lies on the device


def is_fake(tensor: Tensor) -> bool:
    """Within `with torch.device(...)`, even torch's own `is_meta` would call the one that replaces it here."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Meta)


class Allocation(NamedTuple):
    place: int
    size: int
    is_pinned: bool
    reference: Any  # its callback runs when the storage is freed


class Memory:
    """`live` and `peak` have the bytes on the device and on the host."""

    def __init__(self) -> None:
        self.live, self.peak = [0, 0], [0, 0]
        self._allocations: dict[int, Allocation] = {}  # by the id of the storage
        self.heap: Heap | None = None

    def find(self, tensor: Tensor) -> Allocation | None:
        return self._allocations.get(id(tensor.untyped_storage())) if tensor.layout is torch.strided else None

    def hold(self, tensor: Tensor, place: int, is_pinned: bool = False) -> None:
        """Counts the tensor's storage until it is freed, unless it is counted already."""
        storage = tensor.untyped_storage()
        if id(storage) in self._allocations:
            return
        size = storage.nbytes()
        if is_pinned and size:
            size = 1 << (size - 1).bit_length()  # as torch's allocator of pinned memory rounds it
        reference = weakref.ref(storage, partial(self._free, id(storage)))
        self._allocations[id(storage)] = Allocation(place, size, is_pinned, reference)
        self.live[place] += size
        self.touch(place, 0)
        if self.heap and size and is_fake(tensor):
            self.heap.allocate(id(storage), size)

    def touch(self, place: int, size: int) -> None:
        """For bytes that are needed only for a moment."""
        self.peak[place] = max(self.peak[place], self.live[place] + size)
        if self.heap and size:
            self.heap.allocate(None, size)
            self.heap.free(None)

    def take_peak(self) -> list[int]:
        """The most that was alive since the last call."""
        peak, self.peak = self.peak, list(self.live)
        return peak

    def forget(self) -> None:
        """Leave what has been allocated so far out of later figures."""
        for key, allocation in list(self._allocations.items()):
            self._allocations[key] = allocation._replace(size=0)
        self.live, self.peak = [0, 0], [0, 0]

    def device_bytes(self, tensors: Iterable[Tensor]) -> int:
        """Of the storages behind these tensors, each counted once."""
        found = {id(each): each for each in map(self.find, tensors) if each and each.place == DEVICE}
        return sum(allocation.size for allocation in found.values())

    def _free(self, key: int, reference: Any) -> None:
        allocation = self._allocations.pop(key)
        self.live[allocation.place] -= allocation.size
        if self.heap:
            self.heap.free(key)

"""The pages that a CPU rank's tensors make resident. The gaps between them can be half as large as the tensors.

Each fake tensor takes a real block from the C library, which is never written and so uses no memory. The blocks then
lie as they would in a run, under the settings that the run has chosen.
"""

import ctypes
from collections.abc import Hashable
from itertools import cycle

from megatron.execution.heap import C_LIBRARY

_ALIGNMENT = 64  # torch's
_GRAIN = 2**15  # bytes that are counted together


class Heap:
    def __init__(self) -> None:
        self.peak = 0  # bytes
        self._library = ctypes.CDLL(None)  # a copy, for these types
        self._library.memalign.restype = self._library.sbrk.restype = ctypes.c_size_t
        self._start = self._end()
        self._is_resident = bytearray()  # for each grain from there
        self._grains = self._mapped_bytes = 0  # in the heap, and in blocks with mappings of their own
        self._blocks: dict[Hashable, tuple[int, int, bool]] = {}  # address, size, and whether it is mapped
        self._threads = cycle(["first thread", "second thread"])
        C_LIBRARY.malloc_trim = self._trim  # type: ignore[attr-defined]

    def allocate(self, key: Hashable, size: int) -> None:
        address = self._library.memalign(ctypes.c_size_t(_ALIGNMENT), ctypes.c_size_t(size))
        is_mapped = not 0 < address < self._end()  # or refused, for being larger than this machine
        self._blocks[key] = address, size, is_mapped
        if is_mapped:
            self._mapped_bytes += size
        else:
            self._write(address, size)
        self.peak = max(self.peak, self._grains * _GRAIN + self._mapped_bytes)

    def allocate_for_a_while(self, size: int) -> None:
        """For gloo, whose threads copy a message, and free the copy while the rank goes on allocating."""
        key = next(self._threads)
        self.free(key)
        self.allocate(key, size)

    def free(self, key: Hashable) -> None:
        if key not in self._blocks:
            return
        address, size, is_mapped = self._blocks.pop(key)
        self._library.free(ctypes.c_void_p(address))
        self._mapped_bytes -= size if is_mapped else 0
        end = self._grain(self._end())  # it may have shrunk
        self._grains -= self._is_resident.count(1, end)
        del self._is_resident[end:]

    def _write(self, address: int, size: int) -> None:
        first, end = self._grain(address), self._grain(address + size)
        self._is_resident.extend(bytes(max(0, end - len(self._is_resident))))
        self._grains += self._is_resident.count(0, first, end)
        self._is_resident[first:end] = b"\1" * (end - first)

    def _trim(self, padding: int) -> None:
        """Only the pages of live blocks stay."""
        self._library.malloc_trim(padding)
        self._is_resident, self._grains = bytearray(), 0
        for address, size, is_mapped in self._blocks.values():
            if not is_mapped:
                self._write(address, size)

    def _grain(self, address: int) -> int:
        return max(0, address - self._start) // _GRAIN

    def _end(self) -> int:
        return self._library.sbrk(ctypes.c_ssize_t(0))

"""The ranks that a job is to run on."""

import os
from dataclasses import dataclass

import torch

from megatron.config.devices import GIB, Device

# A GPU also holds CUDA's context, NCCL's buffers and the gaps between tensors. A host runs other programs.
USABLE_SHARE = 0.9


@dataclass(frozen=True)
class Machine:
    device: Device  # with all its figures
    ranks: int
    ranks_per_node: int

    @property
    def usable_bytes(self) -> int:
        return int(USABLE_SHARE * self.device.memory * GIB)

    @property
    def usable_host_bytes(self) -> int:
        return self.usable_bytes if self.device.is_cpu else int(USABLE_SHARE * self.device.host_memory * GIB)

    def load(self, peak_bytes: float, host_bytes: float) -> float:
        """At most 1 if they fit."""
        return max(peak_bytes / self.usable_bytes, host_bytes / self.usable_host_bytes)

    @property
    def threads(self) -> int:
        """Of a CPU rank. torchrun gives each of several ranks one, unless it is told otherwise."""
        has_neighbours = min(self.ranks, self.ranks_per_node) > 1
        return 1 if has_neighbours and "OMP_NUM_THREADS" not in os.environ else torch.get_num_threads()

    @property
    def threads_per_core(self) -> float:
        return self.threads * min(self.ranks, self.ranks_per_node) / self.device.cores if self.device.is_cpu else 0

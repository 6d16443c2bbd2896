"""Messages between neighbouring pipeline ranks, which form a ring."""

from collections import deque
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.parallel.group import Group

FORWARD, BACKWARD = 1, -1


class Links:
    """A send returns at once and a receive waits. Each direction delivers in the order of sending."""

    def __init__(self, ring: Group, new_ring: Callable[[str], Group]) -> None:
        self._rank, self._size = ring.rank, ring.size
        # NCCL queues all messages between two ranks of a group, so two that cross there would wait for each other.
        self._groups = {
            (step, wraps): new_ring(f"{step} {wraps}") for step in (FORWARD, BACKWARD) for wraps in (False, True)
        }
        self._in_flight: dict[int, deque[tuple[dist.Work | None, Tensor]]] = {FORWARD: deque(), BACKWARD: deque()}
        self._connect(ring.device)

    def _connect(self, device: torch.device) -> None:
        """NCCL connects two ranks in their first message, which blocks. Here that is known to be safe."""
        message = torch.zeros(1, device=device)
        for step in (FORWARD, BACKWARD):
            if self._rank:
                self.receive(message, step)
            self.send(message, step)
            if not self._rank:
                self.receive(message, step)

    def _group(self, sender: int, step: int) -> Group:
        return self._groups[step, not 0 <= sender + step < self._size]

    def send(self, tensor: Tensor, step: int, backlog: int = 0) -> None:
        """Waits until at most `backlog` messages in this direction are undelivered."""
        group, waiting = self._group(self._rank, step), self._in_flight[step]
        tensor = tensor.detach().to(group.device).contiguous()
        if tensor.numel():
            waiting.append((dist.isend(tensor, group=group.handle, group_dst=(self._rank + step) % self._size), tensor))
        self._drain(step, backlog)

    def receive(self, like: Tensor, step: int) -> Tensor:
        sender = (self._rank - step) % self._size
        group = self._group(sender, step)
        tensor = torch.empty(like.shape, dtype=like.dtype, device=group.device)
        if tensor.numel():
            dist.recv(tensor, group=group.handle, group_src=sender)
        return tensor.to(like.device)

    def finish(self) -> None:
        """Wait until all that was sent has arrived."""
        for step in self._in_flight:
            self._drain(step, 0)

    def _drain(self, step: int, backlog: int) -> None:
        while len(self._in_flight[step]) > backlog:
            work, _ = self._in_flight[step].popleft()
            assert work
            work.wait()

    def sum_over_ends(self, tensor: Tensor) -> Tensor:
        """The first rank's tensor plus the last one's. Only those two call this."""
        towards_other = BACKWARD if self._rank == 0 else FORWARD
        self.send(tensor, towards_other, backlog=1)
        total = tensor + self.receive(tensor, -towards_other)
        self.finish()
        return total

"""Messages between neighbouring pipeline ranks, which form a ring."""

from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.errors import UsageError
from megatron.parallel.group import Group

FORWARD, BACKWARD = 1, -1
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_MOST_DIMENSIONS = 3


class Links:
    """Tensors move only in `exchange`, at which both sides meet.

    NCCL's send is a kernel that runs until its receive does. Left pending, it would deadlock two ranks as soon as
    anything waited for a whole device, as the allocator, timers and the compiler do.
    """

    def __init__(self, ring: Group) -> None:
        self._ring = ring
        self._outbox: dict[int, Tensor] = {}
        self._inbox: dict[int, Tensor] = {}
        ring.gather_ints(0)  # NCCL needs all ranks of a group in its first call

    def post(self, tensor: Tensor, step: int) -> None:
        """It goes to the neighbour in that direction with the next exchange."""
        if step in self._outbox:
            raise UsageError("in a pipeline, the model can be called only once for each micro-batch")
        self._outbox[step] = tensor.detach().to(self._ring.device).contiguous()

    def take(self, step: int) -> Tensor:
        if step not in self._inbox:
            raise UsageError("a pipeline's model runs once for each micro-batch, and only within its schedule")
        return self._inbox.pop(step)

    def exchange(self, expected: Iterable[int] = ()) -> None:
        """Send what was posted, and receive a tensor that travels in each of the `expected` directions."""
        sent, self._outbox, device = self._outbox, {}, self._ring.device
        headers = {step: torch.empty(2 + _MOST_DIMENSIONS, dtype=torch.int64, device=device) for step in expected}
        self._swap({step: _header(tensor) for step, tensor in sent.items()}, headers)
        self._inbox = {step: _described(header) for step, header in headers.items()}
        self._swap(sent, self._inbox)

    def _swap(self, sent: Mapping[int, Tensor], received: Mapping[int, Tensor]) -> None:
        ring = self._ring
        # In a ring of two, both directions join the same ranks, so both sides list them in one order.
        operations = [
            dist.P2POp(operation, tensors[step], group=ring.handle, group_peer=(ring.rank + side * step) % ring.size)
            for step in (FORWARD, BACKWARD)
            for operation, tensors, side in ((dist.isend, sent, 1), (dist.irecv, received, -1))
            if step in tensors and tensors[step].numel()
        ]
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()

    def send(self, tensor: Tensor, step: int) -> None:
        self.post(tensor, step)
        self.exchange()

    def receive(self, step: int) -> Tensor:
        self.exchange([step])
        return self.take(step)

    def sum_over_ends(self, tensor: Tensor) -> Tensor:
        """The first rank's tensor plus the last one's. Only those two call this."""
        towards_other = BACKWARD if self._ring.rank == 0 else FORWARD
        self.post(tensor, towards_other)
        return tensor + self.receive(-towards_other).to(tensor.device)


def _header(tensor: Tensor) -> Tensor:
    values = [_DTYPES.index(tensor.dtype), tensor.dim(), *tensor.shape, *[0] * (_MOST_DIMENSIONS - tensor.dim())]
    return torch.tensor(values, device=tensor.device)


def _described(header: Tensor) -> Tensor:
    dtype, dimensions, *shape = header.tolist()
    return torch.empty(shape[:dimensions], dtype=_DTYPES[dtype], device=header.device)

"""Messages between neighbouring pipeline ranks, which form a ring."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.errors import UsageError
from megatron.parallel.group import Group

FORWARD, BACKWARD = 1, -1
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_MOST_DIMENSIONS = 3


class TensorSpec(NamedTuple):
    """What a rank must know of a tensor before it can receive it."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        return cls(tuple(tensor.shape), tensor.dtype)

    def __str__(self) -> str:
        return f"{list(self.shape)} in {self.dtype}"


class Link:
    """One direction of the ring. Tensors set off in `start`, and a rank waits for one only when it takes it.

    NCCL's send is a kernel that runs until its receive does, and the allocator, timers and the compiler may wait for a
    whole device at any time. So ranks must call `start` in an order that would also end if every call blocked.
    """

    def __init__(self, ring: Group, step: int) -> None:
        self._ring, self._step = ring, step
        self._posted: Tensor | None = None
        self._sending: _Transfer | None = None
        self._receiving: _Transfer | None = None
        # NCCL sets a group up in its first call, which needs all ranks. Later ones need only the two ends.
        ring.all_reduce(torch.zeros(1, device=ring.device))

    def post(self, tensor: Tensor) -> None:
        """It sets off with the next `start`."""
        if self._posted is not None:
            raise UsageError("in a pipeline, the model can be called only once for each micro-batch")
        self._posted = tensor.detach().to(self._ring.device).contiguous()

    def posted_spec(self) -> TensorSpec:
        if self._posted is None:
            raise UsageError("in a pipeline, every stage must call its model for each micro-batch")
        return TensorSpec.of(self._posted)

    def swap_headers(self, receives: bool) -> TensorSpec | None:
        """Describe what was posted, and learn what will arrive. The host waits, so this is for sizes that may vary."""
        sent = None if self._posted is None else _header(self._posted)
        received = torch.empty(2 + _MOST_DIMENSIONS, dtype=torch.int64, device=self._ring.device) if receives else None
        _Transfer(self._ring, self._step, sent, received).wait()
        return None if received is None else _described(received)

    def start(self, expected: TensorSpec | None = None) -> None:
        """Begin to send what was posted, and to receive what is `expected`. At most one of each is ever under way."""
        sent, self._posted, received = self._posted, None, None
        if expected is not None:
            received = torch.empty(expected.shape, dtype=expected.dtype, device=self._ring.device)
        if sent is not None:
            self.finish_sending()
        transfer = _Transfer(self._ring, self._step, sent, received)
        if sent is not None:
            self._sending = transfer
        if received is not None:
            self._receiving = transfer

    def take(self) -> Tensor:
        if self._receiving is None:
            raise UsageError("a pipeline's model runs once for each micro-batch, and only within its schedule")
        transfer, self._receiving = self._receiving, None
        transfer.wait()
        received, transfer.received = transfer.received, None
        assert received is not None
        return received

    def finish_sending(self) -> None:
        if self._sending is not None:
            self._sending.wait()
            self._sending = None

    def send(self, tensor: Tensor, with_header: bool = False) -> None:
        """In line, for a rank that has nothing to do meanwhile."""
        self.post(tensor)
        if with_header:
            self.swap_headers(receives=False)
        self.start()
        self.finish_sending()

    def receive(self, expected: TensorSpec | None) -> Tensor:
        """In line. Without `expected`, a header must come first."""
        self.start(expected or self.swap_headers(receives=True))
        return self.take()


class Links:
    """Each direction has a group of its own. NCCL runs a group's calls in order, so neither then holds up the other."""

    def __init__(self, forward_ring: Group, backward_ring: Group) -> None:
        self.forward, self.backward = Link(forward_ring, FORWARD), Link(backward_ring, BACKWARD)
        self._is_first = forward_ring.rank == 0

    def sum_over_ends(self, tensor: Tensor) -> Tensor:
        """The first rank's tensor plus the last one's. Only those two call this."""
        if self._is_first:
            other = self.forward.receive(TensorSpec.of(tensor))
            self.backward.send(tensor)
        else:
            self.forward.send(tensor)
            other = self.backward.receive(TensorSpec.of(tensor))
        return tensor + other.to(tensor.device)


class _Transfer:
    """A send to the next rank and a receive from the one before, under way together. Either may be absent."""

    def __init__(self, ring: Group, step: int, sent: Tensor | None, received: Tensor | None) -> None:
        self._sent, self.received = sent, received
        target, source = (ring.rank + step) % ring.size, (ring.rank - step) % ring.size
        operations = []
        if sent is not None and sent.numel():
            operations.append(dist.P2POp(dist.isend, sent, group=ring.handle, group_peer=target))
        if received is not None and received.numel():
            operations.append(dist.P2POp(dist.irecv, received, group=ring.handle, group_peer=source))
        # Outside a batch, NCCL would set up another communicator for each pair of ranks.
        self._works = dist.batch_isend_irecv(operations) if operations else []

    def wait(self) -> None:
        """Under NCCL it is the GPU's stream that waits, not the host."""
        while self._works:
            self._works.pop().wait()  # gloo would take a second wait to be for a second message
        self._sent = None


def _header(tensor: Tensor) -> Tensor:
    values = [_DTYPES.index(tensor.dtype), tensor.dim(), *tensor.shape, *[0] * (_MOST_DIMENSIONS - tensor.dim())]
    return torch.tensor(values, device=tensor.device)


def _described(header: Tensor) -> TensorSpec:
    dtype, dimensions, *shape = header.tolist()
    return TensorSpec(tuple(shape[:dimensions]), _DTYPES[dtype])

"""Collectives over a set of ranks. They work along dimension 0, on parts of any lengths and any strides."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.parallel import functional


def spans(lengths: Sequence[int]) -> list[range]:
    """Parts of these lengths, end to end."""
    return [range(start, stop) for start, stop in pairwise(accumulate(lengths, initial=0))]


def even_lengths(total: int, parts: int) -> list[int]:
    """Lengths that differ by at most 1, the longer ones first."""
    return [total // parts + (part < total % parts) for part in range(parts)]


def transposed(tensor: Tensor, grid: Sequence[Sequence[int]]) -> Tensor:
    """Pieces of these lengths that lie row by row, laid column by column."""
    columns = len(grid[0])
    if len(grid) == 1 or columns == 1:
        return tensor
    pieces = tensor.split([length for row in grid for length in row])
    return torch.cat([piece for column in range(columns) for piece in pieces[column::columns]])


@dataclass(frozen=True)
class Group:
    """A process group. The default is this process alone, and needs no torch.distributed."""

    handle: Any = None
    rank: int = 0
    size: int = 1
    name: str = ""  # by which the functional collectives know it
    uses_gloo: bool = False  # for CUDA tensors; a field, so that a compiled graph can read it

    @classmethod
    def of(cls, handle: Any) -> "Group":
        named: Any = handle or dist.group.WORLD
        uses_gloo = _cuda_backend(handle) == "gloo"
        return cls(handle, dist.get_rank(handle), dist.get_world_size(handle), named.group_name, uses_gloo)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self

    @property
    def uses_nccl(self) -> bool:
        """For CUDA tensors."""
        if self.handle is None and self.size == 1:
            return False
        return _cuda_backend(self.handle) == "nccl"

    @property
    def device(self) -> torch.device:
        """Where small and point-to-point messages must lie. gloo cannot send or receive a CUDA tensor."""
        if self.uses_nccl:
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks. The argument is left as it is."""
        if self.size == 1:
            return tensor
        if torch.compiler.is_compiling():
            return functional.wait(functional.all_reduce(tensor, self.name))
        # gloo reduces a strided view wrongly and reports nothing.
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.handle)
        return total

    def all_gather(self, part: Tensor, lengths: Sequence[int] | None = None) -> Tensor:
        """The ranks' parts end to end."""
        if self.size == 1:
            return part
        longest = max(lengths) if lengths else len(part)
        if torch.compiler.is_compiling():
            whole = functional.wait(self.start_all_gather(_padded(part, longest)))
        else:
            whole = part.new_empty(self.size * longest, *part.shape[1:])
            dist.all_gather(list(whole.tensor_split(self.size)), _padded(part, longest), group=self.handle)
        if not lengths or min(lengths) == longest:
            return whole
        return torch.cat([whole.narrow(0, rank * longest, length) for rank, length in enumerate(lengths)])

    def start_all_gather(self, part: Tensor) -> Tensor:
        """Of parts of one length. The result holds nothing until it has passed through `functional.wait`."""
        if self.uses_gloo and part.is_cuda:
            # The functional gather is gloo's one collective that would read a GPU's address as the host's.
            lengths = [len(part)] * self.size
            return functional.all_to_all(torch.cat([part] * self.size), self.name, lengths, lengths)
        return functional.all_gather(part, self.name, self.size)

    def reduce_scatter(self, whole: Tensor, lengths: Sequence[int]) -> Tensor:
        """This rank's part of the sum over the ranks."""
        if self.size == 1:
            return whole
        longest = max(lengths)
        parts = [_padded(part, longest) for part in whole.split(list(lengths))]
        if torch.compiler.is_compiling():
            total = functional.wait(functional.reduce_scatter(torch.cat(parts), self.name, self.size))
        else:
            total = whole.new_empty(longest, *whole.shape[1:])
            dist.reduce_scatter(total, parts, group=self.handle)
        return total[: lengths[self.rank]]

    def all_to_all(self, tensor: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send `sent[r]` rows to each rank r in turn, and get `received[r]` rows from it."""
        if self.size == 1:
            return tensor
        return functional.wait(functional.all_to_all(tensor, self.name, sent, received))

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        """The source's tensor. The others give one like it, which may be overwritten."""
        if self.size == 1:
            return tensor
        message = tensor.to(self.device).contiguous()
        dist.broadcast(message, group=self.handle, group_src=source)
        return message.to(tensor.device)

    def own_part(self, whole: Tensor, lengths: Sequence[int]) -> Tensor:
        return whole.narrow(0, sum(lengths[: self.rank]), lengths[self.rank])

    def gather_ints(self, value: int) -> list[int]:
        if self.size == 1:
            return [value]
        return self.all_gather(torch.tensor([value], device=self.device)).tolist()

    def gather_objects(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        values = [None] * self.size
        dist.all_gather_object(values, value, group=self.handle)
        return values


def _cuda_backend(handle: Any) -> str | None:
    """The group's `get_backend` does not tell: it may be "undefined" or "cpu:gloo,cuda:nccl"."""
    return dict(pair.split(":") for pair in dist.get_backend_config(handle).split(",")).get("cuda")


def _padded(tensor: Tensor, length: int) -> Tensor:
    if len(tensor) == length:
        return tensor.contiguous()
    return torch.cat([tensor, tensor.new_zeros(length - len(tensor), *tensor.shape[1:])]).contiguous()

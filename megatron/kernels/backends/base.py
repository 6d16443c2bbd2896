"""What a back end is."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megatron.kernels.dropout import Dropout
from megatron.kernels.mask import Mask
from megatron.kernels.tiles import Tile

Gradients = tuple[Tensor, Tensor, Tensor]


class Options(NamedTuple):
    scale: float
    causal: bool
    bias: Tensor | None  # [b or 1, heads or 1, queries, keys], -inf where hidden
    dropout: Dropout | None


class Backend(Protocol):
    """Attention over one tile. Tensors are [b, heads, s, d] with any strides, and the logsumexp is [b, heads, s].

    A row that sees nothing gives zeros and a logsumexp of -inf. Backward takes the output and the logsumexp over *all*
    of a query's keys, the latter finite, and gives this tile's share of the gradients.
    """

    name: str
    holds_scores: bool  # if so, it is given small tiles only

    def unavailable(self, device: torch.device) -> str | None: ...

    def supports(self, query: Tensor, tile: Tile, dropout: bool) -> bool: ...

    def forward(self, options: Options, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, options: Options, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Gradients: ...


class Request(NamedTuple):
    mask: Mask
    scale: float
    dropout: Dropout | None


class WholeBackend(Protocol):
    """As `Backend`, but over a whole mask. Tensors are [s, b, heads, d], none empty; the logsumexp is [s, b, heads]."""

    name: str

    def unavailable(self, device: torch.device) -> str | None: ...

    def supports(self, query: Tensor, key: Tensor, mask: Mask) -> bool: ...

    def forward(self, request: Request, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, request: Request, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Gradients: ...


def needs_gpu(device: torch.device, generation: int) -> str | None:
    """Why the device is not a CUDA GPU of at least this compute capability, or None if it is."""
    if device.type != "cuda":
        return f"it needs a CUDA GPU, and the device is {device.type}"
    if not torch.cuda.is_available():
        return "torch finds no CUDA GPU"
    major, minor = torch.cuda.get_device_capability(device)
    return None if major >= generation else f"it needs compute capability {generation}.0, not {major}.{minor}"


def accumulation_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def packed(tensor: Tensor) -> Tensor:
    """Row-major in every stride: kernels read those of dimensions of size 1, which `contiguous()` ignores."""
    return tensor.contiguous().view(-1).view(tensor.shape)

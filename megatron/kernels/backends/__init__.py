"""The kernels that compute attention, and the choice between them."""

import torch
from torch import Tensor

from megatron.errors import UsageError
from megatron.kernels import tiles
from megatron.kernels.backends.base import Backend, Options, Request, WholeBackend
from megatron.kernels.backends.cpp import FEWEST_QUERIES, Cpp
from megatron.kernels.backends.cpu import CpuFlash
from megatron.kernels.backends.cuda import CudaFlash, Cudnn
from megatron.kernels.backends.efficient import Efficient
from megatron.kernels.backends.reference import Reference
from megatron.kernels.backends.triton_attention import Triton
from megatron.kernels.backends.varlen import VarlenFlash
from megatron.kernels.mask import Mask
from megatron.kernels.tiles import Tile

__all__ = ["BACKENDS", "Backend", "Options", "Request", "availability", "choose", "choose_whole", "require"]

BACKENDS: tuple[Backend, ...] = (Cudnn(), CudaFlash(), Efficient(), CpuFlash(), Reference())  # the fastest first
_TRITON, _VARLEN, _CPP = Triton(), VarlenFlash(), Cpp()
_NAMED: dict[str, Backend | WholeBackend] = {_TRITON.name: _TRITON, _VARLEN.name: _VARLEN, _CPP.name: _CPP}
_NAMED |= {backend.name: backend for backend in BACKENDS}
_AUTOMATIC = ("auto", "torch")  # "torch" leaves our own kernels out, and so does "auto" on a GPU


def availability(device: torch.device | str) -> dict[str, str | None]:
    """Each back end's name, and None or the reason why it cannot run on this device."""
    return {name: backend.unavailable(torch.device(device)) for name, backend in _NAMED.items()}


def require(
    name: str, device: torch.device | str, dtype: torch.dtype | None = None, head_size: int | None = None
) -> None:
    """Refuse a back end that cannot run here."""
    if name in _AUTOMATIC:
        return
    if name not in _NAMED:
        raise UsageError(f"there is no attention back end {name!r}; use one of {', '.join([*_AUTOMATIC, *_NAMED])}")
    reason = _NAMED[name].unavailable(torch.device(device))
    if reason is None and name == _TRITON.name:
        reason = _TRITON.refusal(dtype, head_size)
    if reason is not None:
        raise UsageError(f"--attention-backend {name} cannot run: {reason}; use --attention-backend auto")


def choose_whole(
    query: Tensor, key: Tensor, mask: Mask, name: str = "auto", dropout: bool = False
) -> WholeBackend | None:
    """The back end that takes the whole mask at once, or None if it is to be cut into tiles."""
    if not (query.numel() and key.numel()):
        return None
    prefers_cpp = name == _CPP.name or (name == "auto" and len(query) >= FEWEST_QUERIES)
    if prefers_cpp and not dropout and _CPP.supports(query, key, mask):
        return _CPP
    for backend in (_TRITON, _VARLEN):
        if name == backend.name and backend.supports(query, key, mask):
            return backend
    if name not in _AUTOMATIC or _VARLEN.unavailable(query.device):
        return None
    # A plain rectangle or square is better off with cuDNN, and is not copied.
    exact = tiles.exact(mask, query.size(1), len(query), len(key))
    is_plain = exact is not None and (len(exact) <= 1 or mask.key_segments is None)
    return _VARLEN if not is_plain and _VARLEN.supports(query, key, mask) else None


def choose(query: Tensor, tile: Tile, dropout: bool, name: str = "auto") -> Backend:
    """The named back end if it supports the tile, or else the fastest that does."""
    named = [backend for backend in BACKENDS if backend.name == name]
    return next(backend for backend in (*named, *BACKENDS) if backend.supports(query, tile, dropout))

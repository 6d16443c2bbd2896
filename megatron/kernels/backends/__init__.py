"""The kernels that compute one tile of attention, and the choice between them."""

from torch import Tensor

from megatron.kernels.backends.base import Backend, Options
from megatron.kernels.backends.cpu import CpuFlash
from megatron.kernels.backends.cuda import CudaFlash, Cudnn
from megatron.kernels.backends.reference import Reference
from megatron.kernels.tiles import Tile

__all__ = ["BACKENDS", "Backend", "Options", "choose"]

BACKENDS: tuple[Backend, ...] = (Cudnn(), CudaFlash(), CpuFlash(), Reference())  # the fastest first


def choose(query: Tensor, tile: Tile, dropout: bool) -> Backend:
    return next(backend for backend in BACKENDS if backend.supports(query, tile, dropout))

"""How ranks are arranged, and how tensors are split over them."""

from megatron.parallel.mesh import Mesh

__all__ = ["Mesh"]

"""Chooses the sequence strategy for a mesh."""

from megatron.parallel.heads import Heads
from megatron.parallel.mesh import Mesh
from megatron.parallel.sequence.strategy import Local, SequenceStrategy
from megatron.parallel.sequence.ulysses import Ulysses


def choose_strategy(mesh: Mesh, heads: Heads) -> SequenceStrategy:
    """`heads` are this TP rank's."""
    return Ulysses(mesh.sp_group, heads) if mesh.sp > 1 else Local(heads)

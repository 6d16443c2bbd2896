"""Megatron-DeepSpeed's path to its optimizer."""

from megatron.compat.optimizer import MegatronOptimizer
from megatron.compat.own_loop import get_megatron_optimizer

__all__ = ["MegatronOptimizer", "get_megatron_optimizer"]

"""Checkpoints of logical tensors, which open in any layout."""

from megatron.lazy import lazy_names

__getattr__ = lazy_names(__name__, {"megatron.compat.checkpointing": "save_checkpoint load_checkpoint"})

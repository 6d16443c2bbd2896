"""Megatron-DeepSpeed's path to `initialize_megatron`."""

from megatron.compat.initialize import initialize_megatron

__all__ = ["initialize_megatron"]

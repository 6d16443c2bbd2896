"""Megatron-DeepSpeed's path to its `DistributedDataParallel`."""

from megatron.lazy import lazy_names

__getattr__ = lazy_names(__name__, {"megatron.compat.wrappers": "DistributedDataParallel"})

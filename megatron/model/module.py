"""Megatron-DeepSpeed's path to `Float16Module`."""

from megatron.lazy import lazy_names

__getattr__ = lazy_names(__name__, {"megatron.compat.wrappers": "Float16Module"})

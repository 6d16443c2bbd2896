"""The training loop and what it is made of."""

from megatron.lazy import lazy_names

__getattr__ = lazy_names(__name__, {"megatron.compat.training": "pretrain get_model"})

"""Megatron-DeepSpeed's path to its helpers."""

from megatron.compat.utils import *  # noqa: F403

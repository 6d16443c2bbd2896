"""Megatron-DeepSpeed's path to `get_args` and the other globals."""

from megatron.compat.global_vars import *  # noqa: F403

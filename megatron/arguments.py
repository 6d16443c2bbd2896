"""Megatron-DeepSpeed's path to the flags."""

from megatron.config.arguments import *  # noqa: F403

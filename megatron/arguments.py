"""Megatron-DeepSpeed's path to the flags."""

from megatron.config import RUN_FIELDS  # noqa: F401
from megatron.config.adoption import adopt  # noqa: F401
from megatron.config.arguments import *  # noqa: F403

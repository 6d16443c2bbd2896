"""The released path to the configs of a run."""

from megatron.config import ModelConfig, flag  # noqa: F401
from megatron.config.run import *  # noqa: F403
from megatron.errors import UsageError  # noqa: F401

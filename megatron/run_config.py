"""The released path to the configs of a run."""

from megatron.config.run import *  # noqa: F403

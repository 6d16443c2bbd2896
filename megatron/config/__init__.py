"""The settings of a model and of a run, and the flags and the DeepSpeed JSON that fill them."""

from megatron.config.execution import ATTENTION_BACKENDS
from megatron.config.model import ARCHITECTURE_FIELDS, EXECUTION_FIELDS, RUN_FIELDS, ModelConfig, precision_fields
from megatron.config.rules import flag

__all__ = [
    "ARCHITECTURE_FIELDS",
    "ATTENTION_BACKENDS",
    "EXECUTION_FIELDS",
    "RUN_FIELDS",
    "ModelConfig",
    "flag",
    "precision_fields",
]

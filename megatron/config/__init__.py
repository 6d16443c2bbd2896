"""The settings of a model and of a run, and the flags and the DeepSpeed JSON that fill them."""

from megatron.config.model import ATTENTION_BACKENDS, EXECUTION_FIELDS, RUN_FIELDS, ModelConfig, flag, precision_fields

__all__ = ["ATTENTION_BACKENDS", "EXECUTION_FIELDS", "RUN_FIELDS", "ModelConfig", "flag", "precision_fields"]

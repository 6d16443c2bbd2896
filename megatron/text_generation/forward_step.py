"""Megatron-DeepSpeed's path to its cache."""

from megatron.compat.inference_params import InferenceParams

__all__ = ["InferenceParams"]

"""Generation, Hugging Face injection and the hybrid engine."""

from megatron.inference.engine import InferenceEngine, init_inference
from megatron.inference.generator import Generator
from megatron.inference.policy import TransformerPolicy

__all__ = ["Generator", "InferenceEngine", "TransformerPolicy", "init_inference"]

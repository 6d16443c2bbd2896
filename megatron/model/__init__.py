"""The model. It reads as single-device code; `megatron.parallel` holds the splitting."""

from megatron.model.attention import ParallelAttention
from megatron.model.gpt_model import GPTModel, GPTModelPipe
from megatron.model.transformer import ParallelTransformer, ParallelTransformerLayer

__all__ = ["GPTModel", "GPTModelPipe", "ParallelAttention", "ParallelTransformer", "ParallelTransformerLayer"]

"""What is computed. It reads as single-device code: `execution` decides when it runs, and `parallel` where."""

from megatron.execution.context import Context
from megatron.lazy import lazy_names
from megatron.model.attention import ParallelAttention
from megatron.model.gpt_model import GPTModel, GPTModelPipe
from megatron.model.layer import ParallelTransformerLayer
from megatron.model.transformer import ParallelTransformer

__all__ = [
    "Context",
    "GPTModel",
    "GPTModelPipe",
    "ParallelAttention",
    "ParallelTransformer",
    "ParallelTransformerLayer",
]

__getattr__ = lazy_names(__name__, {"megatron.compat.wrappers": "Float16Module DistributedDataParallel"})

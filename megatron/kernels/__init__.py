"""The attention primitive, its back ends, and the fused loss."""

from megatron.kernels.attention import attention, attention_backward, attention_forward
from megatron.kernels.dropout import Dropout
from megatron.kernels.mask import Mask

__all__ = ["Dropout", "Mask", "attention", "attention_backward", "attention_forward"]

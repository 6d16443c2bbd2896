"""The kernels of a step that adds one token to each row.

A `bind_` function checks its tensors once and gives a call that reads and writes those very tensors, as often as it is
run. A list of such calls is a decoding step, which a GPU records as one graph.
"""

from megatron.kernels.decoding.attention import bind_attention, decode_attention
from megatron.kernels.decoding.linear import Prologue, bind_linear, linear
from megatron.kernels.decoding.mask import StepMask
from megatron.kernels.native import Bound, availability, join_calls

__all__ = [
    "Bound",
    "Prologue",
    "StepMask",
    "availability",
    "bind_attention",
    "bind_linear",
    "decode_attention",
    "join_calls",
    "linear",
]

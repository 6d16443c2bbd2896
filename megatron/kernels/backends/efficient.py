"""torch's memory-efficient attention for CUDA, which takes what flash refuses: fp32, a bias, any head size."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.kernels.backends.base import Gradients, Options, accumulation_dtype, needs_gpu, packed
from megatron.kernels.backends.cuda import aligned
from megatron.kernels.dropout import seeded
from megatron.kernels.tiles import Tile

_LSE_ROWS = 32  # the kernel pads the logsumexp to a multiple of this, with +inf


class Efficient:
    name = "efficient"
    holds_scores = False

    def unavailable(self, device: torch.device) -> str | None:
        return needs_gpu(device, 8)

    def supports(self, query: Tensor, tile: Tile, dropout: bool) -> bool:
        return query.dtype != torch.float64 and self.unavailable(query.device) is None

    def forward(self, options: Options, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        dropout, bias = options.dropout, _bias(options, query)
        with seeded(dropout.seed, query.device) if dropout else nullcontext():
            output, lse, *state = torch.ops.aten._scaled_dot_product_efficient_attention(
                *_inputs(query, key, value),
                bias if bias is None else bias.expand(*query.shape[:3], -1),
                True,
                dropout.probability if dropout else 0.0,
                options.causal,
                scale=options.scale,
            )
        if dropout:
            dropout.states[dropout.seed] = state
        lse = lse[..., : query.size(2)]
        if bias is not None:
            # The kernel reports a logsumexp of 0 for a row that sees nothing.
            lse = lse.masked_fill(bias.amax(-1) == -torch.inf, -torch.inf)
        return output[..., : query.size(3)], lse

    def backward(
        self, options: Options, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Gradients:
        dropout, bias = options.dropout, _bias(options, query)
        state = dropout.states[dropout.seed] if dropout else [torch.zeros((), dtype=torch.int64, device="cpu")] * 2
        # The kernel takes no token stride for the output: it assumes [b, s, heads, d].
        grad, output = (aligned(packed(_widened(t).transpose(1, 2))).transpose(1, 2) for t in (grad, output))
        grads = torch.ops.aten._scaled_dot_product_efficient_attention_backward(
            grad,
            *_inputs(query, key, value),
            bias if bias is None else bias.expand(*query.shape[:3], -1),
            output,
            packed(F.pad(lse, (0, -lse.size(2) % _LSE_ROWS), value=torch.inf)),
            *state,
            dropout.probability if dropout else 0.0,
            [True, True, True, False],
            options.causal,
            scale=options.scale,
        )
        grad_query, *shared = (part[..., : query.size(3)] for part in grads[:3])
        if key.size(1) < query.size(1):
            shared = [part.unflatten(1, (key.size(1), -1)).sum(2, dtype=accumulation_dtype(part)) for part in shared]
        return grad_query, shared[0], shared[1]


def _widened(tensor: Tensor) -> Tensor:
    return F.pad(tensor, (0, -tensor.size(3) % 8)) if tensor.size(3) % 8 else tensor


def _inputs(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """The kernel knows nothing of grouped heads."""
    group = query.size(1) // key.size(1)
    if group > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    return [aligned(_widened(tensor)) for tensor in (query, key, value)]


def _bias(options: Options, query: Tensor) -> Tensor | None:
    """In the queries' dtype, with each row starting on a 16-byte boundary."""
    if options.bias is None:
        return None
    return aligned(_widened(options.bias.to(query.dtype)))[..., : options.bias.size(3)]

"""torch's flash attention for the CPU. Only its private operators return the logsumexp."""

import torch
from torch import Tensor

from megatron.kernels.backends.base import Gradients, Options, accumulation_dtype, packed
from megatron.kernels.tiles import Tile

_FEW_QUERIES = 64  # up to here, copying the keys and values would cost more than packing them saves


class CpuFlash:
    name = "cpu-flash"
    holds_scores = False

    def unavailable(self, device: torch.device) -> str | None:
        return None if device.type == "cpu" else f"it runs on the CPU, and the device is {device.type}"

    def supports(self, query: Tensor, tile: Tile, dropout: bool) -> bool:
        return query.device.type == "cpu" and not dropout

    def forward(self, options: Options, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        has_few_queries = query.size(2) <= _FEW_QUERIES
        key, value = (tensor if has_few_queries and _is_readable(tensor) else packed(tensor) for tensor in (key, value))
        output, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            packed(query), key, value, 0.0, options.causal, attn_mask=options.bias, scale=options.scale
        )
        if options.bias is not None:
            # The kernel reports a logsumexp of 0 for a row that sees nothing.
            lse.masked_fill_(options.bias.amax(-1) == -torch.inf, -torch.inf)
        return output, lse

    def backward(
        self, options: Options, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Gradients:
        # In half precision the kernel would round the gradients after every block.
        dtype = accumulation_dtype(query)
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *(packed(tensor).to(dtype) for tensor in (grad, query, key, value, output, lse)),
            0.0,
            options.causal,
            attn_mask=options.bias,
            scale=options.scale,
        )


def _is_readable(tensor: Tensor) -> bool:
    """The kernel hands each head to BLAS as a matrix of whole rows, and is silently wrong on anything else."""
    return tensor.stride(3) == 1 and tensor.stride(2) >= tensor.size(3)

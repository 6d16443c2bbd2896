"""torch's cuDNN and flash attention for CUDA. Only their private operators return the logsumexp."""

from contextlib import nullcontext

import torch
from torch import Tensor

from megatron.kernels.backends.base import Gradients, Options, needs_gpu, packed
from megatron.kernels.dropout import seeded
from megatron.kernels.tiles import Kind, Tile

_DTYPES = (torch.float16, torch.bfloat16)


class Cudnn:
    name = "cudnn"
    holds_scores = False

    def unavailable(self, device: torch.device) -> str | None:
        return needs_gpu(device, 9) or (None if torch.backends.cudnn.is_available() else "torch was built without it")

    def supports(self, query: Tensor, tile: Tile, dropout: bool) -> bool:
        # cuDNN compiles a plan for each new shape, so the ragged tiles of documents and decoding go elsewhere.
        regular = all((span.stop - span.start) % 256 == 0 for span in (tile.queries, tile.keys))
        if dropout or not regular or tile.kind is Kind.BIASED or not _fits(query, 128, 9):
            return False
        sample = query.new_empty(1, 1, 256, query.size(3))
        return torch.backends.cuda.can_use_cudnn_attention(
            torch.backends.cuda.SDPAParams(sample, sample, sample, None, 0.0, tile.kind is Kind.CAUSAL, False)
        )

    def forward(self, options: Options, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *map(aligned, (query, key, value)), None, True, 0.0, options.causal, False, scale=options.scale
        )
        return output, lse.view(query.shape[:3])

    def backward(
        self, options: Options, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Gradients:
        # A plan is cached by the strides of q, k and v alone, so the other tensors must always lie the same way.
        unused = query.new_zeros((), dtype=torch.int64)
        return torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            packed(grad),
            *map(aligned, (query, key, value)),
            packed(output),
            packed(lse[..., None]),
            philox_seed=unused,
            philox_offset=unused,
            attn_bias=None,
            cum_seq_q=None,
            cum_seq_k=None,
            max_q=query.size(2),
            max_k=key.size(2),
            dropout_p=0.0,
            is_causal=options.causal,
            scale=options.scale,
        )


class CudaFlash:
    name = "cuda-flash"
    holds_scores = False

    def unavailable(self, device: torch.device) -> str | None:
        return needs_gpu(device, 8)

    def supports(self, query: Tensor, tile: Tile, dropout: bool) -> bool:
        return tile.kind is not Kind.BIASED and fits_flash(query)

    def forward(self, options: Options, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        dropout = options.dropout
        with seeded(dropout.seed, query.device) if dropout else nullcontext():
            output, lse, _, _, _, _, *state, _ = torch.ops.aten._scaled_dot_product_flash_attention(
                *map(aligned, (query, key, value)),
                dropout.probability if dropout else 0.0,
                options.causal,
                False,
                scale=options.scale,
            )
        if dropout:
            dropout.states[dropout.seed] = state
        return output, lse

    def backward(
        self, options: Options, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Gradients:
        dropout = options.dropout
        seed, offset = dropout.states[dropout.seed] if dropout else [query.new_empty(2, dtype=torch.uint64)] * 2
        return torch.ops.aten._scaled_dot_product_flash_attention_backward(
            *map(aligned, (grad, query, key, value, output)),
            packed(lse),
            cum_seq_q=None,
            cum_seq_k=None,
            max_q=query.size(2),
            max_k=key.size(2),
            dropout_p=dropout.probability if dropout else 0.0,
            is_causal=options.causal,
            philox_seed=seed,
            philox_offset=offset,
            scale=options.scale,
        )


def fits_flash(query: Tensor) -> bool:
    # Above 192 the backward kernel needs the shared memory of an A100 or an H100.
    is_large = query.is_cuda and torch.cuda.get_device_capability(query.device) in ((8, 0), (9, 0))
    return _fits(query, 256 if is_large else 192, 8)


def _fits(query: Tensor, largest_head: int, generation: int) -> bool:
    return (
        needs_gpu(query.device, generation) is None
        and query.dtype in _DTYPES
        and query.size(3) % 8 == 0
        and query.size(3) <= largest_head
    )


def aligned(tensor: Tensor) -> Tensor:
    """torch's kernels load 16 bytes at a time. Slices of the fused projection pass as they are."""
    *outer, inner = tensor.stride()
    if inner == 1 and tensor.storage_offset() % 8 == 0 and all(stride and stride % 8 == 0 for stride in outer):
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor)

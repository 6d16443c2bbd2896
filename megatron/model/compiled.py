"""Runs a layer as one compiled graph, which all layers and all steps share."""

import os
import shutil
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from megatron.errors import UsageError
from megatron.kernels import opaque
from megatron.model.context import Context

# torch allows a function 8 graphs. Each model needs its own for training, evaluation and FPDT's last chunk.
_MOST_GRAPHS = 256


def require_compiler() -> None:
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if not torch.cuda.is_available() and not shutil.which(compiler):
        raise UsageError(
            f"--compile needs a C++ compiler on the CPU, and {compiler} was not found; "
            "install it, name another in the CXX environment variable, or leave --compile out"
        )


def run_compiled(layer: Any, hidden: Tensor, context: Context) -> Tensor:
    traced = _TracedContext(layer, context)
    # Private settings; tests/model/test_compile.py fails if one moves. A view of a weight that was kept for backward
    # would hold on to the memory that ZeRO-3 releases.
    with (
        torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS),
        torch._functorch.config.patch(recompute_views=True),
    ):
        return _compiled_transform(has_collectives=layer.mesh.model_group.size > 1)(layer, hidden.contiguous(), traced)


@cache
def _compiled_transform(has_collectives: bool) -> Callable[..., Tensor]:
    # To save memory, the compiler would move each wait up to its collective's start, and nothing would overlap.
    options: dict[str, Any] = {"reorder_for_peak_memory": False} if has_collectives else {}
    return torch.compile(_transform, fullgraph=True, options=options)


def _transform(layer: Any, hidden: Tensor, context: "_TracedContext") -> Tensor:
    return layer.transform(hidden, None, context, context.drop)[0]


class _TracedContext:
    """What a layer reads of a `Context`, with everything that differs between layers or steps inside a tensor."""

    needs_chunking = get_present = has_cache = False

    def __init__(self, layer: Any, context: Context) -> None:
        self.sp_lengths, self.tp_lengths, self.rotation = context.sp_lengths, context.tp_lengths, context.rotation
        self.is_chunk = context.is_chunk
        self.ticket = opaque.new_ticket(partial(context.kernel, layer.self_attention))
        self.probability = context.config.hidden_dropout
        self.seeds = {
            site: torch.tensor(dropout.seed, device="cpu")
            for site in ("attention", "mlp")
            if (dropout := context.hidden_dropout(layer.layer_number, site))
        }

    def kernel(self, attention: Any, heads: range) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        return lambda query, key, value: opaque.attention(query, key, value, self.ticket, heads.start)[0]

    def drop(self, update: Tensor, site: str) -> Tensor:
        return opaque.dropout(update, self.seeds[site], self.probability)[0] if self.seeds else update

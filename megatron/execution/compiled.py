"""Runs the three steps as one compiled graph, which all layers and all steps share."""

import os
import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from megatron.errors import UsageError
from megatron.execution.context import Context, Past
from megatron.execution.hooks import is_watched
from megatron.execution.steps import Block, layer_context, run_plainly
from megatron.kernels import Dropout, opaque

# torch allows a function 8 graphs. Each model needs its own for training, evaluation and FPDT's last chunk.
_MOST_GRAPHS = 256


def require_compiler() -> None:
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if not torch.cuda.is_available() and not shutil.which(compiler):
        raise UsageError(
            f"--compile needs a C++ compiler on the CPU, and {compiler} was not found; "
            "install it, name another in the CXX environment variable, or leave --compile out"
        )


def run_compiled(block: Block, hidden: Tensor, context: Context, past: Past | None) -> tuple[Tensor, Past]:
    """A call with a cache runs plainly. So does a layer with hooks inside, which a shared graph would leave out."""
    has_hooks = any(is_watched(module) for child in block.children() for module in child.modules())
    if context.has_cache or has_hooks or not block.can_compile():
        return run_plainly(block, hidden, context, past)
    has_experts = block.config.experts_in(block.layer_number - 1) > 0
    compiled = _compiled_steps(has_collectives=context.mesh.model_group.size > 1, is_one_graph=not has_experts)
    # Private settings; tests/model/test_compile.py fails if one moves. A view of a weight that was kept for backward
    # would hold on to the memory that ZeRO-3 releases.
    with (
        torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS),
        torch._functorch.config.patch(recompute_views=True),
    ):
        return compiled(block, hidden, _with_opaque_operators(layer_context(block, context))), ()


def _with_opaque_operators(context: Context) -> Context:
    """The same kernel and dropout, with everything that differs between layers or steps inside a tensor."""
    assert context.kernel_for_heads is not None
    handle = opaque.new_handle(context.kernel_for_heads)
    return replace(
        context,
        kernel_for_heads=partial(opaque.OpaqueKernel, handle),
        branch_dropouts=_opaque_dropouts(context.branch_dropouts),
        adapter_dropouts=_opaque_dropouts(context.adapter_dropouts),
    )


def _opaque_dropouts(originals: Mapping[str, Callable[[Tensor], Tensor]]) -> dict[str, opaque.OpaqueDropout]:
    dropouts = {}
    for site, dropout in originals.items():
        assert isinstance(dropout, Dropout)
        dropouts[site] = opaque.OpaqueDropout(dropout)
    return dropouts


@cache
def _compiled_steps(has_collectives: bool, is_one_graph: bool) -> Callable[[Block, Tensor, Context], Tensor]:
    # To save memory, the compiler would move each wait up to its collective's start, and nothing would overlap.
    options: dict[str, Any] = {"reorder_for_peak_memory": False} if has_collectives else {}
    return torch.compile(_run_steps, fullgraph=is_one_graph, options=options)


def _run_steps(block: Block, hidden: Tensor, context: Context) -> Tensor:
    """Only the three steps. `can_compile` has already said that the block has no need of another way to run."""
    return Block.run_steps(block, hidden, context, None)[0]

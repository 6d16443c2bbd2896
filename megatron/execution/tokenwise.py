"""Runs a module that treats each token by itself, such as the embedding or a norm, one of FPDT's chunks at a time."""

from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from megatron.execution import replay
from megatron.execution.chunks import Chunks, Contents, Pieces, new_link
from megatron.execution.context import Context

Run = Callable[[int, Tensor], Tensor]  # from a chunk's number and its input to its output


def map_chunks(run: Run, module: nn.Module, hidden: Chunks | None, context: Context) -> Chunks:
    """`run` uses the parameters of `module`, and runs again in backward. Without `hidden` its input is empty."""
    link, source = (hidden.link, hidden.contents()) if hidden else (new_link(context.device), None)
    target = Contents.empty(context)
    link = _Map.apply(run, context.chunk_count, source, target, link, *replay.trained_parameters(module))
    return Chunks(link, lambda: target)


class _Map(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, run: Run, count: int, source: Contents | None, target: Contents, link: Tensor, *parameters: Tensor
    ) -> Tensor:
        for index, chunk in enumerate(_inputs(source.values if source else None, count, link.device)):
            target.values.put(index, run(index, chunk))
        target.values.flush()
        ctx.run, ctx.count, ctx.first_run = run, count, replay.FirstRun(parameters, link.device)
        ctx.input_grads, ctx.output_grads = source.grads if source else None, target.grads
        if source:
            ctx.save_for_backward(*source.values.stored.values())
        return new_link(link.device)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, link: Tensor) -> tuple[Tensor | None, ...]:
        second_run, input_grads = replay.SecondRun(ctx.first_run, ctx.count), ctx.input_grads
        inputs = _inputs(input_grads.like(ctx.saved_tensors) if input_grads else None, ctx.count, link.device)
        for index, (chunk, grad) in enumerate(zip(inputs, ctx.output_grads.take(), strict=True)):
            with torch.enable_grad(), second_run.autocast():
                leaf = chunk.detach().requires_grad_()
                result = ctx.run(index, leaf)
            grad_input = second_run.differentiate(leaf, [result], [grad], checks_leaves=index == 0)
            if ctx.needs_input_grad[4]:
                input_grads.put(index, grad_input)
        if ctx.needs_input_grad[4]:
            input_grads.flush()
        return None, None, None, None, link, *second_run.parameter_grads()


def _inputs(pieces: Pieces | None, count: int, device: torch.device) -> Iterable[Tensor]:
    return pieces.read() if pieces else repeat(new_link(device), count)

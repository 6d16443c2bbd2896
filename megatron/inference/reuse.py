"""When a decoding step runs in place of the modules, and how it passes from one `generate` to the next."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from megatron.execution.context import Context, Past
from megatron.inference import caches
from megatron.inference.step import Step, fingerprint
from megatron.model import ParallelTransformer


class KeptSteps:
    """The steps of a model's last `generate`, with their graphs. A copy or a pickle of it is empty."""

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptSteps, ()

    def __len__(self) -> int:
        return len(self._steps)

    def take(self) -> list[Step]:
        """Meanwhile another thread's `generate` finds none, and makes its own."""
        with self._lock:
            steps, self._steps = self._steps, []
        return steps

    def put(self, steps: list[Step]) -> None:
        with self._lock:
            self._steps = steps

    def clear(self) -> None:
        self.put([])

    def drop_stale(self, stack: ParallelTransformer) -> None:
        """For after a move or a cast, whose purpose may be to free the GPU."""
        if steps := self.take():
            current = fingerprint(stack)
            self.put([step for step in steps if step.fingerprint == current])


class _Loan:
    """One stack's steps, for as long as one `generate` runs. Meanwhile the weights stay where they are."""

    def __init__(self, stack: ParallelTransformer, kept: KeptSteps, hidden: Tensor, tokens: int) -> None:
        self._stack, self._kept = stack, kept
        # For each cache's id: the cache, so that the id stays its own, and its step.
        self._in_use: dict[int, tuple[object, Step]] = {}
        # Steps that cannot serve go now, before the prompt needs their memory.
        self._idle = [step for step in kept.take() if step.has_room(hidden.size(1), tokens) and step.suits_thread()]
        if self._idle:
            current = fingerprint(stack) if _is_plain(stack, hidden) else None
            self._idle = [step for step in self._idle if step.fingerprint == current]
        # NCCL needs all ranks to replay a collective, or none.
        if len(set(stack.mesh.tp_group.gather_ints(len(self._idle)))) > 1:
            self._idle = []

    def step_for(self, owner: object, hidden: Tensor, context: Context) -> Step | None:
        rows, past = hidden.size(1), context.past_length
        if id(owner) not in self._in_use and not _is_plain(self._stack, hidden):
            return None
        _, step = self._in_use.pop(id(owner), (None, None))
        if step is None or not step.has_room(rows, past):
            self._idle = [each for each in self._idle if each.has_room(rows, past)]
            step = self._idle.pop(0) if self._idle else Step(self._stack, hidden, context)
        self._in_use[id(owner)] = owner, step
        return step

    def end(self) -> None:
        """A cache that outlives the call gets memory of its own, since the next call will write into the step's."""
        used = [(weakref.ref(owner), step) for owner, step in self._in_use.values()]
        self._in_use.clear()
        for owner, step in used:
            caches.copy_out(owner(), step.storage)
            step.unload()
        # Whoever still holds a view of a step's keys has them for good.
        self._kept.put([step for _, step in used if not step.is_viewed()] + self._idle)


_loans: ContextVar[dict[int, _Loan] | None] = ContextVar("loans", default=None)  # by the stack's id


@contextmanager
def generating() -> Iterator[None]:
    """Steps run only within this, where a cache has one owner. After an error they are not kept."""
    loans: dict[int, _Loan] = {}
    token = _loans.set(loans)
    try:
        yield
    finally:
        _loans.reset(token)
    for loan in loans.values():
        loan.end()


def run_stack(
    stack: ParallelTransformer,
    hidden: Tensor,
    pasts: Sequence[Past] | None,
    context: Context,
    owner: object,
    kept: KeptSteps,
) -> tuple[Tensor, tuple[Past, ...]]:
    """What the stack returns. `owner` holds the pasts, and gives up the earlier ones for those that come back."""
    loans, mask = _loans.get(), context.mask
    if loans is not None:
        if id(stack) not in loans:
            loans[id(stack)] = _Loan(stack, kept, hidden, context.past_length + len(hidden))
        is_decoding = len(hidden) == 1 and mask.causal and mask.explicit is None
        if pasts and is_decoding and (step := loans[id(stack)].step_for(owner, hidden, context)):
            return step(hidden, pasts, context)
    return stack(hidden, layer_past=pasts, context=context)


def _is_plain(stack: nn.Module, hidden: Tensor) -> bool:
    """A step reads the weights and calls no module, so it would miss a hook, an adapter, autocast or dropout."""
    if torch.is_grad_enabled() or torch.is_autocast_enabled(hidden.device.type):
        return False
    return all(parameter.dtype == hidden.dtype for parameter in stack.parameters()) and all(
        (type(module).__module__.startswith("megatron.") or type(module) is nn.ModuleList)
        and not (module.training or module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
        for module in stack.modules()
    )

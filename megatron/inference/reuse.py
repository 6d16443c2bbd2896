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
from megatron.execution.decode_description import StackDescription
from megatron.execution.decode_step import DecodeStep
from megatron.inference import caches
from megatron.model import ParallelTransformer
from megatron.model.decoding import describe_stack

_NO_STEP = -1  # a rank sends this in place of its number of steps if its layers cannot be described


class KeptSteps:
    """The steps of a model's last `generate`, with their graphs. A copy or a pickle of it is empty."""

    def __init__(self) -> None:
        self._steps: list[DecodeStep] = []
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptSteps, ()

    def __len__(self) -> int:
        return len(self._steps)

    def take(self) -> list[DecodeStep]:
        """Meanwhile another thread's `generate` finds none, and makes its own."""
        with self._lock:
            steps, self._steps = self._steps, []
        return steps

    def put(self, steps: list[DecodeStep]) -> None:
        with self._lock:
            self._steps = steps

    def clear(self) -> None:
        self.put([])

    def drop_stale(self, stack: ParallelTransformer) -> None:
        """For after a move or a cast, whose purpose may be to free the GPU."""
        steps = self.take()
        if steps:
            self.put(_built_for(describe_stack(stack), steps))


class _Loan:
    """One stack's steps, for as long as one `generate` runs. Meanwhile the model stays as it is."""

    def __init__(self, stack: ParallelTransformer, kept: KeptSteps, hidden: Tensor, tokens: int) -> None:
        self._kept = kept
        self._description = _describe_call(stack, hidden)
        # For each cache's id: the cache, so that the id stays its own, and its step.
        self._in_use: dict[int, tuple[object, DecodeStep]] = {}
        # Steps that cannot serve go now, before the prompt needs their memory.
        steps = [step for step in kept.take() if step.has_room(hidden.size(1), tokens) and step.suits_thread()]
        self._idle = _built_for(self._description, steps)

        idle_counts = stack.mesh.tp_group.gather_ints(_NO_STEP if self._description is None else len(self._idle))
        # A step and the modules sum different things over the ranks, so a hook on one rank decides for all of them.
        if _NO_STEP in idle_counts:
            self._description = None
        # NCCL needs all ranks to replay a collective, or none.
        if len(set(idle_counts)) > 1:
            self._idle = []

    def step_for(self, owner: object, hidden: Tensor, past: int) -> DecodeStep | None:
        if self._description is None:
            return None
        rows = hidden.size(1)
        _, step = self._in_use.pop(id(owner), (None, None))
        if step is None or not step.has_room(rows, past):
            self._idle = [each for each in self._idle if each.has_room(rows, past)]
            step = self._idle.pop(0) if self._idle else DecodeStep(self._description, hidden, past)
        self._in_use[id(owner)] = owner, step
        return step

    def last_step_of(self, owner: object) -> DecodeStep | None:
        _, step = self._in_use.get(id(owner), (None, None))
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
        if pasts and is_decoding:
            step = loans[id(stack)].step_for(owner, hidden, context.past_length)
            if step is not None:
                return step(hidden, pasts, context)
    return stack(hidden, layer_past=pasts, context=context)


def last_step(stack: ParallelTransformer, owner: object) -> DecodeStep | None:
    """The step that `run_stack` has last used for this owner within the present `generate`, if any."""
    loan = (_loans.get() or {}).get(id(stack))
    return None if loan is None else loan.last_step_of(owner)


def _describe_call(stack: ParallelTransformer, hidden: Tensor) -> StackDescription | None:
    """A step has no backward pass, casts nothing, and would miss what a subclass of `Tensor` does in a product."""
    if torch.is_grad_enabled() or torch.is_autocast_enabled(hidden.device.type):
        return None
    description = describe_stack(stack)
    if description is None:
        return None
    plain_types = nn.Parameter, type(hidden)  # when a model is traced, every tensor is a fake one
    if all(weight.dtype == hidden.dtype and type(weight) in plain_types for weight in description.weights()):
        return description
    return None


def _built_for(description: StackDescription | None, steps: list[DecodeStep]) -> list[DecodeStep]:
    if description is None or not steps:
        return []
    fingerprint = description.fingerprint()
    return [step for step in steps if step.fingerprint == fingerprint]

"""Differentiates a second run of some code, which autograd cannot know to be one.

Its guards read two private attributes of a tensor; tests/parallel/test_fpdt.py fails if either moves.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from megatron.errors import UsageError
from megatron.kernels.backends.base import accumulation_dtype


def trained_parameters(module: nn.Module) -> list[Tensor]:
    """Asking for each by name is what makes ZeRO-3 hold them throughout the running module, in both directions."""
    return [module.get_parameter(name) for name, found in module.named_parameters() if found.requires_grad]


class FirstRun:
    """What the forward pass ran with."""

    def __init__(self, parameters: Sequence[Tensor], device: torch.device) -> None:
        self.parameters, self.versions, self.device = parameters, _versions(parameters), device.type
        self.dtype, self.autocasts = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)


class SecondRun:
    """One backward pass. It sums the parameters' gradients over `steps` calls of `differentiate`, in fp32."""

    def __init__(self, first: FirstRun, steps: int) -> None:
        _check_unchanged(first.parameters, first.versions)
        self._first, self._steps_left = first, steps
        self._sums = [_Sum() for _ in first.parameters]

    def autocast(self) -> torch.autocast:
        return torch.autocast(self._first.device, self._first.dtype, self._first.autocasts, cache_enabled=False)

    def differentiate(
        self, leaf: Tensor, results: Sequence[Tensor], grads: Sequence[Tensor], checks_leaves: bool
    ) -> Tensor:
        """The leaf's gradient. `backward()` would hand the parameters one for each chunk, and ZeRO accepts only one."""
        inputs = [leaf, *self._first.parameters]
        if checks_leaves:
            _check_leaves(results, inputs)
        with _without_hooks(self._first.parameters):
            grad_leaf, *parts = torch.autograd.grad(results, inputs, grads, allow_unused=True)
        self._steps_left -= 1
        for total, part in zip(self._sums, parts, strict=True):
            if part is not None:
                total.add(part.to_dense(), is_last=not self._steps_left)
        return torch.zeros_like(leaf) if grad_leaf is None else grad_leaf

    def parameter_grads(self) -> list[Tensor]:
        pairs = zip(self._sums, self._first.parameters, strict=True)
        return [torch.zeros_like(parameter) if total.value is None else total.value for total, parameter in pairs]


class _Sum:
    """It is rounded once. The first term waits as it is and the last addition also casts, which saves two passes."""

    def __init__(self) -> None:
        self.value: Tensor | None = None
        self._is_own = False  # autograd may hand the same tensor to several inputs

    def add(self, term: Tensor, is_last: bool) -> None:
        if self.value is None:
            self.value = term
        elif is_last:
            self.value = torch.add(self.value, term, out=torch.empty_like(term))
        elif self._is_own:
            self.value += term
        else:
            self.value, self._is_own = self.value.to(accumulation_dtype(term), copy=True).add_(term), True


def _versions(parameters: Sequence[Tensor]) -> list[int]:
    return [0 if parameter.is_inference() else parameter._version for parameter in parameters]


def _check_unchanged(parameters: Sequence[Tensor], before: list[int]) -> None:
    if _versions(parameters) != before:
        raise UsageError("a parameter was changed in place after the forward pass; run backward before you update it")


def _check_leaves(results: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    """A trainable tensor that is not among the inputs would silently get no gradient."""
    known, seen, nodes = set(map(id, inputs)), set(), [result.grad_fn for result in results]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
            leaf = getattr(node, "variable", None)
            if leaf is not None and id(leaf) not in known:
                raise UsageError(
                    f"an FPDT layer used a trainable tensor of shape {list(leaf.shape)} that was not among its "
                    "parameters in the forward pass; register it with the layer"
                )


@contextmanager
def _without_hooks(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Gradient hooks are to see the sum over the chunks, and not each chunk's share as well."""
    hooks = [(own, dict(own)) for parameter in parameters if (own := parameter._backward_hooks)]
    for own, _ in hooks:
        own.clear()
    try:
        yield
    finally:
        for own, saved in hooks:
            own.update(saved)

"""Guards for differentiating a second run of some code, which autograd cannot know to be one.

They read two private attributes of a tensor; tests/parallel/test_fpdt.py fails if either moves.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from megatron.errors import UsageError


def versions(parameters: Sequence[Tensor]) -> list[int]:
    return [0 if parameter.is_inference() else parameter._version for parameter in parameters]


def check_unchanged(parameters: Sequence[Tensor], before: list[int]) -> None:
    if versions(parameters) != before:
        raise UsageError("a parameter was changed in place after the forward pass; run backward before you update it")


def check_leaves(results: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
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
def without_hooks(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Gradient hooks are to see the sum over the chunks, and not each chunk's share as well."""
    hooks = [(own, dict(own)) for parameter in parameters if (own := parameter._backward_hooks)]
    for own, _ in hooks:
        own.clear()
    try:
        yield
    finally:
        for own, saved in hooks:
            own.update(saved)

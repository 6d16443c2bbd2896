"""Context parallelism: queries stay on their rank, keys and values travel, and the results merge by logsumexp.

In step n a rank attends to the keys of the rank n places before it. Each block goes straight from the rank that holds
it to those whose queries see it, and to no other.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron.kernels import Dropout, Mask, attention_backward, attention_forward, tiles
from megatron.kernels.attention import BoundAttention, merge
from megatron.kernels.backends.base import accumulation_dtype
from megatron.kernels.bound import Kernel, run_with_autograd
from megatron.parallel import collectives, functional
from megatron.parallel.group import Group, spans
from megatron.parallel.sequence.cut import Cut, deal_blocks


class Pair(NamedTuple):
    """One call of the attention primitive."""

    queries: slice  # among this rank's
    keys: slice  # among those at hand in the step
    mask: Mask
    label: tuple[int, int]  # where the two blocks start in the sequence


class Step(NamedTuple):
    source: int  # the rank whose keys this one attends to
    target: int  # the rank that attends to this one's
    sent: list[slice]  # those of this rank's keys that the target sees
    received: int  # tokens
    pairs: list[Pair]


@dataclass(frozen=True, kw_only=True)
class RingAttention:
    """A `Kernel` for tensors that hold this rank's blocks of the tokens. All ranks of the group call it together."""

    ranks: Group
    queries: int  # of all ranks together, as in the mask
    keys: int
    holds_all_keys: bool = False  # as with a cache. Nothing then travels
    mask: Mask
    scale: float | None = None
    dropout: Dropout | None = None
    backend: str = "auto"

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return run_with_autograd(self, query, key, value)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        dtype = accumulation_dtype(query)
        output, lse = (
            query.new_zeros(query.shape, dtype=dtype),
            query.new_full(query.shape[:3], -torch.inf, dtype=dtype),
        )
        for step, keys, values in self._arrivals(self.steps(query.size(1), query.device), key, value):
            for pair in step.pairs:
                part = attention_forward(query[pair.queries], keys[pair.keys], values[pair.keys], **self._options(pair))
                merge(output[pair.queries], lse[pair.queries], *part)
            del keys, values
        return output.to(query.dtype), lse

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """In fp32. The gradients of a step's keys travel back to their rank during the next step."""
        dtype = accumulation_dtype(query)
        grad_query = query.new_zeros(query.shape, dtype=dtype)
        grad_key, grad_value = (key.new_zeros(key.shape, dtype=dtype) for _ in range(2))

        def differentiate(pairs: Sequence[Pair], keys: Tensor, values: Tensor, totals: Sequence[Tensor]) -> None:
            for pair in pairs:
                ours, theirs = pair.queries, pair.keys
                inputs = grad[ours], query[ours], keys[theirs], values[theirs], output[ours], lse[ours]
                own_part, *parts = attention_backward(*inputs, **self._options(pair))
                grad_query[ours].add_(own_part)
                for total, part in zip(totals, parts, strict=True):
                    total[theirs].add_(part)

        steps = self.steps(query.size(1), query.device)
        # The rank's own keys are work for both ends: until the first block arrives, and while the last gradients leave.
        own_pairs, half = steps[0].pairs, (len(steps[0].pairs) + 1) // 2
        arrivals = self._arrivals(steps, key, value)
        next(arrivals)
        differentiate(own_pairs[:half], key, value, (grad_key, grad_value))
        returning: list[Callable[[], None]] = []
        for step, keys, values in arrivals:
            sums = key.new_zeros(step.received, 2, *key.shape[1:], dtype=dtype)
            differentiate(step.pairs, keys, values, sums.unbind(1))
            del keys, values
            returning.append(self._start_return(step, sums, grad_key, grad_value))
            if len(returning) > 1:
                returning.pop(0)()
        differentiate(own_pairs[half:], key, value, (grad_key, grad_value))
        for finish in returning:
            finish()
        return grad_query, grad_key, grad_value

    def steps(self, batch: int, device: torch.device) -> list[Step]:
        """The first is on the rank's own keys. Every layer has the same mask, and so the plan is made once."""
        name = ("ring", self.ranks.rank, self.ranks.size, self.queries, self.keys, self.holds_all_keys, batch)
        if name not in self.mask.plans:
            distances = range(1 if self.holds_all_keys else self.ranks.size)
            self.mask.plans[name] = [self._plan_step(distance, batch, device) for distance in distances]
        return self.mask.plans[name]

    def _plan_step(self, distance: int, batch: int, device: torch.device) -> Step:
        rank, size = self.ranks.rank, self.ranks.size
        source, target = (rank - distance) % size, (rank + distance) % size
        queries = deal_blocks(self.queries, size)
        keys = [[range(self.keys)]] * size if self.holds_all_keys else deal_blocks(self.keys, size)

        def seen_from(query_blocks: Sequence[range], key_block: range) -> list[tuple[slice, range, Mask]]:
            masks = [(place, block, self.mask.block(block, key_block)) for place, block in _places(query_blocks)]
            return [each for each in masks if not tiles.hides_all(each[2], batch, len(each[1]), len(key_block), device)]

        pairs, received = [], 0
        for own_place, key_block in _places(keys[source]):
            if seen := seen_from(queries[rank], key_block):
                place = slice(received, received + len(key_block)) if distance else own_place
                pairs += [Pair(rows, place, mask, (block.start, key_block.start)) for rows, block, mask in seen]
                received += len(key_block)
        sent = [place for place, block in _places(keys[rank]) if distance and seen_from(queries[target], block)]
        return Step(source, target, sent, received if distance else 0, pairs)

    def _options(self, pair: Pair) -> dict[str, Any]:
        dropout = self.dropout and self.dropout.part(*pair.label)
        return {"mask": pair.mask, "scale": self.scale, "dropout": dropout, "backend": self.backend}

    def _arrivals(self, steps: Sequence[Step], key: Tensor, value: Tensor) -> Iterator[tuple[Step, Tensor, Tensor]]:
        """Each step with its keys and values. Those of the next step are on their way by then.

        The caller must let go of a step's keys before it asks for the next, or three ranks' keys are held at once.
        """
        keys, values = key, value
        for step, following in pairwise(steps):
            message = key.new_empty(_count(following.sent), 2, *key.shape[1:])
            for rows, part in zip(following.sent, _parts(message, following.sent), strict=True):
                part[:, 0], part[:, 1] = key[rows], value[rows]
            in_flight = self._start(message, following.target, following.source, following.received)
            yield step, keys, values
            keys, values = functional.wait(in_flight).unbind(1)
        yield steps[-1], keys, values

    def _start_return(self, step: Step, sums: Tensor, grad_key: Tensor, grad_value: Tensor) -> Callable[[], None]:
        """It gives a function that waits for the gradients of this rank's keys, and adds them."""
        in_flight = self._start(sums, step.source, step.target, _count(step.sent))

        def finish() -> None:
            for rows, part in zip(step.sent, _parts(functional.wait(in_flight), step.sent), strict=True):
                grad_key[rows].add_(part[:, 0])
                grad_value[rows].add_(part[:, 1])

        return finish

    def _start(self, message: Tensor, target: int, source: int, tokens: int) -> Tensor:
        """An all-to-all with one partner each way. Unlike a send, gloo can do that with a GPU's tensors."""
        sent, received = [0] * self.ranks.size, [0] * self.ranks.size
        sent[target], received[source] = len(message), tokens
        return functional.all_to_all(message, self.ranks.name, sent, received)


def attention_kernel(ranks: Group, *, queries: int, keys: int, holds_all_keys: bool = False, **options: Any) -> Kernel:
    """Attention for this rank of a context-parallel group, which may be of one rank. `options` are the primitive's."""
    if ranks.size == 1:
        return BoundAttention(**options)
    return RingAttention(ranks=ranks, queries=queries, keys=keys, holds_all_keys=holds_all_keys, **options)


def all_tokens(part: Tensor, ranks: Group, chunks: Sequence[int]) -> Tensor:
    """The group's blocks of a sequence in their true order, for a cache. `chunks` are FPDT's, or the whole length."""
    if ranks.size == 1:
        return part
    cut = Cut.even(chunks, 1, ranks.size)
    return cut.in_order(collectives.gather(part, ranks, cut.lengths))


def _places(blocks: Sequence[range]) -> list[tuple[slice, range]]:
    """Each block, after its place in a tensor that holds these blocks end to end."""
    places = spans([len(block) for block in blocks])
    return [(slice(place.start, place.stop), block) for place, block in zip(places, blocks, strict=True)]


def _count(places: Sequence[slice]) -> int:
    return sum(place.stop - place.start for place in places)


def _parts(message: Tensor, places: Sequence[slice]) -> Sequence[Tensor]:
    return message.split([place.stop - place.start for place in places]) if places else ()

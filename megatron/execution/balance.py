"""The balance loss of a call's expert layers, over all of its real tokens.

The loss needs sums over every chunk and every rank, but a layer sees only some tokens, and may run again in backward.
So each router adds its sums to the call's `Balance`, outside autograd. The loss's backward pass comes first, and leaves
there the gradient of those sums, which each router's backward pass adds to that of its probabilities.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.parallel.group import Group

_Place = tuple[int, int]  # a layer and one of FPDT's chunks


class BalanceGroups(NamedTuple):
    """Sets of tokens that are each to be balanced alone, such as the conversations of a packed row."""

    numbers: Tensor  # [b, s], over the whole sequence: each token's group, counted from 1, or 0 if it is in none
    weight_per_token: float  # the loss is the sum of each group's, times its number of tokens, times this


class BalanceLosses(tuple[Tensor, ...]):
    """One scalar for each expert layer of the model, without --moe-loss-coeff."""

    # [expert layers, the most experts in one]: the real tokens that chose each expert, before any were dropped.
    tokens_per_expert: Tensor


class Balance:
    def __init__(self, config: ModelConfig, groups: int = 1, weight_per_token: float | None = None) -> None:
        """Without `weight_per_token`, the loss is the mean over the tokens."""
        self._config, self._groups, self._weight_per_token = config, groups, weight_per_token
        self._row_of = {layer: row for row, layer in enumerate(config.expert_layers)}
        # [layers, groups, 3, experts]: the probabilities, the choices that the loss counts, and all choices.
        self._sums: Tensor | None = None
        self._seen: set[_Place] = set()
        self._gradients: dict[_Place, Tensor] = {}

    def observe(self, place: _Place, probabilities: Tensor, experts: Tensor, groups: Tensor | None) -> Tensor:
        """Notes a router's [tokens, experts] and [tokens, k]. It gives the probabilities, to be used in their place."""
        if place not in self._seen:
            self._seen.add(place)
            self._add(place[0], probabilities.detach(), experts, groups)
        return _WithBalanceGradient.apply(probabilities, self._gradients, place, groups)

    def _add(self, layer: int, probabilities: Tensor, experts: Tensor, groups: Tensor | None) -> None:
        terms = probabilities.new_zeros(len(probabilities), 3, probabilities.size(1))
        terms[:, 0] = probabilities
        counted = experts if experts.size(1) > 2 else experts[:, :1]  # DeepSpeed's rule
        terms[:, 1].scatter_(1, counted, 1)
        terms[:, 2].scatter_(1, experts, 1)
        if groups is None:
            sums = terms.sum(0)
        else:
            is_member = groups == torch.arange(1, self._groups + 1, device=groups.device)[:, None]
            sums = (is_member.to(terms.dtype) @ terms.flatten(1)).unflatten(1, (3, -1))
        self._all_sums(probabilities)[self._row_of[layer], :, :, : probabilities.size(1)] += sums

    def _all_sums(self, like: Tensor) -> Tensor:
        if self._sums is None:
            shape = len(self._row_of), self._groups, 3, max(self._config.num_experts)
            self._sums = like.new_zeros(shape, dtype=torch.float64)
        return self._sums

    def losses(self, result: Tensor, layers: Iterable[int], ranks: Iterable[Group]) -> BalanceLosses:
        """`result` is that of the call, which has run these layers. `ranks` hold its other tokens and layers."""
        if silent := sorted(self._row_of.keys() & set(layers) - {layer for layer, _ in self._seen}):
            raise UsageError(
                f"the router of layer {silent[0]} has not reported to the balance loss; a layer of your own must call "
                "its experts as self.mlp(hidden, context.tp_lengths, **context.mlp_options)"
            )
        sums = self._all_sums(result)
        for group in ranks:
            sums = group.all_reduce(sums)
        probabilities, counted, chosen = sums.unbind(2)
        shares = counted / counted.sum(2, keepdim=True).clamp(min=1)
        tokens = chosen.sum((1, 2), keepdim=True) / self._config.topk
        weight = 1 / tokens.clamp(min=1) if self._weight_per_token is None else self._weight_per_token
        slopes = shares * weight  # of each layer's loss in its sums of probabilities
        if len(self._config.num_experts) == 1:
            slopes *= self._config.num_experts[0]
        else:
            for layer, row in self._row_of.items():
                slopes[row] *= self._config.experts_in(layer)
        values = (slopes * probabilities).sum((1, 2)).to(torch.promote_types(result.dtype, torch.float32))
        rows = {place: self._row_of[place[0]] for place in self._seen}
        losses = BalanceLosses(_Losses.apply(result, values, slopes, rows, self._gradients).unbind())
        losses.tokens_per_expert = chosen.sum(1)
        return losses


class _Losses(torch.autograd.Function):
    """It takes the call's result, which makes autograd run it before any of the layers."""

    @staticmethod
    def forward(
        ctx: Any, result: Tensor, values: Tensor, slopes: Tensor, rows: dict[_Place, int], target: dict[_Place, Tensor]
    ) -> Tensor:
        ctx.slopes, ctx.rows, ctx.target = slopes, rows, target
        return values.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        gradients = (ctx.slopes * grad[:, None, None]).to(grad.dtype)
        gradients = torch.nn.functional.pad(gradients, (0, 0, 1, 0))  # for the tokens that are in no group
        ctx.target.update({place: gradients[row] for place, row in ctx.rows.items()})
        return None, None, None, None, None


class _WithBalanceGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, probabilities: Tensor, source: dict[_Place, Tensor], place: _Place, groups: Tensor | None
    ) -> Tensor:
        ctx.source, ctx.place, ctx.groups = source, place, groups
        return probabilities.view_as(probabilities)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        by_group = ctx.source.pop(ctx.place, None)  # there is none if the balance loss is no part of this pass
        if by_group is not None:
            grad = grad + by_group[1 if ctx.groups is None else ctx.groups, : grad.size(1)]
        return grad, None, None, None


class Routing(NamedTuple):
    """What a router must know about a call, beside its hidden states."""

    groups: Tensor | None = None  # [the router's tokens, b], as `BalanceGroups` numbers them. None: all are in group 1
    seed: int | None = None  # for a sampled expert and for the tokens that are dropped
    balance: Balance | None = None  # None in a call that returns a cache and no balance loss
    chunk: int = 0

    def of_chunk(self, index: int, tokens: range) -> "Routing":
        return self._replace(
            chunk=index, groups=None if self.groups is None else self.groups[tokens.start : tokens.stop]
        )

"""Sorts copies of the tokens by expert, and sums the experts' results for each token.

A route is one of a token's k choices. Every sum reads its terms in a fixed order, so results repeat on a GPU.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.kernels.grouped import Groups


class Routes:
    """`experts` is [tokens, k]. Routes to expert number `count`, which does not exist, lie after the last group."""

    def __init__(self, experts: Tensor, count: int) -> None:
        in_order, self.route_of_row = experts.flatten().sort(stable=True)
        numbers = torch.arange(max(count, len(in_order)), device=experts.device)
        self.groups = Groups(torch.searchsorted(in_order, numbers[:count], right=True, out_int32=True))
        self.token_of_row = self.route_of_row // experts.size(1)
        rows = torch.empty_like(self.route_of_row).scatter_(0, self.route_of_row, numbers[: len(in_order)])
        self.rows_of_token = rows.view(experts.shape)

    def dispatch(self, tokens: Tensor) -> Tensor:
        """[tokens, h] to one row for each route, sorted by expert."""
        return _Dispatch.apply(tokens, self)

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        """The sum of each token's rows, by weights of [tokens, k]."""
        return _Combine.apply(rows, weights.to(rows.dtype), self)

    def sum_by_token(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        if not len(rows):
            return rows.clone()
        return F.embedding_bag(self.rows_of_token, rows, mode="sum", per_sample_weights=weights)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, routes: Routes) -> Tensor:
        ctx.routes = routes
        return tokens.index_select(0, routes.token_of_row)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.routes.sum_by_token(grad.detach()), None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, routes: Routes) -> Tensor:
        ctx.routes = routes
        ctx.save_for_backward(rows, weights)
        return routes.sum_by_token(rows.detach(), weights.detach())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (rows, weights), routes = ctx.saved_tensors, ctx.routes
        by_row = grad.index_select(0, routes.token_of_row)
        grad_weights = torch.linalg.vecdot(by_row, rows)[routes.rows_of_token]
        return by_row.mul_(weights.flatten()[routes.route_of_row, None]), grad_weights, None

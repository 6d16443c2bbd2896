"""Chooses each token's experts, and their weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.config import ModelConfig
from megatron.execution.balance import Routing
from megatron.kernels.backends.base import accumulation_dtype
from megatron.kernels.dropout import derive_seed, seeded
from megatron.parallel.initialization import Initializer, constant
from megatron.parallel.layers import Lengths, replicated
from megatron.parallel.mesh import Mesh
from megatron.parallel.slices import Layout, Slice, SlicedModule


class Scores(SlicedModule):
    """A few numbers for each token, computed in fp32. Every rank holds the whole weight."""

    def __init__(
        self, config: ModelConfig, mesh: Mesh, name: str, count: int, initializer: Initializer, bias: bool = False
    ) -> None:
        super().__init__()
        self.group, dtype = mesh.tp_group, config.params_dtype
        weights = Layout([Slice.whole(f"{name}.weight", count, config.hidden_size)], sharded=False)
        biases = Layout([Slice.whole(f"{name}.bias", count)], sharded=False)
        self.weight = self.new_parameter("weight", weights, initializer.normal(weights, config.init_method_std, dtype))
        self.bias = self.new_parameter("bias", biases, constant(biases, 0, dtype)) if bias else None

    def forward(self, hidden: Tensor, lengths: Lengths = None) -> Tensor:
        scores = _WideProduct.apply(hidden, replicated(self.weight, self.group, lengths))
        return scores if self.bias is None else scores + replicated(self.bias, self.group, lengths)


class _WideProduct(torch.autograd.Function):
    """It keeps its inputs as they are, where autograd would keep fp32 copies."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(hidden if ctx.needs_input_grad[1] else None, weight)
        dtype = accumulation_dtype(hidden)
        with torch.autocast(hidden.device.type, enabled=False):
            return hidden.to(dtype) @ weight.to(dtype).T

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        hidden, weight = ctx.saved_tensors
        grad_hidden = grad @ weight.to(grad.dtype) if ctx.needs_input_grad[0] else None
        grad_weight = None if hidden is None else grad.flatten(0, -2).T @ hidden.flatten(0, -2).to(grad.dtype)
        return grad_hidden, grad_weight


class Choices(NamedTuple):
    """Each is [tokens, k], with the best expert first."""

    experts: Tensor
    weights: Tensor
    is_kept: Tensor | None  # None without a capacity limit. A dropped choice weighs 0


def choose_experts(logits: Tensor, config: ModelConfig, layer: int, routing: Routing, trains: bool) -> Choices:
    """`logits` is [tokens, experts], with the tokens in the order of a flattened [s, b]."""
    groups = None if routing.groups is None else routing.groups.flatten()
    probabilities, is_kept = logits.softmax(1), None
    experts = logits.detach().topk(config.topk).indices
    if is_random(config):
        seed = int(torch.randint(2**62, (), device="cpu")) if routing.seed is None else routing.seed
        with seeded(derive_seed(seed, layer, routing.chunk), logits.device):
            if config.samples_second_expert:
                experts = _with_drawn_second(logits.detach(), experts[:, :1])
            if config.moe_token_dropping:
                factor = config.moe_train_capacity_factor if trains else config.moe_eval_capacity_factor
                is_kept = _within_capacity(experts, probabilities.detach(), groups, factor, config.moe_min_capacity)
    if routing.balance is not None:
        with torch.autocast(logits.device.type, enabled=False):
            probabilities = routing.balance.observe((layer, routing.chunk), probabilities, experts, groups)

    weights = probabilities.gather(1, experts)
    if is_kept is not None:
        weights = weights * is_kept
    if config.renormalizes_experts:
        total = weights.sum(1, keepdim=True)  # which is 0 only if all of a token's choices are dropped
        weights = weights / (total if is_kept is None else total.clamp(min=torch.finfo(torch.float32).eps))
    return Choices(experts, weights, is_kept)


def is_random(config: ModelConfig) -> bool:
    """Whether the choices depend on a seed, or on which tokens a rank holds."""
    return config.moe_token_dropping or config.samples_second_expert


def _with_drawn_second(logits: Tensor, first: Tensor) -> Tensor:
    """The best logit after Gumbel noise is a draw by the probabilities."""
    noisy = logits - torch.empty_like(logits).exponential_().log()
    return torch.cat([first, noisy.scatter_(1, first, -torch.inf).argmax(1, keepdim=True)], 1)


def _within_capacity(
    experts: Tensor, probabilities: Tensor, groups: Tensor | None, factor: float, least: int
) -> Tensor:
    """DeepSpeed's rule. With one choice, a full expert keeps a random subset of its tokens. With two, it keeps first
    choices before second ones, and early tokens before late ones. With more, it keeps the likeliest.
    Padding takes no room and adds none.
    """
    count = probabilities.size(1)
    is_real = experts.new_ones(len(experts), dtype=torch.bool) if groups is None else groups != 0
    even_share = (is_real.sum(dtype=torch.float64) / count).float()  # DeepSpeed multiplies in fp32 before it rounds up
    capacity = (even_share * (factor * experts.size(1))).ceil().clamp(min=least)
    queue = experts.where(is_real[:, None], count).T.flatten()
    places = torch.arange(len(queue), device=queue.device)
    if experts.size(1) == 1:
        turns = torch.randperm(len(queue), device=queue.device)
    elif experts.size(1) == 2:
        turns = places
    else:
        turns = probabilities.gather(1, experts).T.flatten().argsort(descending=True, stable=True)
    in_order, order = queue[turns].sort(stable=True)
    fits = (places - torch.searchsorted(in_order, in_order) < capacity) & (in_order < count)
    return torch.empty_like(fits).scatter_(0, turns[order], fits).view(experts.size(1), len(experts)).T

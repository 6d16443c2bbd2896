"""A mixture of experts, in the place of a layer's MLP."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.execution.balance import Routing
from megatron.kernels.routes import Routes
from megatron.model.mlp import ParallelMLP, activation_of
from megatron.model.router import Scores, choose_experts
from megatron.parallel.adapters import Dropouts
from megatron.parallel.experts import Experts
from megatron.parallel.initialization import Initializer
from megatron.parallel.layers import Lengths, autocast, enter, leave
from megatron.parallel.mesh import Mesh


class ExpertMLP(nn.Module):
    def __init__(self, config: ModelConfig, mesh: Mesh, layer_index: int, initializer: Initializer | None) -> None:
        super().__init__()
        self.config, self.mesh, self.layer_index = config, mesh, layer_index
        self.count, name = config.experts_in(layer_index), f"layers.{layer_index}"
        initializer = initializer or Initializer.default(mesh)
        self.router = Scores(config, mesh, f"{name}.mlp.router", self.count, initializer)
        self.experts = Experts(config, mesh, f"{name}.mlp.experts", self.count, activation_of(config), initializer)
        self.shared_expert = self.shared_expert_gate = self.residual_mix = None
        if config.shared_expert_width:
            shared = replace(config, ffn_hidden_size=config.shared_expert_width)
            self.shared_expert = ParallelMLP(shared, mesh, f"{name}.shared_expert.mlp", initializer)
        if config.moe_shared_expert_gate:
            self.shared_expert_gate = Scores(config, mesh, f"{name}.shared_expert.scale", 1, initializer)
        if config.mlp_type == "residual":
            self.residual_mix = Scores(config, mesh, f"{name}.shared_expert.mix", 2, initializer, bias=True)

    def forward(
        self, hidden: Tensor, lengths: Lengths = None, routing: Routing | None = None, **adapter_options: Dropouts
    ) -> Tensor:
        # The experts' shapes depend on the tokens, so they stay out of a compiled graph.
        run = torch.compiler.disable(self._routed) if torch.compiler.is_compiling() else self._routed
        routed = run(hidden, lengths, routing or Routing())
        if self.shared_expert is None:
            return routed
        shared = self.shared_expert(hidden, lengths, **adapter_options)
        if self.residual_mix is not None:
            for_routed, for_shared = self.residual_mix(hidden, lengths).softmax(2).to(routed.dtype).split(1, 2)
            return for_routed * routed + for_shared * shared
        if self.shared_expert_gate is not None:
            shared = shared * self.shared_expert_gate(hidden, lengths).sigmoid().to(shared.dtype)
        return routed + shared

    def _routed(self, hidden: Tensor, lengths: Lengths, routing: Routing) -> Tensor:
        """A TP rank routes the tokens that it holds. Then each takes all ranks' tokens, for its part of the experts."""
        group, shape = self.mesh.tp_group, (*hidden.shape[:2], self.config.topk)
        logits = self.router(hidden, lengths).flatten(0, 1)
        experts, weights, is_kept = choose_experts(logits, self.config, self.layer_index, routing, self.training)
        if is_kept is not None and self.mesh.ep > 1:
            experts = experts.where(is_kept, self.count)  # so that dropped tokens are not sent
        if lengths:
            experts = group.all_gather(experts.view(shape), lengths).flatten(0, 1)
        weights, tokens = enter(weights.view(shape), group, lengths), enter(autocast(hidden), group, lengths)

        routes = Routes(experts, self.count)
        rows = self.experts(routes.dispatch(tokens.flatten(0, 1)), routes.groups)
        return leave(routes.combine(rows, weights.flatten(0, 1)).view(tokens.shape), group, lengths)


def with_experts(config: ModelConfig, num_experts: int | Sequence[int]) -> ModelConfig:
    """The config, with the `num_experts` argument of a Megatron-DeepSpeed class in it, if that asks for any."""
    counts = (num_experts,) if isinstance(num_experts, int) else tuple(num_experts or (1,))
    return config if set(counts) == {1} else replace(config, num_experts=counts)

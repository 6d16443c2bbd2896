"""A batch's balance loss: its term in each micro-batch's objective, and its figures for the log."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.execution.balance import BalanceLosses
from megatron.model import GPTModel
from megatron.parallel import Mesh, launch

MOE_LOSS, EXPERT_LOAD = "moe loss", "expert load"


class BatchBalance:
    """It reads the balance losses from the models' results, so a task need not pass them on."""

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        self._config, self._mesh = config, mesh
        self._terms: list[Tensor] = []
        self._figures: list[Tensor] = []

    @contextmanager
    def watching(self, stages: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for module in stages.modules() if self._config.has_experts else ():
                if isinstance(module, GPTModel):
                    stack.enter_context(module.register_forward_hook(self._keep, prepend=True))
            yield

    def _keep(self, model: nn.Module, inputs: Any, output: tuple[Tensor, Any]) -> None:
        if isinstance(losses := output[1], BalanceLosses):
            term = self._config.moe_loss_coeff * torch.stack(losses).sum()
            self._terms.append(term)
            self._figures.append(torch.cat([term.detach().double()[None], losses.tokens_per_expert.flatten()]))

    def take_terms(self) -> list[Tensor]:
        """Of the calls since the last time. Each pipeline stage has those of its own layers."""
        terms, self._terms = self._terms, []
        return terms

    def figures(self, micro_batches: int) -> dict[str, Tensor]:
        """The mean loss, and how many times an even share of its layer's tokens the busiest expert got."""
        config, mesh = self._config, self._mesh
        if not config.has_experts:
            return {}
        size = 1 + len(config.expert_layers) * max(config.num_experts)
        sums = sum(self._figures, torch.zeros(size, dtype=torch.float64, device=launch.local_device()))
        sums = mesh.dp_group.all_reduce(mesh.pp_group.all_reduce(sums))
        by_layer = zip(sums[1:].view(len(config.expert_layers), -1), config.expert_layers, strict=True)
        counts = torch.stack([tokens * config.experts_in(layer) for tokens, layer in by_layer])
        totals = sums[1:].view(len(counts), -1).sum(1).clamp(min=1)
        return {MOE_LOSS: sums[0] / (micro_batches * mesh.dp), EXPERT_LOAD: (counts.amax(1) / totals).max()}


def layout_warnings(config: ModelConfig) -> list[str]:
    """For the start of a run."""
    warnings = []
    if config.has_experts and config.moe_token_dropping:
        warnings.append(
            "a full expert drops tokens, so the result depends on the layout, as with dropout; "
            "--disable-moe-token-dropping turns that off"
        )
    if config.has_experts and config.samples_second_expert:
        warnings.append(
            "each token's second expert is drawn at random, so the result depends on the layout, as with dropout; "
            "--disable-moe-top2-2nd-expert-sampling turns that off"
        )
    return warnings

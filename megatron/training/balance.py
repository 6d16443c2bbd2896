"""A batch's balance loss: its term in each micro-batch's objective, and its figures for the log."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from megatron.config import ModelConfig, flag
from megatron.config.experts import CAPACITY_FIELDS, RoutingConfig
from megatron.errors import UsageError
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

    def _keep(self, model: nn.Module, inputs: Any, output: Any) -> None:
        results = output if isinstance(output, tuple | list) else ()  # a subclass may return anything
        for losses in (each for each in results if isinstance(each, BalanceLosses)):
            term = self._config.moe_loss_coeff * torch.stack(losses).sum()
            self._terms.append(term)
            self._figures.append(torch.cat([term.detach().double()[None], losses.tokens_per_expert.flatten()]))

    def added_to(self, loss: Tensor, is_included: bool) -> Tensor:
        """With the terms of the calls since the last time. Each pipeline stage has those of its own layers."""
        terms, self._terms = self._terms, []
        if is_included:
            return loss
        if not terms and self._config.has_experts and self._config.moe_loss_coeff:
            raise UsageError(
                "the model gave no balance loss for its experts; call it as model(...) and not as model.forward(...), "
                "let a subclass of GPTModel return both of its results, or set --moe-loss-coeff 0"
            )
        return sum(terms, loss)

    def sums(self) -> Tensor:
        """Over this rank's micro-batches and layers: the loss, and then each expert's tokens. Empty without experts."""
        config = self._config
        size = 1 + len(config.expert_layers) * max(config.num_experts) if config.has_experts else 0
        return sum(self._figures, torch.zeros(size, dtype=torch.float64, device=launch.local_device()))

    def figures(self, sums: Tensor, micro_batches: int) -> dict[str, float]:
        """The mean loss, and how many times an even share of its layer's tokens the busiest expert got.

        `sums` are all data-parallel ranks'. Call it after the step, which the first stage cannot reach before the last.
        """
        config, stages = self._config, self._mesh.pp_group
        if not config.has_experts:
            return {}
        sums = torch.stack(stages.gather_objects(sums)).sum(0)
        by_layer = zip(config.expert_layers, sums[1:].view(len(config.expert_layers), -1), strict=True)
        loads = [config.experts_in(layer) * tokens.max() / tokens.sum().clamp(min=1) for layer, tokens in by_layer]
        return {MOE_LOSS: float(sums[0]) / (micro_batches * self._mesh.dp), EXPERT_LOAD: float(max(loads))}


def layout_warnings(config: ModelConfig) -> list[str]:
    """For the start of a run."""
    warnings = []
    if config.has_experts and config.moe_token_dropping:
        warnings.append(
            "a full expert drops tokens, so the result depends on the layout, as with dropout; "
            "--disable-moe-token-dropping turns that off"
        )
    capacity = {name: getattr(config, name) for name in CAPACITY_FIELDS}
    changed = [flag(name) for name, value in capacity.items() if value != getattr(RoutingConfig, name)]
    if config.has_experts and changed and not config.moe_token_dropping:
        warnings.append(f"no token is dropped, so there is no capacity for {' and '.join(changed)} to set")
    if config.has_experts and config.samples_second_expert:
        warnings.append(
            "each token's second expert is drawn at random, so the result depends on the layout, as with dropout; "
            "--disable-moe-top2-2nd-expert-sampling turns that off"
        )
    return warnings

"""The feed-forward block."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.kernels.elementwise import geglu, swiglu
from megatron.parallel.adapters import Dropouts
from megatron.parallel.group import even_lengths, spans
from megatron.parallel.initialization import Initializer
from megatron.parallel.layers import ColumnParallelLinear, Lengths, RowParallelLinear
from megatron.parallel.mesh import Mesh


def activation_of(config: ModelConfig) -> Callable[[Tensor], Tensor]:
    activations: dict[str, Callable[[Tensor], Tensor]] = {
        "gelu": F.gelu,
        "gelu_tanh": partial(F.gelu, approximate="tanh"),
        "geglu": geglu,
        "geglu_tanh": partial(geglu, approximate="tanh"),
        "swiglu": partial(swiglu, fused_kernels=config.fused_kernels),
    }
    return activations[config.activation]


class ParallelMLP(nn.Module):
    def __init__(self, config: ModelConfig, mesh: Mesh, name: str, initializer: Initializer | None = None) -> None:
        super().__init__()
        width = config.ffn_hidden_size
        if width < mesh.tp:
            raise UsageError(f"--ffn-hidden-size {width} cannot be split over {mesh.tp} tensor-parallel ranks")
        own = spans(even_lengths(width, mesh.tp))[mesh.tp_rank]
        projections = ["gate", "up"] if config.is_gated else ["up"]
        outputs = {f"{name}.{projection}": (width, own) for projection in projections}
        self.dense_h_to_4h = ColumnParallelLinear(config, mesh, outputs, config.add_bias_linear, initializer)
        self.dense_4h_to_h = RowParallelLinear(config, mesh, f"{name}.down", width, own, initializer)
        self.activation = activation_of(config)
        self.recomputes = config.recompute_granularity == "selective" and not config.chunk_size

    def forward(self, hidden: Tensor, lengths: Lengths = None, **adapter_options: Dropouts) -> Tensor:
        features = self.dense_h_to_4h(hidden, lengths, **adapter_options)
        if self.recomputes and torch.is_grad_enabled():
            # Recomputation stops once the projection has its input, so only the activation runs again.
            return checkpoint(self._project, features, lengths, adapter_options, use_reentrant=False)
        return self._project(features, lengths, adapter_options)

    def _project(self, features: Tensor, lengths: Lengths, adapter_options: dict[str, Dropouts]) -> Tensor:
        return self.dense_4h_to_h(self.activation(features), lengths, **adapter_options)

"""LayerNorm and RMSNorm."""

import torch.nn.functional as F
from torch import Tensor

from megatron.config import ModelConfig
from megatron.kernels.elementwise import rms_norm
from megatron.parallel.layers import Lengths, replicated
from megatron.parallel.mesh import Mesh
from megatron.parallel.slices import Layout, Slice, SlicedModule, constant


class Norm(SlicedModule):
    def __init__(self, config: ModelConfig, mesh: Mesh, name: str) -> None:
        super().__init__()
        self.group, self.shape, self.epsilon = mesh.tp_group, (config.hidden_size,), config.layernorm_epsilon

        def parameter(kind: str, value: float) -> Tensor:
            layout = Layout([Slice.whole(f"{name}.{kind}", config.hidden_size)], sharded=False)
            return self.new_parameter(kind, layout, constant(value), config.params_dtype)

        self.weight = parameter("weight", 1)
        self.bias = parameter("bias", 0) if config.normalization == "layernorm" else None

    def forward(self, hidden: Tensor, lengths: Lengths = None) -> Tensor:
        weight = replicated(self.weight, self.group, lengths)
        if self.bias is None:
            return rms_norm(hidden, weight, self.epsilon)
        return F.layer_norm(hidden, self.shape, weight, replicated(self.bias, self.group, lengths), self.epsilon)

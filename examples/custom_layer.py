"""A layer with an attention variant and a parameter of its own, trained under TP, Ulysses and FPDT at once.

torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 4 examples/custom_layer.py
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.model import Context, GPTModel, ParallelAttention, ParallelTransformerLayer
from megatron.parallel import Mesh


class ScaledQueryAttention(ParallelAttention):
    """Each head learns a scale for its queries, and so how sharply it attends."""

    def __init__(self, config: ModelConfig, layer_number: int, **options: Any) -> None:
        super().__init__(config, layer_number, **options)
        self.query_scale = nn.Parameter(torch.linspace(0.5, 2, config.num_attention_heads))

    def before_attention(self, hidden: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = super().before_attention(hidden, context)  # [s, b, this rank's heads, d]
        # Each TP rank uses only its own heads' scales, so `shared` sums the ranks' gradients.
        scale = self.mesh.shared(self.query_scale, self.config)[self.local_heads]
        return query * scale[:, None], key, value


class GatedLayer(ParallelTransformerLayer):
    """Each feature learns how much of the layer's update it takes."""

    def __init__(self, config: ModelConfig, layer_number: int, **options: Any) -> None:
        super().__init__(config, layer_number, **options)
        self.self_attention = ScaledQueryAttention(config, layer_number, **options)
        self.gate = nn.Parameter(torch.zeros(config.hidden_size))

    def after_attention(self, hidden: Tensor, attended: Tensor, context: Context) -> Tensor:
        output = super().after_attention(hidden, attended, context)
        return hidden + self.gate.sigmoid() * (output - hidden)


def train(config: ModelConfig, mesh: Mesh) -> dict[str, Tensor]:
    """The losses of five steps, and what the first layer's own parameters have learned."""
    torch.manual_seed(0)
    model = GPTModel(config, mesh=mesh, layer_class=GatedLayer).to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    text = torch.randint(100, (2, 31), generator=torch.Generator().manual_seed(0))
    ids = mesh.split(text[:, :-1], dim=1, config=config)
    labels = mesh.split(text[:, 1:], dim=1, config=config)

    losses = []
    for _ in range(5):
        loss, _ = model(ids, labels=labels, loss_mask=torch.ones(2, 30))
        loss.backward()
        mesh.reduce_gradients(model)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    layer = model.encoder.layers[0].state_dict()
    return {"loss": torch.stack(losses), "query_scale": layer["self_attention.query_scale"], "gate": layer["gate"]}


def main() -> None:
    config = ModelConfig(
        num_layers=2,
        hidden_size=48,
        num_attention_heads=6,
        vocab_size=100,
        use_rotary_position_embeddings=True,
        init_method_std=0.2,
        attention_dropout=0,
        hidden_dropout=0,
    )
    chunked = replace(config, ds_sequence_parallel_fpdt=True, ds_sequence_parallel_fpdt_chunk_size=8)
    split = train(chunked, Mesh(tp=2, sp=2))
    alone = train(config, Mesh.single())
    if torch.distributed.get_rank() == 0:
        for name in alone:
            print(f"{name}\n  one process:          {alone[name][:6]}\n  TP, Ulysses and FPDT: {split[name][:6]}")
    torch.testing.assert_close(split, alone, rtol=1e-5, atol=1e-5)


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()

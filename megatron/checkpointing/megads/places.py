"""Where Megatron-DeepSpeed keeps each logical tensor within one TP rank's weights."""

import re
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.parallel.slices import Slice

LAYOUTS = {
    "interleaved": "each K/V head's queries, key and value in turn",
    "concatenated": "all queries, then all keys, then all values",
    "by-channel": "query, key and value in turn for each channel",
}
SEPARATE = "separate"  # a `query` tensor and a `key_value` tensor, which the keys themselves show
_QKV = ("attention.query", "attention.key", "attention.value")
_MLP_INPUTS = ("mlp.gate", "mlp.up")
_MODULES = {
    "word_embeddings": "word_embeddings",
    "position_embeddings": "position_embeddings",
    "output_layer": "output_layer",
    "final_norm": "final_layernorm",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **dict.fromkeys(_QKV, "self_attention.query_key_value"),
    "attention.output": "self_attention.dense",
    **dict.fromkeys(_MLP_INPUTS, "mlp.dense_h_to_4h"),
    "mlp.down": "mlp.dense_4h_to_h",
    "mlp.router": "mlp.deepspeed_moe.gate.wg",
    "shared_expert.mix": "mlp.coefficient",
}
_EXPERT_MODULE = re.compile(r"(?:mlp\.experts\.(\d+)|shared_expert\.mlp)\.(gate|up|down)")


class Expert(NamedTuple):
    layer: int
    number: int


class Place(NamedTuple):
    """The same on every TP rank. Along the slice's `dim`, rank r holds the r-th run of `len(rows)` of the tensor."""

    key: str
    shape: tuple[int, ...]  # of the stored tensor
    rows: Tensor  # where they lie in it
    sharded: bool
    expert: Expert | None = None  # whose files hold it


class Sharding(NamedTuple):
    config: ModelConfig
    tp: int
    layout: str
    padded_vocab_size: int
    splits_positions: bool = False  # as --sequence-parallel does
    splits_experts: bool = True  # as --enable-expert-tensor-parallelism does, and the residual MLP with them

    def check(self) -> None:
        for name in ("num_attention_heads", "num_key_value_heads", "ffn_hidden_size"):
            if getattr(self.config, name) % self.tp:
                raise UsageError(
                    f"Megatron-DeepSpeed cannot split {name} {getattr(self.config, name)} over {self.tp} "
                    "tensor-parallel ranks; choose a size that divides it"
                )
        if self.layout == "by-channel" and self.config.num_key_value_heads != self.config.num_attention_heads:
            raise UsageError("the by-channel QKV layout has no grouped heads; use interleaved or concatenated")

    def place(self, part: Slice) -> Place:
        layer, module, kind = part.address
        found = _EXPERT_MODULE.fullmatch(module)
        if not found or layer is None:
            return self._dense_place(part)
        # Each is an MLP under another name.
        number, linear = found.groups()
        sharding = self if self.splits_experts else self._replace(tp=1)
        place = sharding._dense_place(replace(part, name=f"layers.{layer}.mlp.{linear}.{kind}"))
        owner = "mlp" if number is None else f"deepspeed_moe.experts.deepspeed_experts.{number}"
        return place._replace(
            key=place.key.replace(".mlp.", f".mlp.{owner}."),
            sharded=place.sharded and self.splits_experts,
            expert=None if number is None else Expert(layer, int(number)),
        )

    def _dense_place(self, part: Slice) -> Place:
        layer, module, kind = part.address
        if module not in _MODULES:
            raise UsageError(f"Megatron-DeepSpeed has no place for the tensor {part.name}; use --to native")
        name, total = _MODULES[module], part.shape[part.dim]
        sharded = module in (*_QKV, *_MLP_INPUTS) or part.dim == 1
        if module in ("word_embeddings", "output_layer"):
            total, sharded = self.padded_vocab_size, True
        elif module == "position_embeddings" and self.splits_positions:
            name, sharded = f"{name}.local_embeddings", True
        length = total // self.tp if sharded else total
        rows = torch.arange(length, device="cpu")
        if module == "attention.query" and self.layout == SEPARATE:
            name = "self_attention.query"
        elif module in _QKV:
            if self.layout == SEPARATE:
                name = "self_attention.key_value"
            fused = self._fused_rows()
            length, rows = sum(map(len, fused)), fused[_QKV.index(module)]
        elif module in _MLP_INPUTS and self.config.swiglu:
            if module == "mlp.up":  # it follows the gate
                rows = rows + length
            length *= 2
        shape = (*part.shape[: part.dim], length, *part.shape[part.dim + 1 :])
        return Place(f"{name}.{kind}" if layer is None else f"layers.{layer}.{name}.{kind}", shape, rows, sharded)

    def _fused_rows(self) -> list[Tensor]:
        """The rows of q, of k and of v."""
        groups, size = self.config.num_key_value_heads // self.tp, self.config.kv_channels
        queries = 0 if self.layout == SEPARATE else self.config.num_attention_heads // self.config.num_key_value_heads
        rows = torch.arange(groups * (queries + 2) * size, device="cpu")
        if self.layout == "concatenated":
            return list(rows.split([groups * queries * size, groups * size, groups * size]))
        if self.layout == "by-channel":
            return list(rows.view(-1, 3).T)
        return [part.flatten() for part in rows.view(groups, -1).split([queries * size, size, size], dim=1)]

"""Where Megatron-DeepSpeed keeps each logical tensor within one TP rank's weights."""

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
_MODULES = {
    "final_norm": "final_layernorm",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **dict.fromkeys(_QKV, "self_attention.query_key_value"),
    "attention.output": "self_attention.dense",
    **dict.fromkeys(("mlp.gate", "mlp.up"), "mlp.dense_h_to_4h"),
    "mlp.down": "mlp.dense_4h_to_h",
}


class Place(NamedTuple):
    """The same on every TP rank. Along the slice's `dim`, rank r holds the r-th run of `len(rows)` of the tensor."""

    key: str
    shape: tuple[int, ...]  # of the stored tensor
    rows: Tensor  # where they lie in it
    sharded: bool


class Sharding(NamedTuple):
    config: ModelConfig
    tp: int
    layout: str
    padded_vocab_size: int
    splits_positions: bool = False  # as --sequence-parallel does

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
        name, total, sharded = _MODULES.get(module, module), part.shape[part.dim], True
        if module in ("word_embeddings", "output_layer"):
            total = self.padded_vocab_size
        elif module == "position_embeddings" and self.splits_positions:
            name += ".local_embeddings"
        elif module not in (*_QKV, "mlp.gate", "mlp.up"):
            sharded = part.dim == 1
        length = total // self.tp if sharded else total
        rows = torch.arange(length, device="cpu")
        if module in _QKV and self.layout == SEPARATE and module == _QKV[0]:
            name = "self_attention.query"
        elif module in _QKV:
            name = "self_attention.key_value" if self.layout == SEPARATE else name
            parts = self._fused_rows()
            length, rows = sum(map(len, parts)), parts[_QKV.index(module)]
        elif module in ("mlp.gate", "mlp.up") and self.config.swiglu:
            length, rows = 2 * length, rows + length * (module == "mlp.up")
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

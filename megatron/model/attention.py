"""Self-attention: projections around the attention primitive."""

from typing import Any

import torch
from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.kernels import attention
from megatron.model import cache
from megatron.model.cache import Past
from megatron.model.context import Call, Context
from megatron.model.unsupported import refuse
from megatron.parallel.layers import RowParallelLinear
from megatron.parallel.mesh import Mesh
from megatron.parallel.projection import QueryKeyValue
from megatron.parallel.ulysses import Ulysses


class ParallelAttention(nn.Module):
    def __init__(
        self,
        config: ModelConfig,
        layer_number: int = 1,
        attention_type: Any = None,
        attn_mask_type: Any = None,
        *,
        mesh: Mesh | None = None,
    ) -> None:
        super().__init__()
        refuse(attention_type=attention_type, attn_mask_type=attn_mask_type)
        self.config, self.mesh, self.layer_number = config, mesh or Mesh.default(), layer_number
        name, size = f"layers.{layer_number - 1}.attention", config.kv_channels
        self.query_key_value = QueryKeyValue(config, self.mesh, name)
        heads = self.query_key_value.heads
        columns = range(heads.queries.start * size, heads.queries.stop * size)
        self.dense = RowParallelLinear(config, self.mesh, f"{name}.output", config.num_attention_heads * size, columns)
        self.ulysses = Ulysses(self.mesh.sp_group, heads)
        self.runs = self.ulysses.own.uniform_runs()

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        encoder_output: None = None,
        inference_params: Any = None,
        rotary_pos_emb: Any = None,
        *,
        position_ids: Tensor | None = None,
        layer_past: Past | None = None,
        get_present: bool = False,
        get_key_value: bool = False,
        context: Context | None = None,
    ) -> tuple[Tensor, Past]:
        """[s, b, h] to the output, bias added, and the cache or `()`."""
        refuse(encoder_output=encoder_output)
        if context is None:
            wants_cache = get_present or get_key_value
            call = Call(attention_mask, position_ids, layer_past, wants_cache, inference_params, rotary_pos_emb)
            context = Context.for_hidden(self, call, hidden_states)

        query, key, value = self.query_key_value(hidden_states, context.tp_lengths)  # [our tokens, b, heads, d]
        if context.rotation:
            query, key = context.rotation(query), context.rotation(key)
        query, key, value = self.ulysses.scatter_heads(query, key, value, context.sp_lengths)  # [s, b, our heads, d]
        known = self._remember(key, value, layer_past, context)
        output = self.ulysses.gather_heads(self._attend(query, *known, context), context.sp_lengths)
        return self.dense(output.flatten(2), context.tp_lengths), known if context.get_present else ()

    def _remember(self, key: Tensor, value: Tensor, past: Past | None, context: Context) -> tuple[Tensor, Tensor]:
        """The keys and values of all tokens so far."""
        if context.inference_params is not None:
            return cache.store(context.inference_params, self.layer_number, key, value)
        if past is not None or context.get_present:
            return cache.extend(past, key, value, self.config)
        return key, value

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        """One call, unless Ulysses has cut through a K/V group: then one for each group size."""
        if len(self.runs) == 1:
            return self._attend_heads(self.ulysses.own.queries, query, key, value, context)
        queries, key_values = zip(*self.runs, strict=True)
        heads, outputs = self.ulysses.own.queries, []
        for run in zip(query.split(queries, 2), key.split(key_values, 2), value.split(key_values, 2), strict=True):
            outputs.append(self._attend_heads(heads[: run[0].size(2)], *run, context))
            heads = heads[run[0].size(2) :]
        return torch.cat(outputs, dim=2)

    def _attend_heads(self, heads: range, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        dropout = context.attention_dropout(self.layer_number, "scores", heads.start)
        return attention(query, key, value, context.mask.for_heads(heads), dropout=dropout)

"""Self-attention: projections around the attention primitive."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.kernels.elementwise import rotate_both
from megatron.model import cache
from megatron.model.cache import Past
from megatron.model.chunked import run_in_chunks
from megatron.model.context import Call, Context
from megatron.model.core_config import admitted
from megatron.model.unsupported import refuse
from megatron.parallel.heads import Run
from megatron.parallel.layers import RowParallelLinear
from megatron.parallel.mesh import Mesh
from megatron.parallel.projection import QueryKeyValue
from megatron.parallel.sequence.ulysses import Ulysses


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
        self.mesh, self.layer_number = mesh or Mesh.default(), layer_number
        self.config = config = admitted(config, self.mesh)
        name, size = f"layers.{layer_number - 1}.attention", config.kv_channels
        self.query_key_value = QueryKeyValue(config, self.mesh, name)
        heads = self.query_key_value.heads
        columns = range(heads.queries.start * size, heads.queries.stop * size)
        self.dense = RowParallelLinear(config, self.mesh, f"{name}.output", config.num_attention_heads * size, columns)
        self.ulysses = Ulysses(self.mesh.sp_group, heads)
        self.runs = self.ulysses.own.runs()
        self.window = config.window(layer_number - 1)
        self.is_recomputed = config.recomputes(layer_number - 1)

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
        if context.needs_chunking:
            return run_in_chunks(self, self, hidden_states, layer_past, context)

        attend, lengths = partial(self._attend, context), context.sp_lengths
        present: Past = ()
        if context.has_cache or context.is_chunk:  # these keep the keys, and so need all our heads at once
            query, key, value = self.project(hidden_states, context)
            if context.has_cache:
                present = key, value = self.remember(key, value, layer_past, context)
            output = self.ulysses.gather_heads(attend(self.runs, query, key, value), lengths)
        else:
            output = self.ulysses.around(attend, *self._heads(hidden_states, context), lengths)
        output = self.dense(output.flatten(2), context.tp_lengths)  # from [our tokens, b, heads, d]
        return output, present if context.get_present else ()

    def project(self, hidden: Tensor, context: Context) -> Sequence[Tensor]:
        """q, k and v as [s, b, our heads, d], rotated."""
        return self.ulysses.scatter_heads(*self._heads(hidden, context), context.sp_lengths)

    def remember(self, key: Tensor, value: Tensor, past: Past | None, context: Context) -> tuple[Tensor, Tensor]:
        """The keys and values of all tokens so far."""
        if context.inference_params is not None:
            return cache.store(context.inference_params, self.layer_number, key, value)
        if past is not None or context.get_present:
            return cache.extend(past, key, value, self.config)
        return key, value

    def _heads(self, hidden: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v as [our tokens, b, heads, d], rotated."""
        query, key, value = self.query_key_value(hidden, context.tp_lengths)
        if context.rotation is not None:
            cos, sin = context.rotation
            query, key = rotate_both(query, key, cos, sin, self.config.fused_kernels)
        return query, key, value

    def _attend(self, context: Context, runs: Sequence[Run], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if context.is_chunk or len(runs) == 1:  # FPDT goes through the runs by itself
            return context.kernel(self, range(runs[0].heads.start, runs[-1].heads.stop))(query, key, value)
        outputs = [
            context.kernel(self, run.heads)(query[run.queries], key[run.key_values], value[run.key_values])
            for run in runs
        ]
        return torch.cat(outputs, dim=2)

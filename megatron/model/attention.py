"""Self-attention: projections around a sequence strategy."""

from typing import Any

from torch import Tensor

from megatron.config import ModelConfig
from megatron.execution import cache
from megatron.execution.choice import choose_execution
from megatron.execution.context import Context, Past
from megatron.execution.steps import AttentionSettings, Block, QueryKeyValue
from megatron.kernels.elementwise import rotate_both
from megatron.model.call import Call, context_for_hidden
from megatron.model.core_config import resolve_config
from megatron.model.norm import query_and_key_norms
from megatron.model.unsupported import refuse
from megatron.parallel.initialization import Initializer
from megatron.parallel.layers import RowParallelLinear
from megatron.parallel.mesh import Mesh
from megatron.parallel.projection import QueryKeyValueLinear
from megatron.parallel.sequence.choice import choose_strategy
from megatron.parallel.sequence.ring import all_tokens
from megatron.parallel.sequence.strategy import attend_in_runs


class ParallelAttention(Block):
    """It has the three steps of a layer, without the norms, the residual connections and the MLP."""

    def __init__(
        self,
        config: ModelConfig,
        layer_number: int = 1,
        attention_type: Any = None,
        attn_mask_type: Any = None,
        *,
        mesh: Mesh | None = None,
        initializer: Initializer | None = None,
    ) -> None:
        super().__init__()
        refuse(attention_type=attention_type, attn_mask_type=attn_mask_type)
        self.mesh = mesh = mesh or Mesh.default()
        self.config = config = resolve_config(config, mesh)
        self.layer_number, index = layer_number, layer_number - 1
        name, size = f"layers.{index}.attention", config.kv_channels

        self.query_key_value = QueryKeyValueLinear(config, mesh, name, initializer)
        heads = self.query_key_value.heads
        self.query_norm, self.key_norm = query_and_key_norms(config, mesh, name, heads)
        width, columns = config.num_attention_heads * size, range(heads.queries.start * size, heads.queries.stop * size)
        self.dense = RowParallelLinear(config, mesh, f"{name}.output", width, columns, initializer)

        self.local_heads = slice(heads.queries.start, heads.queries.stop)  # this TP rank's, of the model's query heads
        self.window, self.scale = config.window(index), config.score_scale
        self.strategy = choose_strategy(mesh, heads)
        self.execution = choose_execution(config, compiles=False, is_recomputed=config.recomputes(index))

    def before_attention(self, hidden: Tensor, context: Context) -> QueryKeyValue:
        # These are strided views of one matrix product.
        query, key, value = self.query_key_value(hidden, context.tp_lengths, **context.adapter_options)
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        if context.rotation is not None:
            cos, sin = context.rotation
            query, key = rotate_both(query, key, cos, sin, self.config.fused_kernels)
        return query, key, value

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, context: Context, past: Past | None = None
    ) -> tuple[Tensor, Past]:
        strategy, kernel_for_heads, lengths = self.strategy, context.kernel_for_heads, context.ulysses_lengths
        assert kernel_for_heads is not None, "an execution calls the steps"
        if not context.has_cache and not context.is_chunk:
            return strategy.attend(kernel_for_heads, query, key, value, lengths), ()

        # The cache and FPDT's kernel keep the keys and values, and so need those of all this rank's heads at once.
        query, key, value = strategy.scatter(query, key, value, lengths)
        if context.is_chunk:
            return strategy.gather(kernel_for_heads(strategy.heads.queries)(query, key, value), lengths), ()
        key, value = (all_tokens(part, self.mesh.cp_group, [sum(context.sp_lengths)]) for part in (key, value))
        present = cache.append(past, key, value, context, self.layer_number)
        attended = attend_in_runs(kernel_for_heads, strategy.heads.runs(), query, *present)
        return strategy.gather(attended, lengths), present if context.get_present else ()

    def after_attention(self, hidden: Tensor, attended: Tensor, context: Context) -> Tensor:
        return self.dense(attended.flatten(2), context.tp_lengths, **context.adapter_options)

    def attention_settings(self) -> AttentionSettings:
        return AttentionSettings(self.strategy.heads, self.window, self.scale)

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
            context = context_for_hidden(self, call, hidden_states)
        if context.kernel_for_heads is not None:  # the layer's execution is already under way
            return self.run_steps(hidden_states, context, layer_past)
        return self.execution(self, hidden_states, context, layer_past)

"""The transformer layer. Hidden states are [s, b, h], where s counts this rank's tokens."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.execution.choice import choose_execution
from megatron.execution.chunked import RunInChunks
from megatron.execution.chunks import Chunks
from megatron.execution.context import Context, Past
from megatron.execution.hooks import has_global_hooks, has_own_hooks, is_watched
from megatron.execution.steps import AttentionSettings, Block, QueryKeyValue, WithResidual
from megatron.model.attention import ParallelAttention
from megatron.model.balance import balance_losses
from megatron.model.call import Call, context_for_hidden
from megatron.model.core_config import resolve_config
from megatron.model.experts import ExpertMLP, with_experts
from megatron.model.mlp import ParallelMLP
from megatron.model.norm import Norm, add_and_normalize
from megatron.model.unsupported import refuse
from megatron.parallel.initialization import Initializer
from megatron.parallel.mesh import Mesh

_STEPS = ("before_attention", "attend", "after_attention")


class ParallelTransformerLayer(Block):
    """A subclass may override any of the three steps, and every layout follows it."""

    def __init__(
        self,
        config: ModelConfig,
        layer_number: int = 1,
        layer_type: Any = None,
        self_attn_mask_type: Any = None,
        drop_path_rate: float = 0.0,
        num_experts: int = 1,
        *,
        mesh: Mesh | None = None,
        initializer: Initializer | None = None,
    ) -> None:
        super().__init__()
        refuse(layer_type=layer_type, self_attn_mask_type=self_attn_mask_type)
        refuse(drop_path_rate=drop_path_rate)
        self.mesh = mesh = mesh or Mesh.default()
        config = resolve_config(config, mesh)
        if num_experts not in (1, None, [1], (1,)):  # for this layer, whatever its number
            config = replace(config, num_experts=(1,), expert_interval=1, layers_without_experts=None)
            config = with_experts(replace(config, num_layers=max(config.num_layers, layer_number)), num_experts)
        self.config = config
        self.layer_number, index = layer_number, layer_number - 1
        self.execution = choose_execution(config, compiles=config.compile, is_recomputed=config.recomputes(index))

        def norm(name: str, side: str) -> Norm | None:
            return Norm(config, mesh, f"layers.{index}.{name}") if config.norm_placement in (side, "both") else None

        self.input_layernorm = norm("attention_norm", "before")
        self.self_attention = ParallelAttention(config, layer_number, mesh=mesh, initializer=initializer)
        self.attention_output_layernorm = norm("attention_output_norm", "after")
        self.post_attention_layernorm = norm("mlp_norm", "before")  # Megatron's name for the norm of the MLP's input
        if config.experts_in(index):
            self.mlp: ParallelMLP | ExpertMLP = ExpertMLP(config, mesh, index, initializer)
        else:
            self.mlp = ParallelMLP(config, mesh, f"layers.{index}.mlp", initializer)
        self.mlp_output_layernorm = norm("mlp_output_norm", "after")
        self._built_attention_settings = self.self_attention.attention_settings()

    def before_attention(self, hidden: Tensor, context: Context) -> QueryKeyValue:
        """The norm, the projection and rotary."""
        residual, normed = add_and_normalize(self.input_layernorm, hidden, None, context.tp_lengths)
        heads = self.self_attention.before_attention(normed, context)
        return heads if residual is hidden else WithResidual.of(heads, hidden, residual)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, context: Context, past: Past | None = None
    ) -> tuple[Tensor, Past]:
        """The only step in which tokens meet."""
        return self.self_attention.attend(query, key, value, context, past)

    def after_attention(self, hidden: Tensor, attended: Tensor, context: Context) -> Tensor:
        """The output projection, the residual, the norm, the MLP and the residual."""
        return self._add_branches(hidden, self.self_attention.after_attention(hidden, attended, context), context)

    def _add_branches(self, hidden: Tensor, attention_output: Tensor, context: Context) -> Tensor:
        norm, lengths = self.post_attention_layernorm, context.tp_lengths
        update = _finish_branch(attention_output, self.attention_output_layernorm, context, "attention")
        if self.config.parallel_residual:
            hidden, normed = add_and_normalize(norm, hidden, None, lengths)
            hidden = hidden + update
        else:
            hidden, normed = add_and_normalize(norm, hidden, update, lengths)
        mlp_output = self.mlp(normed, lengths, **context.mlp_options)
        return hidden + _finish_branch(mlp_output, self.mlp_output_layernorm, context, "mlp")

    def forward(
        self,
        hidden_states: Tensor | Chunks,
        attention_mask: Tensor | None = None,
        encoder_output: None = None,
        enc_dec_attn_mask: None = None,
        retriever_input: None = None,
        retriever_output: None = None,
        retriever_attn_mask: None = None,
        inference_params: Any = None,
        rotary_pos_emb: Any = None,
        aggregated_moe_loss: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        layer_past: Past | None = None,
        get_present: bool = False,
        get_key_value: bool = False,
        context: Context | None = None,
    ) -> tuple[Tensor | Chunks, Any]:
        """The new hidden states, and the layer's cache or `()`.

        Called alone and for no cache, a layer with experts gives its balance loss, plus `aggregated_moe_loss`.
        """
        if isinstance(hidden_states, Chunks):
            assert context is not None
            assert isinstance(self.execution, RunInChunks)
            return self.execution.on_chunks(self, hidden_states, context, layer_past)
        if context is not None:
            return self.execution(self, hidden_states.contiguous(), context, layer_past)
        refuse(encoder_output=encoder_output, enc_dec_attn_mask=enc_dec_attn_mask, retriever_input=retriever_input)
        refuse(retriever_output=retriever_output, retriever_attn_mask=retriever_attn_mask)
        wants_cache = get_present or get_key_value
        if wants_cache and aggregated_moe_loss is not None:
            raise UsageError("a layer returns its cache or a balance loss; leave aggregated_moe_loss out")
        call = Call(attention_mask, position_ids, layer_past, wants_cache, inference_params, rotary_pos_emb)
        context = context_for_hidden(self, call, hidden_states)
        output, present = self.execution(self, hidden_states.contiguous(), context, layer_past)
        index = self.layer_number - 1
        losses = balance_losses(context, output, [index]) if self.config.experts_in(index) else ()
        terms = [*losses] if aggregated_moe_loss is None else [aggregated_moe_loss, *losses]
        return output, sum(terms) if terms else present

    def attention_settings(self) -> AttentionSettings:
        # A user's wrapper, or another module altogether, may stand in the attention's place.
        found = (module for module in self.self_attention.modules() if isinstance(module, ParallelAttention))
        attention = next(found, None)
        return self._built_attention_settings if attention is None else attention.attention_settings()

    def run_steps(self, hidden: Tensor, context: Context, past: Past | None) -> tuple[Tensor, Past]:
        """The steps cut through `self_attention`. One that a user has hooked or replaced must be called as a whole."""
        if not self._must_call_attention():
            return super().run_steps(hidden, context, past)
        hidden, normed = add_and_normalize(self.input_layernorm, hidden, None, context.tp_lengths)
        attention_output, present = self.self_attention(normed, layer_past=past, context=context)
        return self._add_branches(hidden, attention_output, context), present

    def can_compile(self) -> bool:
        return not self._must_call_attention()

    def _must_call_attention(self) -> bool:
        attention = self.self_attention
        is_customized = type(attention).forward is not ParallelAttention.forward or has_own_hooks(attention)
        if not is_customized and not has_global_hooks():
            return False
        overridden = [step for step in _STEPS if self._overrides(step)]
        if overridden and is_customized:
            raise UsageError(
                f"{type(self).__name__} overrides {overridden[0]}, so it cannot also call its self_attention, which "
                "has a hook or a forward of its own; override the step on a subclass of ParallelAttention, or hook "
                "self_attention.query_key_value or self_attention.dense"
            )
        return not overridden

    def _overrides(self, step: str) -> bool:
        return step in vars(self) or getattr(type(self), step) is not getattr(ParallelTransformerLayer, step)


def _finish_branch(output: Tensor, norm: nn.Module | None, context: Context, branch: str) -> Tensor:
    """What the branch adds to the residual stream."""
    return context.drop(output if norm is None else norm(output, context.tp_lengths), branch)


def takes_chunks(layer: nn.Module) -> bool:
    """Whether FPDT runs the layer, and no hook or `forward` of a user's expects its input and output as tensors."""
    is_ours = type(layer).forward is ParallelTransformerLayer.forward
    return is_ours and isinstance(layer.execution, RunInChunks) and not is_watched(layer)

"""Our model behind the call of transformers' base models. Every kind of generation goes through it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions, MoeModelOutputWithPast

from megatron.errors import UsageError
from megatron.execution.cache import past_length
from megatron.execution.context import Context, Past
from megatron.inference import caches, longrope
from megatron.inference.agreement import require_same
from megatron.inference.masks import packed_documents, read_their_mask
from megatron.inference.reuse import KeptSteps, run_stack
from megatron.model import GPTModel
from megatron.model.call import Call

# What a head passes on to its base model although only a loss, a trainer or `generate` itself reads it.
_PASSED_ON = {"labels", "shift_labels", "num_items_in_batch", "cache_position", "tokenizer", "assistant_tokenizer"}


class Body(nn.Module):
    def __init__(self, gpt: GPTModel, settings: PreTrainedConfig, always_causal: bool = False) -> None:
        """`settings` is transformers' config, which holds the defaults of a call."""
        super().__init__()
        if gpt.mesh.sequence_group.size > 1 or gpt.config.sequence_parallel or gpt.config.chunk_size:
            raise UsageError("generation splits a model by TP alone; build it without sequence parallelism or FPDT")
        if gpt.config.has_experts and gpt.mesh.ep > 1:
            raise UsageError("generation splits a model by TP alone; build it without expert parallelism")
        self.gpt, self.settings = gpt, settings
        self.always_causal = always_causal  # whether a 4-D mask adds to the causal one, or replaces it
        # When a text outgrows this length, `generate` drops the cache and reads the whole text again.
        self.rereads_after = longrope.original_length(gpt.config)
        self.kept_steps = KeptSteps()
        self.other_embeddings: nn.Module | None = None

    @property
    def config(self) -> PreTrainedConfig:
        """Where transformers looks for a base model's settings."""
        return self.settings

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to`, `cpu`, `half` and their like all come through here."""
        super()._apply(fn, recurse)
        self.kept_steps.drop_stale(self.gpt.encoder)
        return self

    def get_input_embeddings(self) -> nn.Module:
        return self.gpt.embedding.word_embeddings if self.other_embeddings is None else self.other_embeddings

    def set_input_embeddings(self, embeddings: nn.Module) -> None:
        """`generate` wraps those of an assistant that has another tokenizer."""
        self.other_embeddings = embeddings

    def forward(
        self,
        input_ids: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        cache: Cache | None = None,  # transformers' newer name for past_key_values
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        output_router_logits: bool | None = None,
        return_dict: bool | None = None,
        **others: object,
    ) -> BaseModelOutputWithPastAndCrossAttentions | MoeModelOutputWithPast | tuple[Any, ...]:
        for name, value in others.items():
            if value is not None and value is not False and name not in _PASSED_ON:
                raise UsageError(f"{name} is not supported by an injected model; leave it out")
        has_routers = hasattr(self.settings, "output_router_logits")
        if self._setting("output_router_logits", output_router_logits) if has_routers else output_router_logits:
            raise UsageError(
                "output_router_logits is not supported by an injected model; leave it out, and set it to False in "
                "model.config"
            )
        given = _tokens(input_ids, inputs_embeds)
        device = self.gpt.embedding.word_embeddings.weight.device
        if inputs_embeds is None and self.other_embeddings is None:
            given = given.cpu()  # once, for both the ranks' checksum and the vocabulary's check
        require_same(self.gpt.mesh.tp_group, given, attention_mask, position_ids, token_type_ids)
        cache = past_key_values if cache is None else cache
        use_cache = self._setting("use_cache", use_cache)
        if use_cache and cache is None:
            cache = DynamicCache(config=self.settings)
        depth = min(self.settings.num_hidden_layers, self.gpt.config.num_layers)  # `assistant_early_exit` lowers it
        pasts = None if cache is None else caches.read(cache, depth)

        (batch, new), past = given.shape[:2], past_length(pasts[0] if pasts else None)
        if position_ids is None:
            position_ids = torch.arange(past, past + new, device="cpu")
        elif attention_mask is None and cache is None:
            attention_mask = packed_documents(torch.atleast_2d(position_ids))
        mask = read_their_mask(attention_mask, self.gpt.config, batch, past, new, device, self.always_causal)
        lengths = longrope.rotary_lengths(position_ids)
        call = Call(mask, position_ids, pasts[0] if pasts else None, cache is not None, rotary_lengths=lengths)
        context = self.gpt.build_context(call, given if inputs_embeds is None else given[..., 0])

        words = self.get_input_embeddings()
        vectors = words(given) if inputs_embeds is None else given
        if token_type_ids is not None:
            vectors = vectors + words(token_type_ids)
        wants_states = self._setting("output_hidden_states", output_hidden_states)
        with self._layer_inputs(wants_states) as states:
            hidden = self.gpt.embedding.place(vectors.transpose(0, 1), context)
            if depth < self.gpt.config.num_layers:
                hidden, presents = self._run_first_layers(depth, hidden, pasts, context)
            elif wants_states:  # a decoding step does not keep them
                hidden, presents = self.gpt.encoder(hidden, layer_past=pasts, context=context)
            else:
                hidden, presents = run_stack(self.gpt.encoder, hidden, pasts, context, cache, self.kept_steps)
        if cache is not None:
            caches.write(cache, presents)
        *states, last = (each.transpose(0, 1).contiguous() for each in (*states, hidden))
        output_class = MoeModelOutputWithPast if has_routers else BaseModelOutputWithPastAndCrossAttentions
        output = output_class(last, cache if use_cache else None, (*states, last) if wants_states else None)
        return output if self._setting("return_dict", return_dict) else output.to_tuple()

    def _run_first_layers(
        self, depth: int, hidden: Tensor, pasts: list[Past] | None, context: Context
    ) -> tuple[Tensor, tuple[Past, ...]]:
        presents = []
        for index in range(depth):
            past = pasts[index] if pasts else None
            hidden, present = self.gpt.encoder.layers[index](hidden, layer_past=past, context=context)
            presents.append(present)
        return self.gpt.encoder.get_submodule("final_layernorm")(hidden), tuple(presents)

    def _setting(self, name: str, given: bool | None) -> bool:
        return getattr(self.settings, name) if given is None else given

    @contextmanager
    def _layer_inputs(self, is_wanted: bool) -> Iterator[list[Tensor]]:
        inputs: list[Tensor] = []
        with ExitStack() as hooks:
            if is_wanted:
                for layer in self.gpt.encoder.layers:
                    hooks.enter_context(layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0])))
            yield inputs


class Head(nn.Module):
    """[b, s, h] to logits over the whole vocabulary."""

    bias = None  # transformers prunes an assistant's head as it would a linear layer

    def __init__(self, gpt: GPTModel) -> None:
        super().__init__()
        self.output_layer, self.ranks = gpt.output_layer, gpt.mesh.tp_group

    @property
    def weight(self) -> Tensor:
        return self.output_layer.weight

    def gathered(self) -> nn.Linear:
        """A plain head with the words of all ranks, which must all call this."""
        own = self.weight.detach()[: len(self.output_layer.words)]
        whole = self.ranks.all_gather(own, self.ranks.gather_ints(len(own)))
        head = nn.Linear(whole.size(1), len(whole), bias=False, device="meta")
        head.weight = nn.Parameter(whole, requires_grad=False)
        return head

    def forward(self, hidden: Tensor) -> Tensor:
        return self.output_layer(hidden.reshape(1, -1, hidden.size(-1))).contiguous().view(*hidden.shape[:-1], -1)


def _tokens(input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
    if input_ids is None and inputs_embeds is not None and inputs_embeds.dim() == 3:
        return inputs_embeds
    if inputs_embeds is None and input_ids is not None and input_ids.dim() == 2:
        return input_ids
    raise UsageError("give either input_ids, as [b, s], or inputs_embeds, as [b, s, h]")

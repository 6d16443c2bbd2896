"""Generation over TP ranks that each bring prompts of their own.

Every rank runs transformers' `generate` on its own prompts, with its own settings and random numbers. Only the model's
steps are shared: each is one batch of all the ranks' rows. A rank that has finished serves the others until they have.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache
from transformers.modeling_outputs import CausalLMOutputWithPast

from megatron.errors import UsageError
from megatron.execution.context import Past
from megatron.inference.generator import GeneratorBase, without_prompts
from megatron.inference.longrope import JoinedTexts, original_length
from megatron.inference.reuse import generating, run_stack
from megatron.model.call import Call
from megatron.parallel.group import spans

PROMPT_CHUNK = 2048
_REFUSED = (
    "inputs_embeds",
    "past_key_values",
    "cache",
    "assistant_model",
    "prompt_lookup_num_tokens",
    "guidance_scale",
)
_FINISHED = -1  # in place of a row's source, once its rank has finished


class SharedBatchGenerator(GeneratorBase):
    _mask: Tensor  # of all rows in the cache

    @generating()
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        self._counts: list[int] | None = None  # each rank's rows in the cache
        self._sources: Tensor | None = None
        self._pasts: tuple[Past, ...] = ()
        self._texts: JoinedTexts | None = None  # only LongRoPE needs them
        self._is_failed = False
        if len(args) == 2:
            args, kwargs["generation_config"] = args[:1], args[-1]
        settings = kwargs.get("generation_config") or self.generation_config
        # None of these changes the result, and the shared steps have a cache and chunks of their own.
        for name, value in (("use_cache", True), ("prefill_chunk_size", None), ("cache_implementation", None)):
            if kwargs.get(name, getattr(settings, name)) not in (value, None):
                kwargs[name] = value
        try:
            for name in _REFUSED:
                if kwargs.get(name, getattr(settings, name, None)) is not None:
                    raise UsageError(f"{name} does not work with inference_tp_size above 1; leave it out")
            empty_result = without_prompts(args, kwargs)
            if empty_result is not None:
                return empty_result
            return super().generate(*args, **kwargs | {"synced_gpus": False})
        finally:
            while not self._is_failed and (self._counts is None or any(self._counts)):
                self._step(None)
            self._pasts, self._texts = (), None

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        **options: Any,
    ) -> CausalLMOutputWithPast:
        if output_hidden_states or output_attentions:
            raise UsageError("output_hidden_states and output_attentions do not work with inference_tp_size above 1")
        if self._counts is not None and input_ids.shape != (self._counts[self.ranks.rank], 1):
            raise UsageError("with inference_tp_size above 1, each step must add one token to each row")
        assert position_ids is not None
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask[:, -input_ids.size(1) :]
        tokens = torch.stack([input_ids.long(), mask.long(), position_ids.expand_as(input_ids)], dim=2)
        return CausalLMOutputWithPast(None, self._step(tokens), options.get("cache", options.get("past_key_values")))

    def _reorder_cache(self, cache: Cache, beams: Tensor) -> Cache:
        """Beam search calls this. The other ranks learn of it with the next step."""
        self._sources = beams
        return cache

    @torch.no_grad()
    def _step(self, own: Tensor | None) -> Tensor | None:
        """From this rank's [rows, new, (id, mask, position)], or None once it has finished, to its last logits."""
        self._is_failed = True  # an error in a shared step is every rank's, so nobody is left to serve
        tokens = self._join_prompts(own) if self._counts is None else self._join_tokens(own)
        assert self._counts is not None
        logits = self._own_logits(tokens, self._counts) if len(tokens) else None
        self._is_failed = False
        return logits

    def _own_logits(self, tokens: Tensor, counts: list[int]) -> Tensor:
        """Runs the model on the rows of all ranks."""
        gpt = self.body.gpt
        for chunk in tokens.split(PROMPT_CHUNK, dim=1):
            start = self._mask.size(1)
            ids, mask, positions = chunk.unbind(2)
            self._mask = torch.cat([self._mask, mask], dim=1)
            lengths = None if self._texts is None else self._texts.lengths[:, start : self._mask.size(1)]
            call = Call(self._mask, positions, self._pasts[0] if self._pasts else None, True, rotary_lengths=lengths)
            context = gpt.build_context(call, ids)
            hidden = gpt.embedding(ids, context)
            hidden, self._pasts = run_stack(gpt.encoder, hidden, self._pasts, context, self, self.body.kept_steps)
        return self.ranks.own_part(self.lm_head(hidden[-1, :, None]), counts)

    def _join_prompts(self, own: Tensor | None) -> Tensor:
        """The prompts of all ranks, padded on the left to one width."""
        parts = self.ranks.gather_objects(torch.zeros(0, 0, 3, dtype=torch.long) if own is None else own.cpu())
        width, self._counts = max(part.size(1) for part in parts), [len(part) for part in parts]
        tokens = torch.cat([F.pad(part, (0, 0, width - part.size(1), 0)) for part in parts]).to(self.device)
        self._mask = tokens[:, :0, 1]
        original = original_length(self.body.gpt.config)
        if original is not None and len(tokens):
            self._texts = JoinedTexts(original, tokens, self._counts, [part.size(1) for part in parts])
        return tokens

    def _join_tokens(self, own: Tensor | None) -> Tensor:
        """The new tokens of all ranks. Each comes with its source, the row of the cache that it continues."""
        assert self._counts is not None
        rows = spans(self._counts)[self.ranks.rank]
        message = torch.full((len(rows), 4), _FINISHED, device=self.device)
        if own is not None:
            message[:, 0] = rows.start + (torch.arange(len(rows)) if self._sources is None else self._sources)
            message[:, 1:] = own[:, 0]
        joined, self._sources = self.ranks.all_gather(message, self._counts), None
        sources = joined[:, 0].tolist()
        self._counts = [len(span) if span and sources[span.start] != _FINISHED else 0 for span in spans(self._counts)]
        if sources != list(range(len(sources))):
            joined = joined[joined[:, 0] != _FINISHED]
            self._pasts = tuple([tensor[:, joined[:, 0]] for tensor in past] for past in self._pasts)
            self._mask = self._mask[joined[:, 0]]
            if self._texts is not None:
                self._texts.keep(joined[:, 0])
        tokens = joined[:, None, 1:]
        if self._texts is not None and len(tokens) and self._texts.add(tokens, self._counts):
            self._pasts, self._mask = (), self._mask[:, :0]
            return self._texts.tokens
        return tokens

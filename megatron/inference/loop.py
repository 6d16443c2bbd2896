"""Greedy decoding and sampling on the CPU, in place of the loop within transformers' `generate`.

`generate` still reads the arguments and builds the logits processors and stopping criteria. `loop_choice` says which
calls come here.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList
from transformers.generation import BaseStreamer, GenerateDecoderOnlyOutput

from megatron.inference.body import Body, Head
from megatron.inference.continuation import Continuation


class Loop:
    """A `custom_generate`. transformers passes no streamer to one, so it is given here."""

    def __init__(self, body: Body, head: Head, streamer: BaseStreamer | None) -> None:
        self._body, self._head, self._streamer = body, head, streamer

    def __call__(
        self,
        model: PreTrainedModel,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> Tensor | GenerateDecoderOnlyOutput:
        settings = generation_config
        (cache,) = (value for value in model_kwargs.values() if isinstance(value, Cache))  # its name has changed
        mask, positions = model_kwargs.get("attention_mask"), model_kwargs["position_ids"]
        text = Continuation(self._body, self._head, cache, mask, positions)
        all_scores: tuple[Tensor, ...] | None = None
        all_logits: tuple[Tensor, ...] | None = None
        if settings.return_dict_in_generate:
            all_scores, all_logits = () if settings.output_scores else None, () if settings.output_logits else None
        pads_ended_rows = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
        has_ended = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
        ended_rows = 0

        logits = text.read_prompt(input_ids, settings.prefill_chunk_size)
        while True:
            scores = logits_processor(input_ids, logits)
            if all_scores is not None:
                all_scores += (scores,)
            if all_logits is not None:
                all_logits += (logits,)
            tokens = _choose(scores, settings.do_sample)
            if pads_ended_rows and ended_rows:
                # The one place that has the padding id after its defaults; tests/inference/test_loop.py needs it.
                tokens = torch.where(has_ended, settings._pad_token_tensor, tokens)
                self._body.gpt.embedding.word_embeddings.check(tokens, "the input ids")
            input_ids = torch.cat([input_ids, tokens[:, None]], dim=1)
            has_ended |= stopping_criteria(input_ids, all_scores).bool()
            ended_rows = sum(has_ended.tolist())
            if self._streamer is not None:
                self._streamer.put(tokens)
            if ended_rows == len(input_ids):
                break
            logits = text.add(input_ids)

        if self._streamer is not None:
            self._streamer.end()
        if not settings.return_dict_in_generate:
            return input_ids
        text.update_cache()
        return GenerateDecoderOnlyOutput(input_ids, all_scores, all_logits, None, None, text.cache)


def _choose(scores: Tensor, samples: bool) -> Tensor:
    if samples:
        return torch.multinomial(scores.softmax(-1), 1)[:, 0]
    if scores.dtype == torch.float32:
        return torch.from_numpy(scores.detach().numpy().argmax(-1))  # torch's argmax is not vectorized
    return scores.argmax(-1)

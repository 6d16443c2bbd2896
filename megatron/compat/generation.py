"""Megatron-DeepSpeed's calls for generation. Every rank makes the call, and the first rank's arguments hold."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LogitsProcessorList, StoppingCriteriaList, TopKLogitsWarper, TopPLogitsWarper

from megatron.compat.global_vars import get_args, get_tokenizer
from megatron.compat.utils import unwrap_model
from megatron.errors import UsageError
from megatron.inference.generator import Generator
from megatron.model import GPTModel
from megatron.parallel import Mesh, launch
from megatron.training import zero


@dataclass(frozen=True)
class _Request:
    prompts: Sequence[str] | None = None
    tokens_to_generate: int = 0
    return_output_log_probs: bool = False
    top_k_sampling: int = 0
    top_p_sampling: float = 0.0
    top_p_decay: float = 0.0
    top_p_bound: float = 0.0
    temperature: float = 1.0
    add_BOS: bool = False
    use_eod_token_for_early_termination: bool = True
    stop_on_double_eol: bool = False
    stop_on_eol: bool = False
    prevent_newline_after_colon: bool = False
    random_seed: int = -1

    def check(self) -> None:
        if self.top_k_sampling and self.top_p_sampling:
            raise UsageError("top_k_sampling and top_p_sampling exclude each other; set one to 0")
        if self.top_k_sampling < 0 or not 0 <= self.top_p_sampling <= 1 or self.temperature <= 0:
            raise UsageError(
                "top_k_sampling must be at least 0, top_p_sampling from 0 to 1, and temperature above 0; "
                "for greedy text, set top_k_sampling=1"
            )


@dataclass(frozen=True)
class _BeamRequest:
    prompts: Sequence[str] | None = None
    tokens_to_generate: int = 0
    beam_size: int = 0
    add_BOS: bool = False
    stop_token: int = 50256
    num_return_gen: int = 1
    length_penalty: float = 1
    prevent_newline_after_colon: bool = False


def generate(model: nn.Module, *args: Any, **options: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """The tokens [b, s] with their prompts, each row's length, and the log probabilities [b, s - 1] if asked for.

    The arguments are `_Request`'s fields. With no tokens to generate, it scores the prompts.
    """
    return _generate(model, _first_ranks(_Request(*args, **options)))


def generate_and_post_process(
    model: nn.Module, *args: Any, **options: Any
) -> tuple[list[str], list[list[str]], Any, list[list[int]]]:
    """As `generate`. It gives the texts, the text of each token, the log probabilities and the tokens."""
    request = _first_ranks(_Request(*args, **options))
    tokens, lengths, log_probs = _generate(model, request)
    rows = [row[:length] for row, length in zip(tokens.tolist(), lengths.tolist(), strict=True)]
    listed: Any = log_probs
    if request.return_output_log_probs:
        listed = [values[: len(row) - 1] for values, row in zip(listed.tolist(), rows, strict=True)]
    return *_texts(rows), listed, tokens.tolist()


def beam_search(model: nn.Module, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """The best continuations of one prompt, filled up with the end of text, and their scores.

    The arguments are `_BeamRequest`'s fields.
    """
    request = _first_ranks(_BeamRequest(*args, **options))
    prompt, lengths = _prompt_tokens(request.prompts, request.tokens_to_generate, request.add_BOS)
    if len(prompt) != 1 or min(request.beam_size, request.tokens_to_generate, request.num_return_gen) < 1:
        raise UsageError(
            "beam search takes one of prompts, and a beam_size, tokens_to_generate and num_return_gen of at least 1"
        )
    start, eod = int(lengths[0]), get_tokenizer().eod
    settings: dict[str, Any] = {"num_return_sequences": min(request.num_return_gen, request.beam_size)}
    if request.beam_size > 1:
        settings |= {"num_beams": request.beam_size, "length_penalty": request.length_penalty}
    with _generator(model) as generator:
        can_stop = 0 <= request.stop_token < generator.config.vocab_size
        found = generator.generate(
            prompt[:, :start],
            attention_mask=torch.ones_like(prompt[:, :start]),
            max_new_tokens=request.tokens_to_generate,
            eos_token_id=request.stop_token if can_stop else None,
            pad_token_id=eod,
            logits_processor=LogitsProcessorList([_Forbidden(request.prevent_newline_after_colon)]),
            **settings,
        )
        log_probs = _log_probs(generator, found)[:, start - 1 :]
    is_stop = found[:, start:] == request.stop_token
    is_scored = is_stop.cumsum(1) <= is_stop  # up to and with the first stop token
    scores = log_probs.where(is_scored, 0).sum(1) / is_scored.sum(1).float() ** request.length_penalty
    tokens = prompt.repeat(len(found), 1)
    tokens[:, start : found.size(1)] = found[:, start:].where(is_scored & ~is_stop, eod)
    return tokens, scores


def beam_search_and_post_process(
    model: nn.Module, *args: Any, **options: Any
) -> tuple[list[str], list[list[str]], list[float]]:
    """As `beam_search`. It gives the texts, the text of each token, and the scores."""
    tokens, scores = beam_search(model, *args, **options)
    return *_texts(tokens.tolist()), scores.tolist()


def _generate(model: nn.Module, request: _Request) -> tuple[Tensor, Tensor, Tensor | None]:
    request.check()
    tokens, lengths = _prompt_tokens(request.prompts, request.tokens_to_generate, request.add_BOS)
    with _generator(model) as generator:
        if not request.tokens_to_generate:
            return tokens, lengths, _log_probs(generator, tokens)
        rows = _Rows(request, tokens, lengths)
        samples = request.top_k_sampling != 1
        if request.random_seed != -1:
            torch.manual_seed(request.random_seed)
        elif samples and Mesh.default().world.size > 1:
            torch.manual_seed(_first_ranks(int(torch.randint(2**62, (), device="cpu"))))
        common = tokens[:, : rows.start]
        tokens = generator.generate(
            common,
            attention_mask=torch.ones_like(common),
            max_length=tokens.size(1),
            logits_processor=LogitsProcessorList([_Forbidden(request.prevent_newline_after_colon), rows.restrict]),
            stopping_criteria=StoppingCriteriaList([rows.have_ended]),
            **({"do_sample": True, "top_k": 0} if samples else {}),
        )
        return tokens, rows.lengths, _log_probs(generator, tokens) if request.return_output_log_probs else None


class _Rows:
    """The rows grow in step from the shortest prompt's end, so none is padded. A longer prompt dictates its tokens."""

    def __init__(self, request: _Request, prompts: Tensor, prompt_lengths: Tensor) -> None:
        self._request, self._prompts, self._prompt_lengths = request, prompts, prompt_lengths
        self.start = int(prompt_lengths.min())
        self.lengths = torch.full_like(prompt_lengths, prompts.size(1))
        self._has_ended = torch.zeros_like(prompt_lengths, dtype=torch.bool)
        self._top_p = request.top_p_sampling

    def restrict(self, ids: Any, scores: Any) -> Tensor:
        request, position = self._request, ids.size(1)
        scores = scores / request.temperature
        if request.top_k_sampling:
            scores = TopKLogitsWarper(request.top_k_sampling)(ids, scores)
        elif self._top_p:
            scores = TopPLogitsWarper(min(self._top_p, 1.0))(ids, scores)
            if request.top_p_decay:
                self._top_p = max(self._top_p * request.top_p_decay, request.top_p_bound)
        dictated = torch.full_like(scores, -math.inf).scatter_(1, self._prompts[:, position, None], 0.0)
        return dictated.where((self._prompt_lengths > position)[:, None], scores)

    def have_ended(self, ids: Tensor, scores: object, **_: object) -> Tensor:
        is_end = torch.tensor([self._is_end(*last) for last in ids[:, -2:].tolist()], device=ids.device)
        ends_now = is_end & (self._prompt_lengths < ids.size(1)) & ~self._has_ended
        self.lengths[ends_now] = ids.size(1)
        self._has_ended |= ends_now
        return (self._has_ended.all() & self._request.use_eod_token_for_early_termination).expand(len(ids))

    def _is_end(self, previous: int, token: int) -> bool:
        tokenizer = get_tokenizer()
        if self._request.stop_on_double_eol:
            return tokenizer.detokenize([previous, token]).endswith("\n\n")
        if self._request.stop_on_eol:
            return tokenizer.detokenize([token]) in ("\n", "\n\n")
        return token == getattr(get_args(), "eos_id", tokenizer.eod)


class _Forbidden:
    """The model's words that the tokenizer lacks, and if so asked, a newline after a colon."""

    def __init__(self, newline_after_colon: bool) -> None:
        self._tokenizer = tokenizer = get_tokenizer()
        words = range(tokenizer.vocab_size) if newline_after_colon else ()
        self._newlines = [word for word in words if tokenizer.detokenize([word]) == "\n"]

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        scores = scores.clone()
        scores[:, self._tokenizer.vocab_size :] = -math.inf
        if self._newlines:
            for row, token in enumerate(ids[:, -1].tolist()):
                if self._tokenizer.detokenize([token]) == ":":
                    scores[row, self._newlines] = -math.inf
        return scores


def _first_ranks(value: Any) -> Any:
    return Mesh.default().world.gather_objects(value)[0]


def _prompt_tokens(prompts: Sequence[str] | None, new_tokens: int, adds_bos: bool) -> tuple[Tensor, Tensor]:
    """The prompts, filled up with the end of text to `new_tokens` beyond the longest, and their lengths."""
    if not prompts or isinstance(prompts, str):
        raise UsageError("prompts must be a list of texts on the first rank")
    if new_tokens < 0:
        raise UsageError(f"tokens_to_generate is {new_tokens}; it must be at least 0")
    tokenizer, device = get_tokenizer(), launch.local_device()
    start = [tokenizer.eod] if adds_bos else []
    rows = [start + tokenizer.tokenize(prompt) for prompt in prompts]
    if not all(rows):
        raise UsageError("one of the prompts has no tokens; set add_BOS=True to generate from nothing")
    width = max(map(len, rows)) + new_tokens
    tokens = torch.tensor([row + [tokenizer.eod] * (width - len(row)) for row in rows], device=device)
    return tokens, torch.tensor([len(row) for row in rows], device=device)


@contextmanager
def _generator(model: nn.Module) -> Iterator[Generator]:
    gpt = unwrap_model(model)
    if not isinstance(gpt, GPTModel):
        raise UsageError(f"model must be a GPTModel, such as get_model(...)[0], and not a {type(gpt).__name__}")
    if any(map(zero.is_partitioned, gpt.parameters())):
        raise UsageError("--zero-stage 3 has partitioned the model; generate with megatron.init_hybrid_engine")
    modes = {module: module.training for module in gpt.modules()}
    try:
        with torch.no_grad():
            yield Generator(gpt)
    finally:
        for module, is_training in modes.items():
            module.training = is_training


def _log_probs(generator: Generator, tokens: Tensor) -> Tensor:
    """Of each token but the first. One row at a time, since a row's logits are large."""
    rows = [
        generator(row[None], use_cache=False).logits[0, :-1].float().log_softmax(-1).gather(1, row[1:, None])
        for row in tokens
    ]
    return torch.stack(rows).squeeze(2)


def _texts(rows: list[list[int]]) -> tuple[list[str], list[list[str]]]:
    decode = get_tokenizer().detokenize
    return [decode(row) for row in rows], [[decode([token]) for token in row] for row in rows]

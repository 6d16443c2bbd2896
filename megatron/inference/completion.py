"""From prompts to text, written as it is generated."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron.data.tokenizer import Tokenizer
from megatron.inference.generator import Generator

_CONTEXT = 8  # tokens of the prompt that are decoded with its continuation, for the spaces at the seam


class Transcript:
    """A streamer for a batch. It writes the first row as it grows, and each later one once those before it end."""

    def __init__(
        self, prompts: Sequence[str], tokenizer: Tokenizer, endings: Sequence[int], write: Callable[[str], object]
    ) -> None:
        self._prompts, self._tokenizer, self._endings, self._write = prompts, tokenizer, endings, write
        self._ids: list[list[int]] = [[] for _ in prompts]
        self._has_ended = [False] * len(prompts)
        self._row, self._shown = 0, 0
        self.ids_of_prompts = [tokenizer.tokenize(prompt) or [tokenizer.eod] for prompt in prompts]

    def text(self, row: int) -> str:
        """The continuation alone."""
        context = self.ids_of_prompts[row][-_CONTEXT:]
        return self._tokenizer.detokenize(context + self._ids[row])[len(self._tokenizer.detokenize(context)) :]

    def longest(self) -> int:
        """The tokens of the longest continuation, without the one that ended it."""
        return max(map(len, self._ids))

    def put(self, tokens: Tensor) -> None:
        if tokens.dim() == 1:  # the prompts come first, as a matrix
            for row, token in enumerate(tokens.tolist()):
                if token in self._endings:
                    self._has_ended[row] = True
                if not self._has_ended[row]:
                    self._ids[row].append(token)
        self._show()

    def end(self) -> None:
        self._has_ended = [True] * len(self._prompts)
        self._show()

    def _show(self) -> None:
        while self._row < len(self._prompts):
            prompt, continuation = self._prompts[self._row], self.text(self._row)
            if not self._has_ended[self._row]:
                # The bytes of one character may come in several tokens.
                text = prompt + continuation.rstrip("\ufffd")
                self._write(text[self._shown :])
                self._shown = max(self._shown, len(text))
                return
            self._write((prompt + continuation)[self._shown :] + "\n\n")
            self._row, self._shown = self._row + 1, 0


class Replies(Transcript):
    """A transcript that shows the replies alone. Its prompts are conversations that a chat template has encoded."""

    def __init__(
        self, prompts: list[list[int]], tokenizer: Tokenizer, endings: Sequence[int], write: Callable[[str], object]
    ) -> None:
        super().__init__([""] * len(prompts), tokenizer, endings, write)
        self.ids_of_prompts = prompts

    def text(self, row: int) -> str:
        return self._tokenizer.detokenize(self._ids[row])


def complete(model: Generator, transcript: Transcript, padding: int, **settings: Any) -> None:
    """One batch, padded on the left."""
    rows = [torch.tensor(ids, device=model.device) for ids in transcript.ids_of_prompts]
    pad = torch.nn.utils.rnn.pad_sequence
    ids = pad(rows, batch_first=True, padding_side="left")
    mask = pad([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
    # A repetition penalty counts the padding too, so each row is padded with a token that it has anyway.
    ids = ids.where(mask.bool(), torch.stack([row[:1] for row in rows]))
    model.generate(ids, attention_mask=mask, pad_token_id=padding, streamer=transcript, **settings)

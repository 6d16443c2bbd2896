"""Prompts that hide a number in dull text, and end by asking for it."""

import random
from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

from megatron.data.tokenizer import Tokenizer, added_tokens
from megatron.errors import UsageError

_OPENING = "These notes hold a passkey. Keep it in mind."
_FILLER = (
    " The tide comes in and goes out.",
    " A cart rolls down the lane.",
    " Rain falls on the roof.",
    " The lamps are lit at dusk.",
)
# Only the key ever follows "is". A small model copies whatever has followed that word before.
_NEEDLE = " The passkey is {key}. Note it well. The passkey is {key}."
_QUESTION = " Now recall the number. The passkey is"
_KEYS = range(10_000, 100_000)
_WAY_OUT = "add --no-passkey and --data-path to measure only the loss"


class Trial(NamedTuple):
    length: int  # of the prompt and its answer together
    depth: float  # the fraction of the filler that comes before the key
    key: int


class Passkeys:
    """The same keys are tried at every length and depth, so that only the place differs between two results."""

    def __init__(self, tokenizer: Tokenizer, count: int, seed: int) -> None:
        self.tokenizer, self.seed = tokenizer, seed
        self.keys = random.Random(seed).sample(_KEYS, count)
        try:
            self._opening = self._tokenize(_OPENING)
        except UsageError:
            raise UsageError(f"passkey prompts are text, which this tokenizer does not read; {_WAY_OUT}") from None
        self._filler = [self._after(_OPENING, sentence) for sentence in _FILLER]
        self._question = self._after(_OPENING, _QUESTION)
        self._needles = {key: self._after(_OPENING, _NEEDLE.format(key=key)) for key in self.keys}
        self.answers = {key: self._after(_QUESTION, f" {key}") for key in self.keys}
        for key, answer in self.answers.items():
            if "".join(tokenizer.detokenize(answer).split()) != str(key):
                raise UsageError(f"this tokenizer cannot spell the passkey {key}; {_WAY_OUT}")
        self.shortest = max(map(self._length_without_filler, self.keys))

    def trials(self, lengths: Sequence[int], depths: Sequence[float]) -> list[list[Trial]]:
        """Those of each length, the shortest first."""
        if min(lengths) < self.shortest:
            raise UsageError(
                f"a passkey prompt needs {self.shortest} tokens with this tokenizer, so {min(lengths)} is too short; "
                f"give longer --passkey-lengths, or {_WAY_OUT}"
            )
        return [
            [Trial(length, depth, key) for depth in sorted(set(depths)) for key in self.keys]
            for length in sorted(set(lengths))
        ]

    def tokens(self, trial: Trial) -> list[int]:
        """The prompt and then its answer. The key lies between two sentences, and the last one is cut to fit."""
        room = trial.length - self._length_without_filler(trial.key)
        before: list[int] = []
        for sentence in cycle(self._filler):
            if len(before) + len(sentence) > trial.depth * room:
                break
            before += sentence
        after = islice(cycle(token for sentence in self._filler for token in sentence), room - len(before))
        return [*self._opening, *before, *self._needles[trial.key], *after, *self._question, *self.answers[trial.key]]

    def _length_without_filler(self, key: int) -> int:
        return len(self._opening) + len(self._needles[key]) + len(self._question) + len(self.answers[key])

    def _tokenize(self, text: str) -> list[int]:
        """With what the tokenizer puts before a text, but not what it puts after one."""
        ids = self.tokenizer.tokenize(text)
        return ids[: len(ids) - len(added_tokens(self.tokenizer)[1])]

    def _after(self, earlier: str, text: str) -> list[int]:
        """The tokens that `text` has in the middle of a prompt. Alone it may have others, such as a leading space."""
        return self._tokenize(earlier + text)[len(self._tokenize(earlier)) :]

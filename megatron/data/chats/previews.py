"""Shows what is trained on."""

from __future__ import annotations

import re
from os.path import commonprefix
from typing import TYPE_CHECKING

import numpy as np

from megatron.data.chats.dataset import Chats
from megatron.data.chats.encoding import Conversation

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_OPEN, _CLOSE = "[[[", "]]]"
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # which a terminal would obey


def preview(chats: Chats, tokenizer: PreTrainedTokenizerBase, count: int) -> str:
    """The first `count` records as the model sees them, with their targets in brackets."""
    blocks = [f"The model is trained on what stands between {_OPEN} and {_CLOSE}."]
    for index in range(min(count, len(chats))):
        sides = chats[index]
        for name, side in zip([""] if len(sides) == 1 else [", chosen", ", rejected"], sides, strict=True):
            title = f"--- {chats.place(index)}{name}: {len(side.tokens)} tokens, {side.is_target.sum()} targets"
            blocks.append(f"{title}\n{_marked(side, tokenizer).rstrip()}")
    return "\n\n".join(blocks)


def _marked(conversation: Conversation, tokenizer: PreTrainedTokenizerBase) -> str:
    tokens, is_target = conversation

    def decode(stop: int) -> str:
        return tokenizer.decode(tokens[:stop].tolist(), clean_up_tokenization_spaces=False)

    # A piece that is decoded alone loses its leading space, so each border is found by decoding all before it.
    text, marked, position = decode(len(tokens)), "", 0
    for number, border in enumerate(np.flatnonzero(np.diff(is_target, prepend=False, append=False))):
        end = len(commonprefix([text, decode(int(border))]))  # noqa: RUF071 (they are not paths)
        marked += text[position:end] + (_CLOSE if number % 2 else _OPEN)
        position = end
    return _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], marked + text[position:])

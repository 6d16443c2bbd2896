"""Keeps a marker that a message quotes, such as `<|im_end|>`, apart from those that the template writes.

Before a conversation is rendered, each quoted marker is replaced by a stand-in of letters and digits. Every marker in
the result is then the template's own. To tokenize it, those are renamed and the quotes put back, for a copy of the
tokenizer that knows its markers only by their new names.
"""

from __future__ import annotations

import json
import re
import uuid
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from megatron.data.chats.messages import Message
from megatron.data.tokenizer import keep_controls_from_unigram
from megatron.errors import UsageError

if TYPE_CHECKING:
    import tokenizers
    from transformers import PreTrainedTokenizerBase

_NONCE = f"q{uuid.uuid4().hex}"  # No text holds it, and no result depends on it.
_STAND_IN = re.compile(f"{_NONCE}([0-9a-f]+)q")


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class Markers:
    """The special tokens, and the other added tokens that occur in `template_text`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template_text: str) -> None:
        self._tokenizer = tokenizer
        self.ids: dict[str, int] = {
            token.content: number
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.special or (token.content in template_text and re.search(r"[^\w\s]", token.content))
        }
        self.pattern = any_of(self.ids)
        self.reserve([])

    def reserve(self, texts: list[str]) -> None:
        """Treat as quotes also `texts`, by which replies are found."""
        # A reply may use the tags that models write themselves, such as <think> and </think>.
        tags, not_tags = set(), {*texts, self._tokenizer.eos_token, "</s>"}
        for closing in self.ids:
            pair = {closing, closing.replace("</", "<", 1)}
            if closing.startswith("</") and pair <= self.ids.keys() and not pair & not_tags:
                tags |= pair
        self._quotes = any_of({*self.ids, *texts})
        self._quotes_in_replies = any_of({*(self.ids.keys() - tags), *texts})

    def hide(self, value: Any) -> Any:
        return _hide(value, self._quotes)

    def hide_in_messages(self, messages: list[Message]) -> list[Message]:
        hidden = []
        for message in messages:
            quotes = self._quotes_in_replies if message["role"] == "assistant" else self._quotes
            fields = {key: _hide(value, quotes) for key, value in message.items()}
            if "tool_calls" in message:  # A quoted </tool_call> must not end the call.
                fields["tool_calls"] = self.hide(message["tool_calls"])
            hidden.append({**fields, "role": message["role"]})
        return hidden

    def has_quotes(self, text: str) -> bool:
        return _NONCE in text

    def reveal(self, text: str) -> str:
        """The text for `encode_revealed`."""
        renamed = self.pattern.sub(lambda marker: self._new_name(marker[0]), text)
        return _STAND_IN.sub(lambda stand_in: bytes.fromhex(stand_in[1]).decode(), renamed)

    def encode_revealed(self, text: str) -> tuple[list[int], tokenizers.Encoding]:
        """The ids, and an encoding that tells where each lies."""
        backend, original_ids = self._renamed_tokenizer
        encoding = backend.encode(text, add_special_tokens=False)
        for number in (set(encoding.ids) & set(self.ids.values())) - original_ids.keys():
            if number != self._tokenizer.unk_token_id:
                marker = self._tokenizer.convert_ids_to_tokens(number)
                raise UsageError(f"it quotes {marker}, which this tokenizer cannot spell as text; remove the quote")
        return [original_ids.get(number, number) for number in encoding.ids], encoding

    def _new_name(self, marker: str) -> str:
        return f"<{_NONCE}_{self.ids[marker]}>"

    @cached_property
    def _renamed_tokenizer(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """The copy, and the original id for each id of its added tokens."""
        import tokenizers

        settings = json.loads(self._tokenizer.backend_tokenizer.to_str())
        added = settings["added_tokens"]
        settings.update(added_tokens=[], truncation=None, padding=None)
        backend = tokenizers.Tokenizer.from_str(json.dumps(settings))
        keep_controls_from_unigram(backend, list(self.ids))
        tokens = {}
        for token in added:
            number, content = token.pop("id"), token.pop("content")
            tokens[number] = tokenizers.AddedToken(self._new_name(content) if content in self.ids else content, **token)
        backend.add_tokens(list(tokens.values()))
        new_ids = {token.content: number for number, token in backend.get_added_tokens_decoder().items()}
        return backend, {new_ids[token.content]: number for number, token in tokens.items()}


def _hide(value: Any, quotes: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return quotes.sub(lambda quote: f"{_NONCE}{quote[0].encode().hex()}q", value)
    if isinstance(value, dict):
        return {_hide(key, quotes): _hide(item, quotes) for key, item in value.items()}
    if isinstance(value, list):
        return [_hide(item, quotes) for item in value]
    return value

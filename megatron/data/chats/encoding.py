"""Dialogues to token ids and targets."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from megatron.data.chats.markers import Markers
from megatron.data.chats.messages import REASONING_KEYS, Message, read_messages, read_tools
from megatron.data.chats.records import Dialogue, Example, PlainText
from megatron.data.chats.replies import ReplyFinder, Span, sample_text
from megatron.data.chats.template import Template, TemplateError
from megatron.errors import UsageError

if TYPE_CHECKING:
    import tokenizers
    from transformers import PreTrainedTokenizerBase


class Conversation(NamedTuple):
    tokens: np.ndarray  # the whole conversation's ids
    is_target: np.ndarray  # bool, as long: this token is predicted from those before it (never the first)


class Rendered(NamedTuple):
    text: str
    targets: list[Span]
    prompt: str  # all before the first target, to compare with the other side of a pair
    markers: Markers | None = None  # which must tokenize the text, if it quotes one of them
    first_tokens: Sequence[int] = ()  # to put before the text's own


class _Format:
    """A template, its markers, and the way to find its replies."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, has_tools: bool) -> None:
        self.template = Template(tokenizer, has_tools)
        self.markers = Markers(tokenizer, sample_text(self.template))
        self._eos_token = tokenizer.eos_token

    @cached_property
    def finder(self) -> ReplyFinder:
        return ReplyFinder(self.template, self.markers, self._eos_token)

    def rendered(self, text: str, targets: list[Span]) -> Rendered:
        _check_is_unicode(text)
        prompt = text[: targets[0].start] if targets else text
        if not self.markers.has_quotes(text):
            return Rendered(text, targets, prompt)
        revealed, moved, position = "", [], 0
        for start, end in targets:
            revealed += self.markers.reveal(text[position:start])
            reply = self.markers.reveal(text[start:end])
            moved.append(Span(len(revealed), len(revealed) + len(reply)))
            revealed += reply
            position = end
        return Rendered(revealed + self.markers.reveal(text[position:]), moved, prompt, self.markers)


class Encoder:
    """Examples are rendered one by one, so that an error has a place, and then tokenized many at a time."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._format = cache(lambda has_tools: _Format(tokenizer, has_tools))
        self._added_ids = {number for number, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self.remarks = Counter[str]()  # what the user should know, and how often it happened

    def render(self, examples: list[Example]) -> list[Rendered]:
        """One record: a single example, or a pair."""
        if isinstance(examples[0], PlainText):
            self.remarks["records of plain strings, which are tokenized as they stand, with no chat template"] += 1
        if len(examples) == 2 and examples[0] == examples[1]:
            self.remarks["pairs whose two sides are the same, and so teach nothing"] += 1
        return [self._plain(each) if isinstance(each, PlainText) else self._dialogue(each) for each in examples]

    def _plain(self, example: PlainText) -> Rendered:
        eos, bos = self._tokenizer.eos_token, self._tokenizer.bos_token
        text = example.prompt + example.completion.removesuffix(eos) + eos
        _check_is_unicode(text)
        first_tokens = () if bos and text.startswith(bos) else self._start_of_text
        return Rendered(text, [Span(len(example.prompt), len(text))], example.prompt, None, first_tokens)

    @cached_property
    def _start_of_text(self) -> list[int]:
        """What the tokenizer puts before any text, such as Llama's `<s>`."""
        sample = self._tokenizer("a", return_special_tokens_mask=True)
        return sample["input_ids"][: sample["special_tokens_mask"].index(0)]

    def _dialogue(self, dialogue: Dialogue) -> Rendered:
        form = self._format(bool(dialogue.tools))
        finder, markers = form.finder, form.markers
        messages = markers.hide_in_messages(dialogue.messages)
        text = form.template.render(messages, markers.hide(dialogue.tools), markers.hide(dialogue.variables))
        finder.check_is_written(messages, bool(dialogue.tools), text)
        spans = finder.find(messages, text)
        for index in dialogue.trained:
            self._count_left_out(messages[index], text[spans[index].start : spans[index].end])
        if markers.has_quotes(text):
            self.remarks["conversations that quote a marker, which stays text"] += 1
        return form.rendered(text, [spans[index] for index in dialogue.trained])

    def _count_left_out(self, reply: Message, written: str) -> None:
        thought, _, answer = reply["content"].rpartition("</think>")
        thoughts = [thought.rpartition("<think>")[2], *(reply.get(key, "") for key in REASONING_KEYS)]
        if any(text.strip() not in written for text in thoughts):
            self.remarks["replies whose reasoning the chat template leaves out"] += 1
        if "tool_calls" in reply and answer.strip() not in written:
            self.remarks["replies whose text beside a tool call the chat template leaves out"] += 1

    def tokenize(self, batch: list[Rendered]) -> Iterator[Conversation]:
        texts = [rendered.text for rendered in batch if rendered.markers is None]
        encodings = iter(self._encode(texts) if texts else ())
        for rendered in batch:
            if rendered.markers is None:
                encoding = next(encodings)
                yield self._conversation(rendered, encoding.ids, encoding)
            else:
                yield self._conversation(rendered, *rendered.markers.encode_revealed(rendered.text))

    def _encode(self, texts: list[str]) -> list[tokenizers.Encoding]:
        settings = {"add_special_tokens": False, "split_special_tokens": False, "return_attention_mask": False}
        return self._tokenizer(texts, verbose=False, **settings).encodings

    def _conversation(self, rendered: Rendered, ids: list[int], encoding: tokenizers.Encoding) -> Conversation:
        """A token is a target if any of its text is: the space after a header often joins the first word."""
        tokens = np.array([*rendered.first_tokens, *ids], np.int32)
        is_target = np.zeros(len(tokens), bool)
        shift, indices = len(rendered.first_tokens), range(len(ids))

        def characters(index: int) -> Span:
            return Span(*encoding.token_to_chars(index) or (0, 0))

        for start, end in rendered.targets:
            first = bisect_right(indices, start, key=lambda index: characters(index).end)
            stop = bisect_left(indices, end, key=lambda index: characters(index).start)
            # A header's marker may swallow the whitespace that a reply starts with.
            if first + 1 < stop and ids[first] in self._added_ids and characters(first).start < start:
                first += 1
            is_target[shift + first : shift + stop] = True
        is_target[:1] = False
        return Conversation(tokens, is_target)


def share_prompt(rendered: Sequence[Rendered], pair: Sequence[Conversation]) -> None:
    """Start the targets of a pair at the same token. A reply's first character may have joined the prompt's last."""
    starts = [int(side.is_target.argmax()) for side in pair]
    shared = min(starts)
    differing = np.flatnonzero(pair[0].tokens[:shared] != pair[1].tokens[:shared])
    if len(differing):
        if not differing[0] or rendered[0].prompt != rendered[1].prompt:
            raise UsageError(
                "the prompt comes out differently before 'chosen' and before 'rejected'; "
                "let each be a single reply to the same turns"
            )
        shared = int(differing[0])
    for side, start in zip(pair, starts, strict=True):
        side.is_target[shared:start] = True


def _check_is_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            f"it holds {text[error.start]!a}, which is half of a surrogate pair or a byte that is not UTF-8; "
            "remove it, or save the file as UTF-8"
        ) from None


def encode_prompt(
    tokenizer: PreTrainedTokenizerBase, messages: Sequence[Message], tools: list[dict[str, Any]] | None = None
) -> list[int]:
    """The ids of a conversation and of the next reply's header. As in training, a quoted marker stays text."""
    tools = read_tools(tools)
    form = _Format(tokenizer, bool(tools))
    finder = None
    with suppress(TemplateError):  # A template can prompt even if its replies cannot be found.
        finder = form.finder
    hidden = form.markers.hide_in_messages(read_messages(list(messages), "messages"))
    text = form.template.render(hidden, form.markers.hide(tools), prompts=True)
    if finder:
        finder.check_is_written(hidden, bool(tools), text)
    [prompt] = Encoder(tokenizer).tokenize([form.rendered(text, [])])
    return prompt.tokens.tolist()


def closing_token_id(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The token with which the chat template closes a reply, if there is one. It need not be the end of text."""
    try:
        form = _Format(tokenizer, has_tools=False)
        return form.markers.ids[form.finder.closing_tokens[-1]]
    except TemplateError:
        return None

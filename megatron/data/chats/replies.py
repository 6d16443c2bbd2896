"""Finds the replies in a rendered conversation, for templates that do not mark them.

A few made-up conversations show what the template writes before a reply and which token closes it. A real one is then
rendered once and searched for those. Comparing the renderings of its prefixes would cost a rendering for each turn, and
fail for the templates that write the last turns differently.
"""

import re
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from megatron.data.chats.markers import Markers, any_of
from megatron.data.chats.messages import Message
from megatron.data.chats.template import WAY_OUT, Template, TemplateError
from megatron.errors import UsageError

_SYSTEM, _QUESTION, _REPLY, _FOLLOW_UP, _LAST_REPLY = (f"Probe{letter}text" for letter in "ABCDE")
_TOOL, _ARGUMENT, _RESULT = (f"Probe{letter}text" for letter in "FGH")
_EXCHANGES: list[Message] = [
    {"role": "user", "content": _QUESTION},
    {"role": "assistant", "content": _REPLY},
    {"role": "user", "content": _FOLLOW_UP},
    {"role": "assistant", "content": _LAST_REPLY},
]
_WITH_SYSTEM: list[Message] = [{"role": "system", "content": _SYSTEM}, *_EXCHANGES]
_CALL = {"id": "call00001", "type": "function", "function": {"name": "probe", "arguments": {"text": _ARGUMENT}}}
_WITH_TOOL: list[Message] = [
    _EXCHANGES[0],
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "name": "probe", "tool_call_id": "call00001", "content": _RESULT},
    _EXCHANGES[1],
]
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Any"}}, "required": ["text"]}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": _TOOL, "parameters": _PARAMETERS}}]


class Span(NamedTuple):
    start: int
    end: int


class _Header(NamedTuple):
    text: str  # before every reply
    rest: str  # of the generation prompt, such as `<think>`, which only some replies start with


def sample_text(template: Template) -> str:
    """The template and some of what it writes, since it may put a marker together from pieces."""
    texts = [template.source]
    for messages, tools in ((_EXCHANGES, None), (_WITH_SYSTEM, None), (_WITH_TOOL, _TOOLS)):
        with suppress(UsageError):
            texts.append(template.render(messages, tools))
    return "\n".join(texts)


class ReplyFinder:
    def __init__(self, template: Template, markers: Markers, eos_token: str) -> None:
        self._template, self._markers = template, markers
        try:
            text = template.render(_EXCHANGES)
            self.closing_tokens = self._learn_closing_tokens(text, eos_token)
            self._closing = any_of(self.closing_tokens)
            self._header = self._header_after_tool = self._learn_header(_EXCHANGES[:2], None)
            self._check_on_probe(text)
        except UsageError as error:
            raise TemplateError(f"cannot find the replies with this chat template: {error}; {WAY_OUT}") from None
        with suppress(UsageError):  # Many templates know no tools.
            self._header_after_tool = self._learn_header(_WITH_TOOL, _TOOLS)
        between_turns = markers.pattern.findall(_after(text, _REPLY).partition(_FOLLOW_UP)[0])
        headers = [self._header.text.strip(), self._header_after_tool.text.strip()]
        markers.reserve([*self.closing_tokens, *between_turns, *headers])

    def _learn_closing_tokens(self, text: str, eos_token: str) -> list[str]:
        """The token that closes an earlier reply and the one that closes the last, which are usually the same."""
        endings = [_after(text, _REPLY).partition(_FOLLOW_UP)[0], _after(text, _LAST_REPLY)]
        # What follows only the last reply's closing token, such as Phi-3's end of text, is no part of the reply.
        if shared := self._markers.pattern.findall(self._common_start(*endings)):
            return [eos_token if eos_token in shared else shared[0]] * 2
        # OLMo 3 closes the last reply with the end of text, and earlier ones as it closes a question.
        question, earlier, last = (self._markers.pattern.findall(each) for each in (_after(text, _QUESTION), *endings))
        if earlier and last and earlier[0] == question[0]:
            return [earlier[0], last[0]]
        raise UsageError(
            f"it ends a reply with {endings[0]!r} or {endings[1]!r}, and not with a special token of this tokenizer "
            "from which the model could learn to stop"
        )

    def _check_on_probe(self, text: str) -> None:
        try:
            self.find(_EXCHANGES, text)
        except UsageError:
            raise UsageError(f"it writes the header {self._header.text!r} also where no reply follows") from None

    def _learn_header(self, messages: list[Message], tools: list[dict[str, Any]] | None) -> _Header:
        """What the template writes between the last two of `messages`, after it has closed the first of them."""

        def after_question(turns: list[Message], prompts: bool = False) -> str:
            return _after(self._template.render(turns, tools, prompts=prompts), messages[-2]["content"])

        unprompted, prompted = after_question(messages[:-1]), after_question(messages[:-1], prompts=True)
        before_last = after_question(messages).partition(_REPLY)[0]
        before_earlier = after_question(messages + _EXCHANGES[2:]).partition(_REPLY)[0]
        shared = self._common_start(prompted, self._common_start(before_last, before_earlier))
        header = shared[len(self._common_start(shared, unprompted)) :]
        if not header.strip():
            # The end of the turn before is all the header there is, as with [/INST].
            if before_earlier[len(shared) :].strip():
                raise UsageError("its generation prompt is not what it writes before a reply")
            marker = self._markers.pattern.search(shared)
            header = shared[marker.start() :] if marker else shared
        if not self._closing.sub("", header).strip():
            raise UsageError("it writes nothing that tells a reply from a question")
        return _Header(header, prompted[len(shared) :])

    def _common_start(self, first: str, second: str) -> str:
        """Their common prefix, which does not end inside a marker."""
        pieces = re.compile(f"{self._markers.pattern.pattern}|.", re.DOTALL)
        both = zip(pieces.findall(first), pieces.findall(second), strict=False)
        return "".join(piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], both))

    @cached_property
    def _left_out(self) -> set[str]:
        """What the template accepts and then does not write."""
        probes = {
            "system": (_WITH_SYSTEM, None, _SYSTEM),
            "tool": (_WITH_TOOL, _TOOLS, _RESULT),
            "tools": (_EXCHANGES, _TOOLS, _TOOL),
        }
        left_out = set()
        for name, (messages, tools, expected) in probes.items():
            with suppress(UsageError):  # The real conversation fails with the template's own words.
                if expected not in self._template.render(messages, tools):
                    left_out.add(name)
        return left_out

    @cached_property
    def _closes_tool_calls(self) -> bool:
        """Whether a tool call ends as a reply does. If not, the search would run on into the tool's result."""
        try:
            text = self._template.render(_WITH_TOOL, _TOOLS)
        except UsageError:
            return True  # It takes no results to run into.
        _, argument, after_argument = text.partition(_RESULT)[0].rpartition(_ARGUMENT)
        return not argument or self._closing.search(after_argument) is not None

    def check_is_written(self, messages: list[Message], has_tools: bool, text: str) -> None:
        """Refuse a conversation of which the template has left a part out of `text`."""
        if has_tools and "tools" in self._left_out:
            raise UsageError(f"the chat template leaves out 'tools'; remove them, or {WAY_OUT}")
        for number, message in enumerate(messages, 1):
            role = message["role"]
            # A template may know a role in one place only, so turns in an unusual place are looked for.
            is_doubtful = role in self._left_out or (role == "system" and number > 1)
            if is_doubtful and message["content"].strip() not in text:
                raise UsageError(f"the chat template leaves out turn {number}, a {role} turn; remove it, or {WAY_OUT}")

    def find(self, messages: list[Message], text: str) -> dict[int, Span]:
        """For the index of each reply, where it lies in `text`, from after its header through its closing token."""
        spans, position = {}, 0
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            follows_tool = index > 0 and messages[index - 1]["role"] == "tool"
            header = self._header_after_tool if follows_tool else self._header
            start = text.find(header.text, position)
            closing = self._closing.search(text, start + len(header.text))
            if start < 0 or closing is None:
                raise _not_found(index)
            end, position = closing.span()
            # Each of several tool results may end in what is also the header.
            start = text.rfind(header.text, start, end) + len(header.text)
            if text.startswith(header.rest, start, end):
                start += len(header.rest)
            self._check_reply(index, message, text[start:end])
            spans[index] = Span(start, position)
        if messages[-1]["role"] == "assistant" and self._header.text in text[position:]:
            raise _not_found(len(messages) - 1)
        return spans

    def _check_reply(self, index: int, message: Message, written: str) -> None:
        if "tool_calls" in message and not self._closes_tool_calls:
            raise UsageError(f"cannot tell where the chat template ends the tool call in turn {index + 1}; {WAY_OUT}")
        for call in message.get("tool_calls", ()):
            if call["function"]["name"] not in written:
                raise UsageError(f"the chat template leaves out a tool call of turn {index + 1}; {WAY_OUT}")
        # Templates trim a reply and take its reasoning away, but leave its end alone.
        last_word = message["content"].rpartition("</think>")[2].rsplit(maxsplit=1)[-1:]
        if last_word and last_word[0] not in written and "tool_calls" not in message:
            raise _not_found(index)


def _not_found(index: int) -> UsageError:
    return UsageError(
        f"cannot tell where the chat template puts the reply in turn {index + 1}; "
        f"let each reply follow a user's or a tool's turn, or {WAY_OUT}"
    )


def _after(text: str, content: str) -> str:
    if text.count(content) != 1:
        raise UsageError("it does not write each turn exactly once")
    return text.partition(content)[2]

"""A record, in any of the usual formats, to a dialogue or a pair of them."""

from os.path import commonprefix
from typing import Any, NamedTuple

from megatron.data.chats.messages import Message, decoded, read_messages, read_tools, refuse_media, shown
from megatron.errors import UsageError

_TURN_KEYS = ("messages", "conversations", "conversation")


class Dialogue(NamedTuple):
    messages: list[Message]
    trained: list[int]  # which of the messages are targets
    tools: list[dict[str, Any]] | None
    variables: dict[str, Any]  # for the template


class PlainText(NamedTuple):
    """A prompt and its completion, which get no template."""

    prompt: str
    completion: str


Example = Dialogue | PlainText


def read_record(record: Any, pairs: bool) -> list[Example]:
    """One example, or the chosen and the rejected one."""
    if not isinstance(record, dict):
        raise UsageError(f'{shown(record)} is not a JSON object; a record looks like {{"messages": [...]}}')
    refuse_media(record)
    fields = {key: value for key, value in record.items() if value is not None}
    if pairs:
        return _pair(fields)
    if "chosen" in fields and "rejected" in fields and not any(key in fields for key in ("messages", "completion")):
        raise UsageError("it has 'chosen' and 'rejected', so it is a preference pair; add --objective dpo")
    return [_single(fields)]


def _single(fields: dict[str, Any]) -> Example:
    if turn_key := _turn_key(fields):
        return _dialogue(fields, read_messages(fields[turn_key], turn_key), 0)
    if "prompt" in fields and "completion" in fields:
        if fields.get("label") is False:
            raise UsageError("its 'label' is false, which marks a completion to avoid; remove such records")
        if isinstance(fields["prompt"], str) and isinstance(fields["completion"], str):
            return _plain_text(fields, fields["prompt"], fields["completion"])
        prompt = _turns(fields, "prompt", "user")
        return _dialogue(fields, prompt + _turns(fields, "completion", "assistant"), len(prompt))
    if "instruction" in fields and "output" in fields:
        return _dialogue(fields, [*_alpaca_prompt(fields), _turn("assistant", _string(fields, "output"))], 0)
    hint = "; to train on plain text, use `pretrain`" if "text" in fields else ""
    raise UsageError(
        f"it has the keys {list(fields)}, but a conversation needs 'messages', 'conversations', "
        f"'prompt' and 'completion', or 'instruction' and 'output'{hint}"
    )


def _pair(fields: dict[str, Any]) -> list[Example]:
    if "chosen" not in fields or "rejected" not in fields:
        raise UsageError(
            f"--objective dpo needs 'chosen' and 'rejected', but it has the keys {list(fields)}; "
            "to train on single conversations, use --objective sft"
        )
    sides = [_turns(fields, key, "assistant") for key in ("chosen", "rejected")]
    if all(side and side[0]["role"] != "assistant" for side in sides):
        prompt = _prompt_before_whole_conversations(fields, sides[0])
    elif turn_key := _turn_key(fields):
        prompt = read_messages(fields[turn_key], turn_key)
    elif "instruction" in fields:
        prompt = _alpaca_prompt(fields)
    elif all(isinstance(fields.get(key, ""), str) for key in ("prompt", "chosen", "rejected")):
        return _plain_pair(fields)
    else:
        prompt = _turns(fields, "prompt", "user") if "prompt" in fields else []

    chosen, rejected = prompt + sides[0], prompt + sides[1]
    shared = len(prompt)
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    for name, side in (("chosen", chosen), ("rejected", rejected)):
        if shared >= len(side) or side[shared]["role"] != "assistant":
            raise UsageError(
                f"'chosen' and 'rejected' must be the same up to a reply of the assistant, "
                f"but turn {shared + 1} of {name!r} is not one"
            )
    if not shared:
        raise UsageError("the pair has no prompt; add 'prompt', or start both conversations with the same turns")
    return [_dialogue(fields, side, shared) for side in (chosen, rejected)]


def _prompt_before_whole_conversations(fields: dict[str, Any], chosen: list[Message]) -> list[Message]:
    """Many data sets repeat the prompt beside two conversations that already hold it."""
    if "prompt" not in fields:
        return []
    prompt = _turns(fields, "prompt", "user")
    if isinstance(fields["prompt"], str):
        return [] if any(turn["role"] == "user" for turn in chosen) else prompt
    return [] if chosen[: len(prompt)] == prompt else prompt


def _plain_pair(fields: dict[str, Any]) -> list[Example]:
    texts = [fields["chosen"], fields["rejected"]]
    if "prompt" in fields:
        return [_plain_text(fields, fields["prompt"], text) for text in texts]
    # Two answers to a question under some other key may well begin alike, and that is not their prompt.
    if others := [key for key in ("question", "input", "query", "context") if key in fields]:
        raise UsageError(f"the pair has no 'prompt'; if {others[0]!r} is the prompt, rename it")
    prompt = commonprefix(texts)  # noqa: RUF071 (they are not paths)
    if not prompt.strip():
        raise UsageError("the pair has no 'prompt', and 'chosen' and 'rejected' do not start with the same text")
    return [_plain_text(fields, prompt, text[len(prompt) :]) for text in texts]


def _plain_text(fields: dict[str, Any], prompt: str, completion: str) -> PlainText:
    for key in ("system", "tools", "history", "chat_template_kwargs"):
        if fields.get(key):
            raise UsageError(
                f"plain strings get no chat template, so {key!r} has no place; "
                'write the prompt as a list, [{"role": "user", "content": ...}]'
            )
    return PlainText(prompt, completion)


def _alpaca_prompt(fields: dict[str, Any]) -> list[Message]:
    history = decoded(fields.get("history") or [], "'history'")
    if not isinstance(history, list) or not all(map(_is_exchange, history)):
        raise UsageError(f"'history' is {shown(history)}; it must be a list of [question, reply] pairs")
    messages = []
    for question, reply in history:
        messages += [_turn("user", question), _turn("assistant", reply)]
    parts = [_string(fields, "instruction"), _string(fields, "input")]
    return [*messages, _turn("user", "\n\n".join(part for part in parts if part))]


def _is_exchange(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2 and all(isinstance(text, str) for text in item)


def _dialogue(fields: dict[str, Any], messages: list[Message], first_trained: int) -> Dialogue:
    if system := _string(fields, "system"):
        if not messages or messages[0]["role"] != "system":
            messages, first_trained = [_turn("system", system), *messages], first_trained + 1
        elif messages[0]["content"] != system:
            raise UsageError("it has both 'system' and another system turn; keep one of them")
    trained = [
        index
        for index, message in enumerate(messages)
        if index >= first_trained and message["role"] == "assistant" and message.get("weight", 1)
    ]
    if not trained:
        raise UsageError("it has no reply of the assistant to train on; add one, or remove the record")
    variables = decoded(fields.get("chat_template_kwargs") or {}, "'chat_template_kwargs'")
    if not isinstance(variables, dict):
        raise UsageError(f"'chat_template_kwargs' is {shown(variables)}; it must be an object")
    return Dialogue(messages, trained, read_tools(fields.get("tools") or fields.get("functions")), variables)


def _turn_key(fields: dict[str, Any]) -> str | None:
    return next((key for key in _TURN_KEYS if key in fields), None)


def _turns(fields: dict[str, Any], key: str, role: str) -> list[Message]:
    """A list of turns, one turn, or a string that `role` says."""
    value = fields[key]
    if isinstance(value, str):
        return [_turn(role, value)]
    return read_messages([value] if isinstance(value, dict) else value, key)


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _string(fields: dict[str, Any], key: str) -> str:
    value = fields.get(key, "")
    if not isinstance(value, str):
        raise UsageError(f"{key!r} is {shown(value)}; it must be a string")
    return value

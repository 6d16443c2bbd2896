"""One turn, in any of the spellings that people use, to the message that chat templates read."""

import json
from typing import Any

from megatron.errors import UsageError

Message = dict[str, Any]  # "role", "content" as a string, and whatever else the template may read

MEDIA_KEYS = ("image", "images", "image_url", "audio", "audios", "video", "videos")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_KEYS = ("weight", "train", "training", "loss")
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "ipython": "tool",
}


def shown(value: Any) -> str:
    text = json.dumps(value, default=repr)
    return text if len(text) <= 60 else f"{text[:57]}..."


def decoded(value: Any, name: str) -> Any:
    """The value itself, or what it spells if it is a string of JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except json.JSONDecodeError as error:
        raise UsageError(f"{name} is the string {shown(value)}, which is not JSON ({error.msg})") from None


def refuse_media(fields: dict[str, Any]) -> None:
    for key in MEDIA_KEYS:
        if fields.get(key):
            raise UsageError(f"it has {key!r}, and only text can be trained on; remove the records that have media")


def read_messages(turns: Any, name: str) -> list[Message]:
    turns = decoded(turns, repr(name))
    if not isinstance(turns, list):
        raise UsageError(f'{name!r} is {shown(turns)}; it must be a list such as [{{"role": ..., "content": ...}}]')
    messages = []
    for number, turn in enumerate(turns, 1):
        try:
            messages.append(_message(decoded(turn, "it")))
        except UsageError as error:
            raise UsageError(f"turn {number} of {name!r}: {error}") from None
    return messages


def _message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise UsageError(f'it is {shown(turn)}, not an object with "role" and "content"')
    refuse_media(turn)
    fields = {key: value for key, value in turn.items() if value is not None}
    speaker = fields.pop("role" if "role" in fields else "from", None)
    content = fields.pop("content" if "content" in fields else "value", None)
    if speaker is None:
        raise UsageError(f'it has no "role" or "from", only {list(turn)}')
    role = _ROLES.get(str(speaker).lower())
    if role is None:
        raise UsageError(f"the role {shown(speaker)} is unknown; use system, user, assistant or tool")

    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if str(speaker).lower() == "function_call":
        calls, content = content, None
    if calls := decoded(calls or None, "the tool call"):
        if role != "assistant":
            raise UsageError(f"a {role} turn has tool calls, which only the assistant makes")
        fields["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    elif content is None:
        raise UsageError('it has no "content" or "value", and no tool calls')
    for key in REASONING_KEYS:
        if not isinstance(fields.get(key, ""), str):
            raise UsageError(f"{key!r} is {shown(fields[key])}; it must be a string")
    if _has_no_weight(fields, role):
        fields["weight"] = 0
    return {"role": role, "content": _text(content, role), **fields}


def _has_no_weight(fields: dict[str, Any], role: str) -> bool:
    """Whether it is a reply that is only context. Takes the keys that say so out of `fields`."""
    weights = {key: fields.pop(key) for key in _WEIGHT_KEYS if key in fields}
    for key, weight in weights.items():
        if weight not in (0, 1):
            raise UsageError(f"{key!r} is {shown(weight)}; a reply is trained on (1) or not (0), so use one of those")
        if weight and role != "assistant":
            raise UsageError(f"a {role} turn has {key!r} {shown(weight)}, but only replies are trained on; remove it")
    return role == "assistant" and not all(weights.values())


def _text(content: Any, role: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(map(_is_text_part, content)) and (content or role != "tool"):
        return "".join(part["text"] for part in content)
    for part in content if isinstance(content, list) else [content]:
        kind = str(part.get("type")) if isinstance(part, dict) else ""
        if any(medium in kind for medium in MEDIA_KEYS):
            raise UsageError(f"it has a part of type {kind!r}, and only text can be trained on; remove such records")
    if role == "tool":
        return json.dumps(content, ensure_ascii=False, default=str)
    raise UsageError(
        f'the content is {shown(content)}; it must be a string or a list of {{"type": "text", "text": ...}}'
    )


def _is_text_part(part: Any) -> bool:
    if not isinstance(part, dict) or not isinstance(part.get("text"), str):
        return False
    return part.get("type") in ("text", "input_text", "output_text") or len(part) == 1


def _tool_call(call: Any) -> dict[str, Any]:
    call = decoded(call, "a tool call")
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UsageError(f'the tool call {shown(call)} is not an object with "name" and "arguments"')
    # Templates write the arguments as JSON, and would quote a string a second time.
    given = function.get("arguments", function.get("parameters"))
    arguments = decoded(given or {}, f'"arguments" of {function["name"]}')
    if not isinstance(arguments, dict):
        raise UsageError(f'"arguments" of {function["name"]} is {shown(arguments)}; it must be an object')
    identifier = {"id": call["id"]} if call.get("id") is not None else {}
    return {**identifier, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = decoded(value or None, "'tools'")
    if not tools:
        return None
    if isinstance(tools, list):
        tools = [decoded(tool, "a tool") for tool in tools]
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise UsageError(f"'tools' is {shown(tools)}; it must be a list of JSON schemas, one for each function")
    return tools

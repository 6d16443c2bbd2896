"""Finds a model's chat template, and renders conversations with it."""

from __future__ import annotations

import inspect
import json
import re
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron.config import text_files
from megatron.data.chats.messages import Message
from megatron.data.tokenizer import auto_tokenizer
from megatron.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from megatron.config.run import TokenizerConfig

WAY_OUT = "give --chat-template a Jinja file, or a model whose template to borrow"
_DATE = re.compile(r"""\bstrftime_now\((["'])([^"'\\]*)\1\)""")


class TemplateError(UsageError):
    """The template cannot be used for any conversation."""


def chat_tokenizer(config: TokenizerConfig, template: str | None) -> PreTrainedTokenizerBase:
    """The model's tokenizer. `template` replaces its chat template: a Jinja file, or a model to borrow from."""
    if config.tokenizer_type != "HFTokenizer":
        raise UsageError(
            f"conversations need a Hugging Face tokenizer, not {config.tokenizer_type}; "
            "give --tokenizer-type HFTokenizer and --tokenizer-model"
        )
    tokenizer = auto_tokenizer(config)
    if not tokenizer.is_fast:
        raise UsageError(
            f"the tokenizer of {config.tokenizer_model} cannot tell where in a text its tokens lie, so replies "
            "cannot be found; give --tokenizer-model a folder that has a tokenizer.json"
        )
    if template is not None:
        tokenizer.chat_template = _read_template(template, config)
    return tokenizer


def _read_template(source: str, config: TokenizerConfig) -> str | dict[str, str]:
    if Path(source).is_file():
        with text_files.open_bytes(Path(source)) as file:
            content = file.read()
        try:
            template = text_files.decode(content)
        except UsageError as error:
            raise UsageError(f"--chat-template {source}: {error}") from None
        if source.endswith(".json") or "messages" not in template:
            raise UsageError(f"--chat-template {source} is not a Jinja template that reads `messages`; {WAY_OUT}")
        return template
    if source.endswith((".jinja", ".jinja2", ".j2")):
        raise UsageError(f"--chat-template {source} does not exist")
    try:
        borrowed = auto_tokenizer(replace(config, tokenizer_model=source)).chat_template
    except UsageError as error:
        raise UsageError(f"--chat-template {source} is neither a file nor a model: {error.__cause__}") from error
    if not borrowed:
        raise UsageError(f"--chat-template {source} is a model without a chat template; name an instruction-tuned one")
    return borrowed


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, has_tools: bool) -> None:
        """A model may have a second template for conversations with tools."""
        if not tokenizer.chat_template:
            raise TemplateError(f"the tokenizer of {tokenizer.name_or_path} has no chat template; {WAY_OUT}")
        try:
            source = tokenizer.get_chat_template(tools=[] if has_tools else None)
        except ValueError as error:
            raise TemplateError(f"the model has several chat templates and no default; {WAY_OUT}") from error
        self._tokenizer = tokenizer
        # Some templates write the date, which must not change halfway through a file or a pair.
        now = datetime.now()
        self.source = _DATE.sub(lambda call: json.dumps(now.strftime(call[2])), source)
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}

    def render(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None = None,
        variables: dict[str, Any] | None = None,
        prompts: bool = False,
    ) -> str:
        """The conversation as text. With `prompts`, it ends in the header of the next reply."""
        variables = variables or {}
        if reserved := self._reserved.intersection(variables):
            raise UsageError(f"'chat_template_kwargs' cannot set {min(reserved)!r}; remove it")
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self.source,
                add_generation_prompt=prompts,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise UsageError(f"the chat template fails with: {error}") from error

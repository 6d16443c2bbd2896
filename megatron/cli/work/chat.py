"""`generate --chat`: the conversation so far, and how its replies are decoded."""

import argparse
from typing import Any

from megatron.checkpointing import chat_files, hf_files
from megatron.checkpointing.source import Source
from megatron.cli.work.reply_settings import reply_settings, unfollowed
from megatron.config import arguments
from megatron.config.run import TokenizerConfig
from megatron.data.chats import chat_tokenizer, encode_prompt
from megatron.errors import UsageError


class Chat:
    """Under TP, each rank has its own, and they stay alike since all get the same prompts and replies."""

    def __init__(self, args: argparse.Namespace, source: Source) -> None:
        is_from_transformers = args.tokenizer_type == "HFTokenizer"
        tokenizer = chat_tokenizer(arguments.section(TokenizerConfig, args), None) if is_from_transformers else None
        if tokenizer is None or not tokenizer.chat_template:
            raise UsageError(
                f"the tokenizer of {args.load} has no chat template; leave out --chat to continue plain text, "
                "or teach the model a template with `finetune --chat-template`"
            )
        self._tokenizer = tokenizer
        self._turns = [] if args.system is None else [{"role": "system", "content": args.system}]
        self.encode("Hello")  # a template that fails does so before the model is loaded

        configs = {name: path.read_bytes() for name, path in source.hf_files.items() if name in hf_files.CONFIGS}
        stored = chat_files.generation_settings(configs)
        self.unfollowed = unfollowed(stored)
        self.settings = reply_settings(stored, _given_settings(args), args.greedy)
        self.settings["eos_token_id"] = [*chat_files.closing_ids(tokenizer), *chat_files.end_ids(stored)]
        if "stop_strings" in self.settings:
            self.settings["tokenizer"] = tokenizer

    def encode(self, prompt: str) -> list[int]:
        """The conversation with one more turn of the user's, up to where the reply starts."""
        return encode_prompt(self._tokenizer, [*self._turns, {"role": "user", "content": prompt}])

    def remember(self, prompt: str, reply: str) -> None:
        self._turns += [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def _given_settings(args: argparse.Namespace) -> dict[str, Any]:
    top_p = 1.0 if args.top_p == 0 else args.top_p
    given = {
        "max_new_tokens": args.max_new_tokens,
        "temperature": args.temperature,
        "top_k": args.top_k,
        "top_p": top_p,
    }
    return {name: value for name, value in given.items() if value is not None}

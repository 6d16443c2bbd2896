"""Takes from a checkpoint the model's and the tokenizer's flags that the user did not give."""

import argparse
from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

from megatron.config.arguments import section
from megatron.config.experts import CAPACITY_FIELDS, EXPERT_FIELDS
from megatron.config.flags import FLAGS
from megatron.config.longer_context import ROTARY_FIELDS, with_rotary_flags
from megatron.config.lora import NO_ADAPTER
from megatron.config.model import EXECUTION_FIELDS, ModelConfig
from megatron.config.run import TokenizerConfig

# How and in what precision a model is computed is the run's own choice, and the tokenizer has a say in the vocabulary.
_NOT_ADOPTED = (*EXECUTION_FIELDS, "fp16", "bf16", "make_vocab_size_divisible_by", "vocab_size")


def adopt(args: argparse.Namespace, model: ModelConfig, tokenizer: TokenizerConfig | None) -> list[str]:
    """Fills the model flags that were not given from a checkpoint, and the tokenizer flags unless one was named.

    Returns lines that tell the user what was taken, and what the flags change.
    """
    extended, notes = with_rotary_flags(model, {name: getattr(args, name) for name in args.given}, args.seq_length)
    stored = {name: value for name, value in asdict(extended).items() if name not in _NOT_ADOPTED}
    if "hidden_dropout" in args.given:
        del stored["embedding_dropout"]  # it has no flag, so it follows --hidden-dropout
    if "lora_rank" in args.given and not args.lora_rank:
        stored |= NO_ADAPTER
    if not model.has_experts:
        stored = {name: value for name, value in stored.items() if name not in EXPERT_FIELDS}
    elif args.given.intersection(CAPACITY_FIELDS):
        del stored["moe_token_dropping"]  # these flags ask for the limit, unless another turns it off
    stored |= _adopted_tokenizer(args, tokenizer)
    taken = {name: value for name, value in stored.items() if name not in args.given | args.left_to_script}
    vars(args).update(taken)
    changeable = (*ROTARY_FIELDS, "max_position_embeddings")
    derived = [name for name in changeable if getattr(extended, name) != getattr(model, name)]
    return [_describe_adopted({name: value for name, value in taken.items() if name not in derived}), *notes]


def _adopted_tokenizer(args: argparse.Namespace, stored: TokenizerConfig | None) -> dict[str, Any]:
    names_tokenizer = args.given & {"tokenizer_type", "vocab_file", "merge_file", "tokenizer_model"}
    if stored is None or names_tokenizer:
        return {}
    return {name: value for name, value in asdict(stored).items() if name not in args.given}


def chosen_tokenizer(args: argparse.Namespace, stored: TokenizerConfig | None) -> TokenizerConfig:
    """The one that the run will have after `adopt`."""
    return section(TokenizerConfig, args, **_adopted_tokenizer(args, stored))


def _describe_adopted(taken: Mapping[str, Any]) -> str:
    """The dropout, and whatever else differs from its default."""
    defaults = {field.name: field.default for config in (ModelConfig, TokenizerConfig) for field in fields(config)}
    shown = [
        FLAGS[name].spell(value) if name in FLAGS else f"{name}={value}"
        for name, value in taken.items()
        if value != defaults[name] or name in ("attention_dropout", "hidden_dropout")
    ]
    return f"taken from the checkpoint: {' '.join(shown) or 'nothing, since the flags say it all'}"

"""Sampling with an assistant that has another tokenizer, when a model is split by TP.

transformers then cuts the assistant's head down to the words that both tokenizers have. It reads the head's whole
weight, and orders the rows as `get_vocab` lists the words.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from megatron.inference.body import Head
from megatron.parallel.group import Group


@contextmanager
def same_assistant_on_all_ranks(ranks: Group, options: Mapping[str, Any]) -> Iterator[None]:
    """`ranks` split the model that generates, and `options` are the keywords of its `generate`."""
    assistant, tokenizer = options.get("assistant_model"), options.get("assistant_tokenizer")
    head = getattr(assistant, "lm_head", None)
    with ExitStack() as stack:
        is_split = isinstance(head, Head) and head.ranks.size > 1
        if isinstance(head, Head) and is_split:
            stack.enter_context(_with_method(assistant, "get_output_embeddings", head.gathered))
        if tokenizer is not None and (ranks.size > 1 or is_split):
            # A fast tokenizer lists its words in another order in each process.
            stack.enter_context(_with_method(tokenizer, "get_vocab", partial(_ordered_by_id, tokenizer.get_vocab)))
        yield


def _ordered_by_id(get_vocab: Callable[[], dict[str, int]]) -> dict[str, int]:
    return dict(sorted(get_vocab().items(), key=lambda entry: entry[1]))


@contextmanager
def _with_method(owner: object, name: str, method: Callable[[], nn.Module | dict[str, int]]) -> Iterator[None]:
    attributes = vars(owner)
    earlier = attributes.get(name)
    attributes[name] = method
    try:
        yield
    finally:
        if earlier is None:
            del attributes[name]
        else:
            attributes[name] = earlier

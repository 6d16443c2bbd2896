"""Megatron-DeepSpeed's path to the tokenizers."""

from megatron.data.tokenizer import Tokenizer, build_tokenizer

__all__ = ["Tokenizer", "build_tokenizer"]

"""Megatron-DeepSpeed's other path to generation."""

from megatron.compat.generation import beam_search, beam_search_and_post_process, generate, generate_and_post_process

__all__ = ["beam_search", "beam_search_and_post_process", "generate", "generate_and_post_process"]

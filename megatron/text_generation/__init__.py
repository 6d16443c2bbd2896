"""Megatron-DeepSpeed's path to generation."""

from megatron.lazy import lazy_names

__getattr__ = lazy_names(
    __name__,
    {"megatron.compat.generation": "generate generate_and_post_process beam_search beam_search_and_post_process"},
)

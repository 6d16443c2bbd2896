"""Megatron-DeepSpeed's path to its dataset of instructions."""

from megatron.lazy import lazy_names

__getattr__ = lazy_names(__name__, {"megatron.compat.prompt_dataset": "SupervisedDataset PROMPT_DICT"})

"""Megatron-DeepSpeed's formats, in and out."""

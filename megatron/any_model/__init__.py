"""Sequence parallelism for a transformers decoder, which keeps its own modules and weights."""

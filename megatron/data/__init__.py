"""Tokenizers, preprocessing and sample order."""

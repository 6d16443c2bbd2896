"""Checkpoints of logical tensors, which open in any layout."""

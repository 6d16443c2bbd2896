"""Copies from the host to a GPU that do not make the host wait."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """What `tensor.to(device)` gives. From ordinary host memory, that call waits for every kernel in the queue."""
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    # A copy even of a pinned tensor, since its owner may change it before the GPU has read it.
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor)
    return pinned.to(device, non_blocking=True)

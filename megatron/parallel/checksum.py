"""One number by which ranks can tell whether they hold the same tensors."""

import zlib

import torch
from torch import Tensor


def checksum(*tensors: Tensor | None) -> int:
    """Of the shapes and the contents. It is never negative."""
    value = 0
    for tensor in tensors:
        value = zlib.crc32(repr(None if tensor is None else tensor.shape).encode(), value)
        if tensor is not None:
            flat = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).flatten()
            value = zlib.crc32(flat.view(torch.uint8).numpy().data, value)
    return value

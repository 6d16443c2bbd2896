"""Which places of the cache a new token sees, in the form that torch's attention takes without a copy."""

import torch
from torch import Tensor

_ALIGNMENT = 16  # torch's memory-efficient attention copies a bias whose rows are not aligned


class StepMask:
    """`update` makes it anew from what `length` and `visible` hold then."""

    bias: Tensor  # [b or 1, 1, 1, places], -inf where hidden
    sees_any: Tensor  # [b or 1, 1, 1, 1]

    def __init__(self, length: Tensor, visible: Tensor | None, window: int, keys: Tensor) -> None:
        self._length, self._visible, self._window, self._capacity = length, visible, window, len(keys)
        self.zero = keys.new_zeros(())

    def update(self) -> None:
        # A GPU is not asked how far the cache is filled: a graph must have the same shapes in every step.
        places = int(self._length) + 1 if self._length.is_cpu else self._capacity
        age = self._length - torch.arange(places, device=self._length.device)
        seen = ((age >= 0) & (age < self._window))[None, None, None]
        if self._visible is not None:
            seen = seen & self._visible[:, None, None, :places]
        padded = self.zero.new_full((len(seen), 1, 1, places + -places % _ALIGNMENT), -torch.inf)
        self.bias = padded[..., :places].masked_fill_(seen, 0)
        self.sees_any = seen.any(3, keepdim=True)

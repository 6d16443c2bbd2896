"""Which queries see which keys, said in a few numbers."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from megatron.kernels.transfer import to_device


@dataclass(frozen=True, eq=False)
class Mask:
    """A query sees a key only if every rule that is set allows it.

    The segments may lie on the host whatever the queries' device. Attention then plans without waiting for a GPU.
    """

    causal: bool = True
    query_offset: int = 0  # query i stands where key i + query_offset stands
    window: int | None = None  # a key is hidden from this many positions back
    query_segments: Tensor | None = None  # [b, queries]; 0 is padding, and equal ids see each other
    key_segments: Tensor | None = None  # [b, keys]
    explicit: Tensor | None = None  # [b or 1, heads or 1, queries, keys]; True hides, and floats are added
    # Every layer gets the same mask, so its tiles are worked out once.
    plans: dict[tuple[int | str, ...], Any] = field(default_factory=dict, init=False, repr=False)

    def for_heads(self, heads: range) -> "Mask":
        """The mask of some of the query heads."""
        if self.explicit is None or self.explicit.size(1) in (1, len(heads)):
            return self
        return replace(self, explicit=self.explicit[:, heads.start : heads.stop])

    def with_window(self, window: int | None) -> "Mask":
        """A mask that replaces causality replaces the window too."""
        if window is None or not self.causal:
            return self
        return self.plans.setdefault(("window", window), replace(self, window=window))

    def block(self, queries: range, keys: range) -> "Mask":
        """The mask of some of the queries and some of the keys."""
        rows, columns = slice(queries.start, queries.stop), slice(keys.start, keys.stop)
        return replace(
            self,
            query_offset=self.query_offset + queries.start - keys.start,
            query_segments=None if self.query_segments is None else self.query_segments[:, rows],
            key_segments=None if self.key_segments is None else self.key_segments[:, columns],
            explicit=None if self.explicit is None else self.explicit[:, :, rows, columns],
        )

    def hidden(self, batch: slice, queries: slice, keys: slice, device: torch.device) -> Tensor:
        """True for the hidden pairs of one block, as [b or 1, heads or 1, queries, keys]."""
        query_at = torch.arange(queries.start, queries.stop, device=device)[:, None] + self.query_offset
        key_at = torch.arange(keys.start, keys.stop, device=device)
        hidden = torch.zeros(1, 1, len(query_at), len(key_at), dtype=torch.bool, device=device)
        if self.causal:
            hidden |= key_at > query_at
        if self.window is not None:
            hidden |= key_at <= query_at - self.window
        if self.query_segments is not None and self.key_segments is not None:
            own = to_device(self.query_segments[batch, None, queries, None], device)
            theirs = to_device(self.key_segments[batch, None, None, keys], device)
            hidden = hidden | (own != theirs) | (own == 0)
        block = self._explicit_block(batch, queries, keys)
        if block is None:
            return hidden
        # The lowest finite value is the usual spelling of "hidden" in a float mask.
        return hidden | (block if block.dtype == torch.bool else block <= torch.finfo(block.dtype).min)

    def addend(self, batch: slice, queries: slice, keys: slice) -> Tensor | None:
        """What a float mask adds to one block's scores."""
        block = self._explicit_block(batch, queries, keys)
        return None if block is None or block.dtype == torch.bool else block

    def bias(self, batch: slice, queries: slice, keys: slice, dtype: torch.dtype, device: torch.device) -> Tensor:
        """The whole mask of one block as something to add to its scores."""
        hidden = self.hidden(batch, queries, keys, device)
        bias = torch.zeros(hidden.shape, dtype=dtype, device=device)
        addend = self.addend(batch, queries, keys)
        if addend is not None:
            bias += addend
        return bias.masked_fill_(hidden, -torch.inf)

    def _explicit_block(self, batch: slice, queries: slice, keys: slice) -> Tensor | None:
        if self.explicit is None:
            return None
        return self.explicit[batch if self.explicit.size(0) > 1 else slice(None), :, queries, keys]

"""The cache that a script passes to the model as `inference_params`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from megatron.errors import UsageError


@dataclass
class InferenceParams:
    """The model writes at the offsets, and the caller advances them."""

    max_batch_size: int
    max_sequence_len: int
    sequence_len_offset: int = 0
    batch_size_offset: int = 0
    key_value_memory_dict: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # by layer number

    def swap_key_value_dict(self, batch_idx: Sequence[int] | Tensor) -> None:
        """Row i goes on from what row `batch_idx[i]` has read, as in beam search."""
        if not self.key_value_memory_dict:
            raise UsageError("inference_params has no rows to swap yet; pass it to the model first")
        if len(batch_idx) != self.max_batch_size:
            raise UsageError(f"batch_idx names {len(batch_idx)} rows, but inference_params has {self.max_batch_size}")
        for layer, (keys, values) in self.key_value_memory_dict.items():
            self.key_value_memory_dict[layer] = keys[:, batch_idx], values[:, batch_idx]

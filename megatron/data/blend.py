"""Several datasets, interleaved by weight."""

from collections.abc import Sequence

import numpy as np
from torch.utils.data import Dataset

from megatron.data.cache import IndexCache
from megatron.data.core import index_builders
from megatron.data.windows import GPTDataset, Sample


class BlendedDataset(Dataset[Sample]):
    """Each position takes the next sample of the part that is furthest behind its share."""

    def __init__(self, parts: Sequence[GPTDataset], shares: Sequence[float], size: int, cache: IndexCache) -> None:
        self.parts = parts
        self.dataset_index, self.dataset_sample_index = cache.get(
            (tuple(shares), size), ("dataset_index", "dataset_sample_index"), lambda: _interleave(shares, size)
        )

    def __len__(self) -> int:
        return len(self.dataset_index)

    def __getitem__(self, index: int) -> Sample:
        part = self.parts[self.dataset_index[index]]
        # Rounding can draw a few more samples from a part than it was built to hold.
        return part[int(self.dataset_sample_index[index]) % len(part)]


def _interleave(shares: Sequence[float], size: int) -> tuple[np.ndarray, np.ndarray]:
    parts, positions = np.zeros(size, np.int16), np.zeros(size, np.int64)
    # Normalised a second time, as Megatron-DeepSpeed does: the last bit decides ties.
    weights = np.array(shares) / np.sum(shares)
    index_builders().build_blending_indices(parts, positions, weights, len(shares), size, False)
    return parts, positions

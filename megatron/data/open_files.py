"""Keeps the most recently used files mapped. A map holds a file descriptor, and a blend may have thousands of files."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

MOST_OPEN = 256  # a quarter of the usual limit


class MappedArray:
    """Calling it gives the array, which `open_array` maps again if it has been let go. Do not hold on to the result."""

    def __init__(self, open_array: Callable[[], np.ndarray]) -> None:
        self.open_array = open_array

    def __call__(self) -> np.ndarray:
        return _opened(self)


@lru_cache(MOST_OPEN)
def _opened(array: MappedArray) -> np.ndarray:
    return np.asarray(array.open_array())  # a plain array is several times as fast to index as a memmap

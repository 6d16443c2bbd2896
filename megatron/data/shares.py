"""The weights in `--split` and in a blend's `--data-path`."""

import math
import re
from collections.abc import Sequence
from itertools import accumulate, pairwise

from megatron.errors import UsageError


def _normalise(words: Sequence[str]) -> list[float]:
    weights = [float(word) for word in words]
    *_, total = accumulate(weights)  # sum() rounds differently from Python 3.12 on.
    if min(weights) < 0 or not 0 < total < math.inf:
        raise ValueError(weights)
    return [weight / total for weight in weights]


def split_ranges(split: str, sequences: int) -> list[range]:
    """The sequences that `--split` gives to training, validation and test."""
    words = re.split("[,/]", split)
    problem = f"--split {split!r} must be one to three weights, none negative and not all zero, such as 90,5,5"
    if len(words) > 3:
        raise UsageError(problem)
    try:
        shares = _normalise([*words, "0", "0"][:3])
    except ValueError as error:
        raise UsageError(problem) from error
    ends = list(accumulate(round(share * sequences) for share in shares))
    excess = ends[-1] - sequences
    bounds = [0, *(max(0, end - excess) for end in ends)]
    return [range(start, stop) for start, stop in pairwise(bounds)]


def weighted_prefixes(flag: str, words: Sequence[str]) -> list[tuple[float, str]]:
    """The share and prefix of each dataset that a path flag gives a weight above zero."""
    words = [str(word).strip() for word in words]
    if len(words) == 1:
        return [(1.0, words[0])]
    try:
        parts = list(zip(_normalise(words[::2]), words[1::2], strict=True))
    except ValueError as error:
        raise UsageError(
            f"{flag} {' '.join(words)} must be one dataset, or a weight before each of several, "
            "none negative and not all zero, such as 0.7 books 0.3 code"
        ) from error
    return [(share, prefix) for share, prefix in parts if share]

"""Flags are checked against a number of ranks, of which a layout has not yet made some data parallel."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial

from megatron.config.rank_counts import parse_for_first

MOST_RANKS = 2**14
Parse = Callable[[Sequence[str], int], argparse.Namespace]  # of the user's flags and these, for so many ranks


def parse_for_some_ranks(parse: Parse, ranks: int) -> argparse.Namespace:
    """A DeepSpeed JSON with all three batch sizes suits only one number of data-parallel ranks."""
    return parse_for_first(partial(parse, []), reversed(divisors(ranks)))


def divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]

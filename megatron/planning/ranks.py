"""Flags are checked against a number of ranks, of which a layout has not yet made some data parallel."""

import argparse
from collections.abc import Callable, Iterable, Sequence

from megatron.errors import UsageError

MOST_RANKS = 2**14
Parse = Callable[[Sequence[str], int], argparse.Namespace]  # of the user's flags and these, for so many ranks


def parse_for_some_ranks(parse: Parse, ranks: int) -> argparse.Namespace:
    """A DeepSpeed JSON with all three batch sizes suits only one number of data-parallel ranks."""
    return parse_for_first(parse, reversed(divisors(ranks)))


def parse_for_first(parse: Parse, rank_counts: Iterable[int]) -> argparse.Namespace:
    """The user's flags, for the first number of ranks that they suit."""
    errors = []
    for count in rank_counts:
        try:
            return parse([], count)
        except UsageError as error:
            errors.append(error)
    raise errors[0]


def divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]

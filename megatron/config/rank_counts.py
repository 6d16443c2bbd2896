"""Parses flags where no launcher has chosen the ranks. A DeepSpeed JSON may suit only one number of them."""

import argparse
from collections.abc import Callable, Iterable

from megatron.errors import UsageError

_MOST_MULTIPLES = 64


def parse_for_first(parse: Callable[[int], argparse.Namespace], counts: Iterable[int]) -> argparse.Namespace:
    """For the first count that the flags suit. If they suit none, the error is that of the first."""
    errors = []
    for count in counts:
        try:
            return parse(count)
        except UsageError as error:
            errors.append(error)
    raise errors[0]


def parse_for_first_multiple(parse: Callable[[int], argparse.Namespace], fewest: int) -> argparse.Namespace:
    return parse_for_first(parse, range(fewest, fewest * _MOST_MULTIPLES + 1, fewest))

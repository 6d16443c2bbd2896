"""The values that a config's field may take, declared in its annotation.

`seq_length: Positive[int]` and `optimizer: Annotated[str, one_of("adam", "sgd")]` are checked when the config is
built. The field's flag reads its type, its choices and its default from the same line.
"""

import math
from collections.abc import Callable
from dataclasses import Field, dataclass, fields
from typing import Annotated, Any, TypeVar

from megatron.errors import UsageError


def flag(field: str) -> str:
    """How a field is spelled on the command line, for messages."""
    return "--" + field.replace("_", "-")


def multiples_near(value: int, unit: int) -> str:
    """The multiples of `unit` on either side of `value`, for messages."""
    below = value // unit * unit
    return f"{below} or {below + unit}" if below else str(unit)


@dataclass(frozen=True)
class Rule:
    wanted: str  # completes "--flag must be ..."
    accepts: Callable[[Any], bool]
    choices: tuple[Any, ...] | None = None


def one_of(*choices: object) -> Rule:
    return Rule(f"one of {', '.join(map(str, choices))}", lambda value: value in choices, choices)


def _is_size(value: object) -> bool:
    return isinstance(value, int) and value >= 1


T = TypeVar("T")
Size = Annotated[int, Rule("a positive whole number", _is_size)]
SizeOrUnset = Annotated[T, Rule("a positive whole number", lambda value: not value or _is_size(value))]
Positive = Annotated[T, Rule("positive", lambda value: 0 < value < math.inf)]
NotNegative = Annotated[T, Rule("0 or more", lambda value: 0 <= value < math.inf)]
Fraction = Annotated[T, Rule("at least 0 and below 1", lambda value: 0 <= value < 1)]


def rules_of(field: Field[Any]) -> list[Rule]:
    return [each for each in getattr(field.type, "__metadata__", ()) if isinstance(each, Rule)]


@dataclass(frozen=True, kw_only=True)
class Config:
    """A config that checks each field against its rules. A field whose default is None may always be None."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            for rule in rules_of(field):
                if not rule.accepts(value):
                    raise UsageError(f"{flag(field.name)} must be {rule.wanted}, not {value!r}")

    def as_flags(self, *names: str) -> list[str]:
        """Those of the named fields that are neither None nor 0, as they are typed on the command line."""
        return [f"{flag(name)} {getattr(self, name)}" for name in names if getattr(self, name)]

"""Numbers, booleans and dtypes, in each spelling that DeepSpeed takes."""

import json
import math
from contextlib import suppress
from typing import Any

from megatron.errors import UsageError

_DTYPE_NAMES = {
    "fp32": ("float32", "torch.float32", "float"),
    "bf16": ("bfloat16", "torch.bfloat16"),
    "fp16": ("float16", "torch.float16", "half"),
}
# The words that DeepSpeed's config classes read as booleans.
_TRUE_WORDS = ("true", "t", "yes", "y", "on", "1")
_FALSE_WORDS = ("false", "f", "no", "n", "off", "0")


def checked(key: str, value: Any, kind: type, least: int = 0) -> Any:
    """The value as a `kind`, which is bool, int or float."""
    if kind is bool:
        switch = as_boolean(value)
        if not isinstance(switch, bool):
            raise UsageError(f"{key} must be true or false, not {json.dumps(value)}")
        return switch
    number = as_number(value)
    is_in_range = type(number) in (int, float) and least <= number < math.inf
    if not is_in_range or kind(number) != number:
        expected = "a whole number" if kind is int else "a number"
        raise UsageError(f"{key} must be {expected}, {least} or more, not {json.dumps(value)}")
    return kind(number)


def checked_dtype(key: str, value: object) -> str:
    for dtype, other_names in _DTYPE_NAMES.items():
        if str(value).lower() in (dtype, *other_names):
            return dtype
    raise UsageError(f"{key} {json.dumps(value)} is not built; use {' or '.join(_DTYPE_NAMES)}")


def as_boolean(value: object) -> object:
    """True or False for each of their spellings, and any other value as it is."""
    if value == 1 or str(value).lower() in _TRUE_WORDS:
        return True
    if value == 0 or str(value).lower() in _FALSE_WORDS:
        return False
    return value


def as_number(value: Any) -> Any:
    """The number that a string holds, and any other value as it is."""
    if isinstance(value, str):
        with suppress(ValueError):
            return int(value) if value.isdecimal() else float(value)
    return value

"""A flag, and the kinds of row that declare one."""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from enum import Enum
from functools import partial
from typing import Any, get_args, get_origin, get_type_hints

from megatron.config.flags.features import Feature
from megatron.config.rules import rules_of
from megatron.config.run import RunConfig

FIELDS: Mapping[str, Field[Any]] = {
    each.name: each for config in get_type_hints(RunConfig).values() for each in fields(config)
}


class Kind(Enum):
    BUILT = "built"  # the note says what it does
    NO_OP = "no-op"  # the note says why it cannot change results
    SETTING = "setting"  # the note is the feature that it belongs to, which is off
    REFUSED = "refused"  # the note is the feature that is missing; the default value is accepted


@dataclass(frozen=True, kw_only=True)
class Flag:
    kind: Kind
    names: tuple[str, ...]
    note: str | Feature
    dest: str
    default: Any
    type: Callable[[str], Any] | None  # None: a switch
    nargs: str | None = None
    choices: tuple[Any, ...] | None = None
    unbuilt_choices: Mapping[str, Feature] = field(default_factory=dict)

    def spell(self, value: object) -> str:
        """The flag as it is typed to give it this value."""
        if self.type is None:
            return self.names[0]
        values = value if isinstance(value, list | tuple) else [value]
        return " ".join([self.names[0], *map(str, values)])

    def missing_feature(self, value: Any) -> Feature | None:
        """What would have to be built for this value to work."""
        if self.unbuilt_choices:
            return self.unbuilt_choices.get(value)
        if self.kind is not Kind.REFUSED or not isinstance(self.note, Feature):
            return None
        return None if self._is_default(value) else self.note

    def _is_default(self, value: object) -> bool:
        if isinstance(value, list):  # one value for each layer, as in `--num-experts 1 1`
            return set(value) == set(self.default or ())
        return value == self.default


def built(
    name: str,
    note: str,
    *,
    dest: str | None = None,
    none_by_default: bool = False,
    unbuilt_choices: Mapping[str, Feature] | None = None,
    **overrides: Any,
) -> Flag:
    """A flag that sets a config's field, which gives it its type, its choices and its default.

    `dest` names the field, if the flag's name does not. With `none_by_default` the parsed value is None unless the
    flag is typed, as in Megatron-DeepSpeed; the config then takes the field's default.
    """
    dest = dest or _dest(name)
    if dest not in FIELDS:
        dest = dest.removeprefix("no_")  # --no-data-sharding turns data_sharding off
    declared = FIELDS[dest]
    value_type, is_tuple = _value_type(declared.type)
    options: dict[str, Any] = {"type": None if value_type is bool else value_type, "nargs": "*" if is_tuple else None}
    for rule in rules_of(declared):
        if rule.choices:
            options["choices"] = rule.choices
    options |= overrides
    if unbuilt_choices:
        options["choices"] = (*options["choices"], *unbuilt_choices)
        options["unbuilt_choices"] = unbuilt_choices
    options.setdefault("default", None if none_by_default or declared.default is MISSING else declared.default)
    return Flag(kind=Kind.BUILT, names=(name,), note=note, dest=dest, **options)


def _value_type(annotation: Any) -> tuple[type, bool]:
    """The type inside `Annotated[...]`, `... | None` and `tuple[...]`, and whether there was a tuple."""
    is_tuple = False
    while get_args(annotation):
        is_tuple = is_tuple or get_origin(annotation) is tuple
        annotation = get_args(annotation)[0]
    return annotation, is_tuple


def _without_field(
    kind: Kind, name: str, default: Any, note: str | Feature, *, also: str | None = None, **options: Any
) -> Flag:
    """A flag that no config has a field for, so its row states the default. `also` is a second spelling.

    The default gives the type: `False` or `None` is a switch that turns something on, `True` is one that turns it
    off, and a bare type takes a value and defaults to None.
    """
    dest = _dest(name)
    if default is True:
        dest = dest.removeprefix("no_")
    if isinstance(default, type):
        value_type, default = default, None
    elif default is None or isinstance(default, bool):
        value_type = None
    else:
        value_type = type(default)
    names = (name, also) if also else (name,)
    options = {"dest": dest, "type": value_type} | options
    return Flag(kind=kind, names=names, default=default, note=note, **options)


def _dest(name: str) -> str:
    return name.removeprefix("--").replace("-", "_")


indirect = partial(_without_field, Kind.BUILT)  # it works through other flags, or through DeepSpeed's options
no_op = partial(_without_field, Kind.NO_OP)
setting = partial(_without_field, Kind.SETTING)
refused = partial(_without_field, Kind.REFUSED)

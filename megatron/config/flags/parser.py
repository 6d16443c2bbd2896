"""The table of flags as an argparse parser."""

import argparse
import copy
from collections.abc import Mapping, Sequence
from typing import Any

from megatron.config.flags.rows import Flag, Kind
from megatron.config.flags.table import FLAGS, SECTIONS
from megatron.errors import Parser


def build_parser(conflict_handler: str = "error") -> argparse.ArgumentParser:
    parser = Parser(
        usage="%(prog)s FLAGS",
        description="Train a GPT or Llama model.",
        allow_abbrev=False,
        conflict_handler=conflict_handler,
    )
    for title, flags in SECTIONS.items():
        group = parser.add_argument_group(title)
        for flag in flags:
            default = copy.copy(flag.default)  # a script may change a list in place
            group.add_argument(*flag.names, dest=flag.dest, default=default, help=_help(flag), **_value_options(flag))
    return parser


def show_only(parser: argparse.ArgumentParser, dests: Sequence[str], notes: Mapping[str, str] | None = None) -> None:
    """Leaves the table's other flags out of --help. `notes` replace what it says of some of these."""
    for action in parser._actions:  # argparse has no public list of them
        if action.dest in FLAGS and action.dest not in dests:
            action.help = argparse.SUPPRESS
        elif notes and action.dest in notes:
            action.help = notes[action.dest]


def describe_only(parser: argparse.ArgumentParser, texts: Mapping[str, str | None]) -> None:
    """`show_only`, for a command in which some flags mean something else. None keeps the table's text."""
    show_only(parser, list(texts))
    for action in parser._actions:
        action.help = texts.get(action.dest) or action.help


def _value_options(flag: Flag) -> dict[str, Any]:
    if flag.type is None:
        return {"action": "store_const", "const": not flag.default}
    metavar = None if flag.choices else flag.type.__name__.upper()
    return {"type": flag.type, "nargs": flag.nargs, "choices": flag.choices, "metavar": metavar}


def _help(flag: Flag) -> str:
    if flag.kind is Kind.NO_OP:
        return f"No effect. {flag.note}"
    if flag.kind is Kind.SETTING:
        return f"No effect. A setting of {flag.note}"
    if flag.kind is Kind.REFUSED:
        return f"Not built: {flag.note}"
    if flag.type is None or flag.default in (None, ""):
        return str(flag.note)
    return f"{flag.note} (default: {flag.default})"

"""Reads the records of JSON Lines, JSON lists and tables, each with its place in the file."""

import codecs
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from megatron.config import text_files
from megatron.config.text_files import TABLES, holds_records
from megatron.data import inputs
from megatron.errors import UsageError

_WHITESPACE = re.compile(r"\s*")
_LONGEST_LITERAL = 16  # An error this near the end of what was read may only be a `false` or an escape cut in two.


def find_chat_files(names: Sequence[str]) -> list[Path]:
    if not names:
        raise UsageError("there are no conversations to read; name their files with --data-path")
    for name in names:
        path = Path(name)
        is_prefix = not path.exists() and Path(f"{name}.idx").exists()
        is_folder = path.is_dir() and any(path.glob("*.idx")) and not any(map(holds_records, path.rglob("*")))
        if is_prefix or is_folder or path.suffix in (".idx", ".bin"):
            raise UsageError(
                f"{name} is an indexed dataset, which has no turns; fine-tuning reads conversations as JSON Lines, "
                "a JSON list or Parquet, with no preprocessing. To train on plain text, use `pretrain`"
            )
    paths = [path for name in names for path in inputs.find_files(name, "--data-path")]
    for path in paths:
        if not path.is_file():
            raise UsageError(f"{path} is not a regular file, and every rank must read it; save it to a file first")
    return paths


def place(path: Path, number: int) -> str:
    return f"{path}, {'row' if path.suffix.lower() in TABLES else 'line'} {number}"


def read_records(path: Path) -> Iterator[tuple[int, Any]]:
    """Each record, after its row or the line on which it starts."""
    if path.suffix.lower() in TABLES:
        return _table_rows(path)
    with text_files.open_bytes(path) as file:
        start = file.read(4096).removeprefix(codecs.BOM_UTF8).lstrip()
    return _list_items(path) if start.startswith(b"[") else _json_lines(path)


def _table_rows(path: Path) -> Iterator[tuple[int, Any]]:
    for chunk in inputs.read_chunks([path], keys=None):
        yield from enumerate(map(_without_nulls, chunk.lines), chunk.first_line)


def _without_nulls(value: Any) -> Any:
    """Arrow gives each struct the fields of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    with text_files.open_bytes(path) as file:
        for number, line in enumerate(file, 1):
            try:
                if text := text_files.decode(line).rstrip():
                    yield number, json.loads(text)
            except UsageError as error:
                raise UsageError(f"{place(path, number)}: {error}") from None
            except json.JSONDecodeError as error:
                raise UsageError(
                    f"{place(path, number)}: not JSON ({error.msg}: column {error.colno}); "
                    "write one record on each line, or one JSON list of all records"
                ) from None


def _list_items(path: Path) -> Iterator[tuple[int, Any]]:
    # Bytes that are not UTF-8 become surrogates, which are refused with the record that holds them.
    with text_files.open_bytes(path) as file, io.TextIOWrapper(file, "utf-8-sig", "surrogateescape") as text:  # type: ignore[type-var]
        reader = _ListReader(text, path)
        reader.take("[")
        while reader.peek() != "]":
            yield reader.line, reader.value()
            if reader.peek() != "]":
                reader.take(",")
        reader.take("]")
        if reader.peek():
            raise UsageError(
                f"{place(path, reader.line)}: there is more after the JSON list has ended; "
                'write one list of all records, or one object on each line, such as {"messages": [...]}'
            )


class _ListReader:
    """Walks through a JSON list. `json.load` would hold all of it in memory, and tell no record's line."""

    def __init__(self, file: io.TextIOBase, path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._position = "", 0
        self._decoder = json.JSONDecoder()
        self.line = 1

    def peek(self) -> str:
        """Skip whitespace, and return the next character, or nothing at the end of the file."""
        while True:
            if blank := _WHITESPACE.match(self._text, self._position):
                self._advance(blank.end())
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def take(self, character: str) -> None:
        found = self.peek()
        if found != character:
            problem = f"has {found!r} where {character!r} belongs" if found else "ends before its closing ']'"
            raise UsageError(f"{place(self._path, self.line)}: the JSON list {problem}")
        self._advance(self._position + 1)

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_LITERAL
                if may_go_on and self._read_more():
                    continue
                line = self.line + self._text.count("\n", self._position, error.pos)
                raise UsageError(
                    f"{place(self._path, self.line)}: this record is not JSON ({error.msg}: line {line})"
                ) from None
            self._advance(end)
            return value

    def _advance(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        more = self._file.read(max(inputs.CHUNK_BYTES, len(self._text) - self._position))
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)

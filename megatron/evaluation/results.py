"""What an evaluation found, as tables and as JSON. Losses are in nats."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from megatron.config import text_files
from megatron.errors import UsageError


@dataclass
class Bucket:
    first: int  # position, counted from 0
    last: int
    tokens: int
    loss: float


@dataclass
class Loss:
    seq_length: int
    windows: int
    documents_read: int
    documents_skipped: int
    packed: bool
    mean: float
    buckets: list[Bucket]


@dataclass
class Cell:
    length: int
    depth: float
    trials: int
    right: int
    key_loss: float  # summed over a key's tokens, and averaged over the trials


@dataclass
class Retrieval:
    seed: int
    cells: list[Cell]

    @property
    def depths(self) -> list[float]:
        return sorted({cell.depth for cell in self.cells})

    @property
    def by_length(self) -> dict[int, list[Cell]]:
        lengths = sorted({cell.length for cell in self.cells})
        return {length: [cell for cell in self.cells if cell.length == length] for length in lengths}


@dataclass
class Results:
    label: str
    model: str
    dtype: str
    rotary: dict[str, Any]  # the settings that the flags changed
    loss: Loss | None = None
    passkey: Retrieval | None = None


def write_json(results: Results, path: Path) -> None:
    path.write_text(json.dumps(asdict(results), indent=2) + "\n")


def read_json(path: Path) -> Results:
    with text_files.open_bytes(path) as file:
        content = file.read()
    try:
        values = json.loads(content)
        loss, passkey = values["loss"], values["passkey"]
        if loss:
            values["loss"] = Loss(**loss | {"buckets": [Bucket(**_numbers(each)) for each in loss["buckets"]]})
        if passkey:
            values["passkey"] = Retrieval(passkey["seed"], [Cell(**_numbers(each)) for each in passkey["cells"]])
        return Results(**values)
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} holds no results of evaluate; give a file that its --output wrote") from error


def _numbers(row: Any) -> dict[str, Any]:
    if not all(isinstance(value, int | float) for value in dict(row).values()):
        raise TypeError(row)
    return row


def loss_table(loss: Loss) -> str:
    text = f"documents read: {loss.documents_read}, "
    text += "packed end to end" if loss.packed else f"skipped as shorter than a window: {loss.documents_skipped}"
    rows = [[f"{each.first}-{each.last}", str(each.tokens), f"{each.loss:.4f}"] for each in loss.buckets]
    rows.append(["all", str(loss.windows * loss.seq_length), f"{loss.mean:.4f}"])
    title = f"Loss by position (windows: {loss.windows}; {text})"
    return _table(title, [["positions", "tokens", "loss"], *rows])


def passkey_table(passkey: Retrieval) -> str:
    rows = [["length", *(f"depth {depth:g}" for depth in passkey.depths), "all"]]
    for length, cells in passkey.by_length.items():
        share = sum(cell.right for cell in cells) / sum(cell.trials for cell in cells)
        scores = [f"{cell.right}/{cell.trials} ({cell.key_loss:.2f})" for cell in cells]
        rows.append([str(length), *scores, f"{share:.0%}"])
    return _table("Passkeys retrieved (and the key's loss)", rows)


def _table(title: str, rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["   ".join(map(str.rjust, row, widths)) for row in rows]
    return "\n".join([title, *lines, ""])

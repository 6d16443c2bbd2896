"""Where a run's output and results go: to the terminal and, if there is a folder, to two files in it."""

import sys
from pathlib import Path

OUTPUT, SUMMARY = "output.log", "results.txt"


class Results:
    """Nothing is buffered or overwritten, so a killed run keeps what it had and a later run adds to it."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        if folder:
            folder.mkdir(parents=True, exist_ok=True)

    def write(self, output: bytes) -> None:
        self._append(OUTPUT, output)
        sys.stdout.buffer.write(output)
        sys.stdout.buffer.flush()

    def say(self, line: str) -> None:
        self.write(f"{line}\n".encode())

    def record(self, line: str) -> None:
        """Add a line to the summary."""
        self._append(SUMMARY, f"{line}\n".encode())

    def _append(self, name: str, data: bytes) -> None:
        if self.folder:
            with (self.folder / name).open("ab") as file:
                file.write(data)

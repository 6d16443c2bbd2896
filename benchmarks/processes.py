"""Runs a command under a time limit, passes its output on as it comes, and leaves none of its processes behind."""

import math
import os
import signal
import subprocess
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

GRACE_SECONDS = 5  # for Python to print where it was, and for pytest to print the failures so far


def run_limited(
    command: Sequence[str],
    *,
    seconds: float,
    folder: Path,
    environment: Mapping[str, str],
    write: Callable[[bytes], None],
) -> int | None:
    """The command's exit status, or None if it was ended at the limit."""
    # torchrun starts each rank in a session of its own, outside the process group. They all inherit this variable.
    marker = f"LOCKSTEP_PART_{uuid.uuid4().hex}"
    process = subprocess.Popen(
        command,
        cwd=folder,
        env={**environment, marker: "1", "PYTHONUNBUFFERED": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        process_group=0,
    )

    def copy_output() -> None:
        assert process.stdout
        with process.stdout as pipe:
            while chunk := os.read(pipe.fileno(), 2**16):
                write(chunk)

    copier = threading.Thread(target=copy_output, daemon=True)
    copier.start()
    try:
        return process.wait(None if math.isinf(seconds) else seconds)
    except subprocess.TimeoutExpired:
        _signal_group(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return None
    finally:
        _signal_group(process.pid, signal.SIGKILL)
        for pid in _processes_with(marker):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        process.wait()
        copier.join(GRACE_SECONDS)


def _signal_group(group: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, number)


def _processes_with(marker: str) -> list[int]:
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):  # it has ended, or is another user's
            if marker.encode() in path.read_bytes():
                found.append(int(path.parent.name))
    return found

"""Triton reads TRITON_INTERPRET when a kernel is defined, so each way to run the kernels gets a process of its own."""

import os
import subprocess
import sys
from pathlib import Path


def output_of(*command, interprets=False):
    """The lines that `python -m COMMAND` prints."""
    finished = subprocess.run(
        [sys.executable, "-m", *command],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": str(int(interprets))},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout.splitlines()

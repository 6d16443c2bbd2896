"""Prompts that the first rank reads from its input, for all ranks."""

import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from megatron.config import text_files
from megatron.parallel.group import Group

_HEARTBEATS_PER_TIMEOUT = 10
_LONGEST_INTERVAL = 10  # seconds


def typed_prompts(ranks: Group, timeout_seconds: float) -> Iterator[str]:
    """The lines that are not blank, until the input ends. `ranks` talk on the CPU, and have that timeout.

    While the user pauses, the first rank keeps saying that it has nothing yet. So the others never time out, unless
    it is gone.
    """
    interval = min(timeout_seconds / _HEARTBEATS_PER_TIMEOUT, _LONGEST_INTERVAL)
    while True:
        prompt = _read_and_send(ranks, interval) if ranks.rank == 0 else _receive(ranks)
        if not prompt:
            return
        yield prompt


def _read_and_send(ranks: Group, interval: float) -> str:
    has_read = threading.Event()

    def send_heartbeats() -> None:
        while not has_read.wait(interval):
            ranks.gather_objects(None)

    # The main thread does the reading: another would hold the input's lock through a Ctrl-C, and abort the exit.
    with ThreadPoolExecutor(1) as pool:
        heartbeats = pool.submit(send_heartbeats)
        try:
            prompt = _read()
        finally:
            has_read.set()
    heartbeats.result()
    ranks.gather_objects(prompt)
    return prompt


def _receive(ranks: Group) -> str:
    while True:
        prompt = ranks.gather_objects(None)[0]
        if prompt is not None:
            return prompt


def _read() -> str:
    """It gives "" at the input's end."""
    if sys.stdin.isatty():
        print("prompt> ", end="", file=sys.stderr, flush=True)
    lines = (text_files.decode(line).rstrip("\r\n") for line in sys.stdin.buffer)
    return next((line for line in lines if line.strip()), "")

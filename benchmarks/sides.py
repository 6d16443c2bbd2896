"""Training loops in processes of their own, which take turns step by step. So each has its own peak memory."""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from step_profile import Profile

from megatron.parallel import launch


class Step(NamedTuple):
    loss: float
    grad_norm: float
    seconds: float
    peak_bytes: int  # of the process so far
    profile: dict[str, float]  # seconds by kind of work, if that was asked for


class Turns:
    """A loop's end of the pipe."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe = pipe
        self._wait()

    def after_step(self, loss: float, grad_norm: float) -> None:
        seconds = time.perf_counter() - self.start
        profile = self.profile.stop() if self.profile else {}
        self.pipe.send(Step(loss, grad_norm, seconds, launch.peak_memory(), profile))
        self._wait()

    def _wait(self) -> None:
        self.profile = Profile() if self.pipe.recv() else None
        self.start = time.perf_counter()


class Side:
    """Runs `loop(*arguments, after_step)`, which is to call `after_step` with each step's loss and gradient norm."""

    def __init__(self, name: str, loop: Callable[..., None], *arguments: Any) -> None:
        self.name = name
        self.steps: list[Step] = []
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, loop, arguments))
        self._process.start()
        theirs.close()

    def step(self, profiles: bool = False) -> None:
        self._pipe.send(profiles)
        try:
            self.steps.append(self._pipe.recv())
        except EOFError:
            sys.exit(f"{self.name} ended before step {len(self.steps) + 1}")
        step = self.steps[-1]
        print(f"{self.name}: {step.seconds:.1f} s, loss {step.loss:.4f}, {step.peak_bytes >> 20} MiB", flush=True)

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(pipe: Connection, loop: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere), suppress(EOFError):
        loop(*arguments, Turns(pipe).after_step)

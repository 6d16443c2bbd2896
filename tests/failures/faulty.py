"""The pretraining program, with a fault on one rank. As a script: faulty.py FAULT PLACE FLAGS."""

import os
import resource
import signal
import sys
from pathlib import Path

import torch

from megatron import cli
from megatron.checkpointing import folders, native

FAULTS = {"raise": lambda: 1 / 0, "kill": lambda: os.kill(os.getpid(), signal.SIGKILL)}


def in_second(owner, name, fault):
    original, calls = getattr(owner, name), []

    def faulty(*args, **kwargs):
        calls.append(None)
        if len(calls) == 2:
            FAULTS[fault]()
        return original(*args, **kwargs)

    setattr(owner, name, faulty)


def in_second_step(fault):
    from megatron.training.engine import Engine

    in_second(Engine, "step", fault)


def in_second_save(fault):
    in_second(native._Writer, "close", fault)


def at_line_of_save(number, record):
    """Die at the `number`-th line that a save runs for the first time. Each line goes to the file `record`."""
    original, seen = native.save, set()

    def trace(frame, event, _):
        if frame.f_code.co_filename not in (native.__file__, folders.__file__):
            return None
        if event == "line" and (place := (frame.f_code.co_name, frame.f_lineno)) not in seen:
            if len(seen) == number:
                FAULTS["kill"]()
            seen.add(place)
            with record.open("a") as file:
                print(place[0], file=file)
        return trace

    def save(*args, **kwargs):
        sys.settrace(trace)
        try:
            return original(*args, **kwargs)
        finally:
            sys.settrace(None)

    native.save = save


def disk_of(size):
    """The system refuses to let any file grow beyond this."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def main(rank, port, argv, log, fault):
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    torch.set_num_threads(1)  # as on the kept ranks: it decides the order of sums
    sys.stdout = sys.stderr = Path(log).open("w", buffering=1)  # noqa: SIM115
    if fault:
        fault()
    cli.run("pretrain", argv)


if __name__ == "__main__":
    if os.environ["RANK"] == "1" and sys.argv[1] in FAULTS:
        {"step": in_second_step, "save": in_second_save}[sys.argv[2]](sys.argv[1])
    cli.run("pretrain", sys.argv[3:])

"""`python -m megatron COMMAND`. Each command is the module of that name, with a `main(argv)`."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from megatron.errors import UsageError, message_once

COMMANDS = {
    "pretrain": "train a GPT or Llama model",
    "finetune": "fine-tune a model on conversations",
    "verify": "check that a layout trains as one process does",
    "plan": "say which layouts fit a job into its devices, and which is fastest",
    "preprocess": "turn JSON Lines into an indexed dataset",
    "merge": "join indexed datasets",
    "convert": "convert a checkpoint to or from Hugging Face's or Megatron-DeepSpeed's format",
    "inspect": "check a checkpoint and say what it holds",
    "generate": "continue prompts with any checkpoint",
    "evaluate": "measure a checkpoint's loss by position, and passkey retrieval",
    "report": "say which kernels this machine can run, and check them",
}
_PRINT_THEIR_RESULT = ("plan", "inspect", "generate", "evaluate", "report")


def run(command: str, argv: Sequence[str] | None = None) -> None:
    """Run one command. Bad input ends the process with its message and status 1."""
    if command in ("preprocess", "merge", "convert", "verify"):
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that unfinished files are removed
    if argv is None:
        argv = sys.argv[1:]
    try:
        importlib.import_module(f"megatron.cli.{command}").main(argv)
    except UsageError as error:
        sys.exit(message_once(error))
    except BrokenPipeError:  # the reader has seen enough, as with `| head`
        if command not in _PRINT_THEIR_RESULT:
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits
        sys.exit(128 + signal.SIGPIPE)


def main() -> None:
    # DeepSpeed's launcher puts --local_rank before the command.
    words = sys.argv[1:]
    launcher_flags = []
    if words and words[0].startswith("--local_rank="):
        launcher_flags.append(words.pop(0))
    parser = argparse.ArgumentParser(prog="python -m megatron")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(words[:1]).command
    run(command, [*launcher_flags, *words[1:]])

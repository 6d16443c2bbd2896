"""The one exception for bad input, and how programs report it."""

import argparse
import os
import signal
import sys
import time
from types import TracebackType
from typing import NoReturn

_SECONDS_TO_WAIT_FOR_FIRST_RANK = 10


class UsageError(ValueError):
    """An option, an argument or a file cannot be used. The message names the cause, so programs print no traceback."""


class Parser(argparse.ArgumentParser):
    """A mistake is a UsageError, without the usage text."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see --help")


def is_first_local_rank() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def message_once(error: UsageError) -> str:
    """What this rank is to print.

    All ranks usually find the same mistake. The others give a machine's first rank time to report it and exit, at which
    their launcher ends them. A rank that is still there has found something of its own.
    """
    if not is_first_local_rank():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(_SECONDS_TO_WAIT_FOR_FIRST_RANK)
    return f"error: {error}"


def hide_usage_tracebacks() -> None:
    """From now on, a UsageError that ends the program shows only its message."""
    earlier = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if not isinstance(error, UsageError):
            return earlier(kind, error, traceback)
        print(message_once(error), file=sys.stderr)

    sys.excepthook = hook

"""Keeps two jobs from writing checkpoints into one folder."""

import errno
import fcntl
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

from megatron.checkpointing import folders
from megatron.errors import UsageError
from megatron.parallel.group import Group

_held: dict[Path, tuple[TextIO, int]] = {}  # by this process: each open lock file, and how many hold it


@contextmanager
def locked(root: Path, ranks: Group) -> Iterator[None]:
    """All ranks enter this, and the first holds the lock. The system frees it when that process dies."""
    with ExitStack() as stack:
        with folders.together(ranks, f"cannot save to {root}"):
            if ranks.rank == 0:
                root.mkdir(parents=True, exist_ok=True)
                stack.enter_context(_holding(root.resolve() / folders.LOCK))
        yield


@contextmanager
def _holding(path: Path) -> Iterator[None]:
    """A process may hold a lock twice. It must not open the file twice, since closing either would free the lock."""
    file, holders = _held.get(path) or (_acquire(path), 0)
    _held[path] = file, holders + 1
    try:
        yield
    finally:
        _, holders = _held.pop(path)
        if holders > 1:
            _held[path] = file, holders - 1
        else:
            path.unlink(missing_ok=True)
            file.close()


def _acquire(path: Path) -> TextIO:
    while True:
        file = path.open("a+", encoding="utf-8")
        try:
            # Unlike flock, which filelock uses, this lock does not live on in a data loader's forked workers.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                message = "warning: cannot lock %s (%s), so nothing keeps a second job from saving there"
                logging.getLogger(__name__).warning(message, path.parent, error.strerror)
                return file
            with file:
                file.seek(0)
                owner = file.read() or "it has only just started"
            raise UsageError(f"another job is saving there ({owner}); let it end, or save to another folder") from None
        # The last holder may have removed the file between our opening and our locking it.
        if path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno())):
            file.truncate(0)
            file.write(f"process {os.getpid()} on {socket.gethostname()}")
            file.flush()
            return file
        file.close()

"""What lets a command start quickly. Its flags are parsed before torch, which takes seconds, is imported."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def world_size() -> int:
    """The number of ranks, without importing torch."""
    if "torch.distributed" not in sys.modules:  # so only a launcher can have started ranks
        return int(os.environ.get("WORLD_SIZE", 1))
    from megatron.parallel import launch

    return launch.world_size()


@contextmanager
def importing() -> Iterator[None]:
    """Keeps the garbage collector away from what is imported inside, both now and later.

    The libraries make many objects that never become garbage. The collector would walk through them again and again
    as they are made, and whenever DeepSpeed calls it. Use this only before a model is built, since it exempts every
    object that exists at its end.
    """
    was_enabled, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:  # a process that calls commands repeatedly must still collect what they leave
            gc.freeze()
            atexit.register(gc.unfreeze)  # or Triton's bindings would list their objects as leaks
        if was_enabled:
            gc.enable()

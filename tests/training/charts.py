"""Reads what a run drew. `make wheels` leaves TensorBoard out, so its tests are skipped where it is missing."""

from importlib.util import find_spec

import pytest


def require_tensorboard():
    if not find_spec("tensorboard"):
        pytest.skip("it needs tensorboard, which `make wheels` has no room for")


def read_events(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder)).Reload()

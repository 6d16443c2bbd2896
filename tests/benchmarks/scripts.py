"""Imports the scripts of benchmarks/, which import one another by their bare names."""

import importlib
import sys
from pathlib import Path
from unittest import mock

FOLDER = Path(__file__).parents[2] / "benchmarks"


def script(name):
    with mock.patch.object(sys, "path", [str(FOLDER), *sys.path]):
        return importlib.import_module(name)

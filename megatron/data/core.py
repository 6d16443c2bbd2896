"""Imports megatron-core on first use, since that takes seconds."""

import importlib
import warnings
from types import ModuleType


def core_datasets(name: str) -> ModuleType:
    """The module `megatron.core.datasets.<name>`."""
    with warnings.catch_warnings():
        # It warns that apex and Transformer Engine are missing. The dataset code uses neither.
        warnings.simplefilter("ignore")
        return importlib.import_module(f"megatron.core.datasets.{name}")

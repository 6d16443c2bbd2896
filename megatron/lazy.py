"""Names that a module offers without importing them until they are used."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any


def lazy_names(owner: str, names: Mapping[str, str]) -> Callable[[str], Any]:
    """A `__getattr__` for the module `owner`. `names` has each module's names, separated by spaces."""
    sources = {name: module for module, listed in names.items() for name in listed.split()}

    def get(name: str) -> Any:
        if name not in sources:
            raise AttributeError(f"module {owner!r} has no attribute {name!r}")
        return getattr(importlib.import_module(sources[name]), name)

    return get

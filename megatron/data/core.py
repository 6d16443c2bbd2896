"""megatron-core's compiled index builders."""

from functools import cache
from importlib import machinery, util
from pathlib import Path
from types import ModuleType

import numpy as np

_BUILDERS = "megatron.core.datasets.helpers_cpp"


@cache
def index_builders() -> ModuleType:
    """Loads the extension alone. An import would first run `megatron.core`, which takes seconds and is not needed."""
    package = util.find_spec("megatron.core")
    folders = package.submodule_search_locations if package else None
    spec = machinery.PathFinder.find_spec(_BUILDERS, [str(Path(folder, "datasets")) for folder in folders or ()])
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError(f"{_BUILDERS} is missing; install megatron-core 0.16", name=_BUILDERS)
    module = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def window_starts(lengths: np.ndarray, order: np.ndarray, seq_length: int, epochs: int, tokens: int) -> np.ndarray:
    """For each window, the place in `order` of the sequence in which it starts, and its offset in that sequence."""
    builders = index_builders()
    # The lengths are int32, so only a place can need more.
    build = builders.build_sample_idx_int32 if len(order) < 2**31 else builders.build_sample_idx_int64
    drops_last_partial_window, extra_tokens = True, 1
    return build(lengths, order, seq_length, epochs, tokens, drops_last_partial_window, extra_tokens)

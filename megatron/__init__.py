"""Lockstep: a model-parallel transformer whose answer does not depend on how it is split."""

import importlib
import pkgutil
from typing import Any

__version__ = "0.1.0"

# megatron-core installs `megatron.core` as part of a namespace package, which this file would otherwise hide.
__path__ = pkgutil.extend_path(__path__, __name__)

_LAZY = {
    "from_pretrained": "megatron.checkpointing.pretrained",
    "initialize_megatron": "megatron.initialize",
    "init_inference": "megatron.inference.engine",
    "init_hybrid_engine": "megatron.inference.hybrid",
    "TransformerPolicy": "megatron.inference.policy",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'megatron' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)

"""Lockstep: a model-parallel transformer whose answer does not depend on how it is split."""

import pkgutil

__version__ = "0.1.0"

# megatron-core installs `megatron.core` as part of a namespace package, which this file would otherwise hide.
__path__ = pkgutil.extend_path(__path__, __name__)

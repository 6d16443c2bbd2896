"""Triton launches its kernels through a small C module, which it builds on the machine at first use."""

import os
import shutil
import sysconfig
from importlib import import_module
from pathlib import Path


def launcher_fault() -> str | None:
    """Why Triton cannot build that module here, or None if it can."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(shutil.which(compiler) for compiler in compilers):
        return f"Triton needs a C compiler, and {' or '.join(compilers)} was not found (install one, or name it in CC)"
    header = _python_headers() / "Python.h"
    if not header.exists():
        return f"Triton needs {header} (install Python's development files, such as python3-dev)"
    try:
        import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:  # a failed build and a missing libcuda each raise a kind of their own
        return f"Triton cannot reach the GPU's driver ({type(error).__name__}: {error})"
    return None


def _python_headers() -> Path:
    scheme = sysconfig.get_default_scheme()
    # Debian's own scheme points into /usr/local, where Triton does not look.
    return Path(sysconfig.get_path("include", "posix_prefix" if scheme == "posix_local" else scheme))

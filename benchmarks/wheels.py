"""Gathers the wheels that `make gpu-check` needs on an offline machine with only Python 3.12, torch 2.11 and nvcc.

usage: python benchmarks/wheels.py FOLDER

It needs only pip, and gathers the same wheels whichever Python runs it.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LIMIT_MIB = 64  # for the wheels and the checkout together

# The offline machine: CPython 3.12 on x86-64 Linux with glibc 2.28 or later, which torch's own wheels need too.
PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(28, 16, -1)] + ["manylinux2014_x86_64"]
TARGET = ["--python-version=3.12", "--implementation=cp", *(f"--platform={name}" for name in PLATFORMS)]

# These depend on torch, so pip must not follow their dependencies. Their other needs are in the next list.
BUILT_ON_TORCH = ["megatron-core", "peft", "accelerate"]
INDEPENDENT = [
    *("transformers", "sentencepiece"),
    "numpy<2.4",  # later ones break Triton 3.6's interpreter, in which the kernels are tested without a GPU
    *("einops", "hjson", "msgpack", "ninja", "psutil", "py-cpuinfo", "pydantic", "tqdm"),  # DeepSpeed's
    *("pybind11", "setuptools>=77,<82"),  # to build ops/; torch 2.11 sets the upper bound
    *("pytest", "pytest-timeout"),
]
# torch brings setuptools and typing-extensions too, but accepts older ones than setup.py and pydantic do.
BROUGHT_BY_TORCH = {"filelock", "fsspec", "jinja2", "markupsafe", "mpmath", "networkx", "sympy"}


def pip(*arguments: str | Path) -> None:
    print(f"$ pip {' '.join(str(word) for word in arguments if word not in TARGET)}", flush=True)
    command = [sys.executable, "-m", "pip", "--quiet", *arguments, "--constraint", ROOT / "constraints.txt"]
    if subprocess.run(command, env=os.environ | {"DS_BUILD_OPS": "0"}).returncode:
        raise SystemExit("pip failed, so the wheels were not gathered")


def gather(folder: Path) -> None:
    download = ["download", "--only-binary=:all:", *TARGET, "--dest", str(folder)]
    pip(*download, *INDEPENDENT)
    pip(*download, "--no-deps", *BUILT_ON_TORCH)
    # DeepSpeed is published as source. Without its ops it builds to a wheel for any Python.
    pip("wheel", "--no-deps", "--use-pep517", "--wheel-dir", folder, "deepspeed")
    for wheel in folder.glob("*.whl"):
        if package_of(wheel) in BROUGHT_BY_TORCH:
            wheel.unlink()


def package_of(wheel: Path) -> str:
    return re.sub(r"[_.]+", "-", wheel.name.partition("-")[0]).lower()


def checkout_bytes() -> int:
    """The files that git tracks or would track. Outside git, those of an unpacked archive."""
    if (ROOT / ".git").exists():
        command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        names = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout.split("\0")
        paths = [ROOT / name for name in names]
    else:
        made_here = {".venv", "build", "runs", "__pycache__"}
        paths = [path for path in ROOT.rglob("*") if not made_here & set(path.relative_to(ROOT).parts)]
    return sum(path.stat().st_size for path in paths if path.is_file() and path.suffix != ".whl")


def check_size(folder: Path) -> None:
    wheels = sorted(folder.glob("*.whl"), key=lambda wheel: -wheel.stat().st_size)
    wheels_mib, checkout_mib = sum(wheel.stat().st_size for wheel in wheels) / 2**20, checkout_bytes() / 2**20
    total = wheels_mib + checkout_mib
    print(
        f"{folder} has {len(wheels)} wheels of {wheels_mib:.1f} MiB. "
        f"With the checkout's {checkout_mib:.1f} MiB that is {total:.1f} MiB; the limit is {LIMIT_MIB}."
    )
    if total >= LIMIT_MIB:
        largest = ", ".join(f"{package_of(wheel)} ({wheel.stat().st_size / 2**20:.1f} MiB)" for wheel in wheels[:5])
        raise SystemExit(f"that is too much to carry; the largest wheels are {largest}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="any wheels in it are replaced")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    # A failed download leaves the wheels that were there.
    with tempfile.TemporaryDirectory(dir=folder) as fresh:
        gather(Path(fresh))
        for wheel in folder.glob("*.whl"):
            wheel.unlink()
        for wheel in Path(fresh).glob("*.whl"):
            wheel.rename(folder / wheel.name)
    check_size(folder)


if __name__ == "__main__":
    main()

"""What `make env` does, with no network and with nothing written outside the checkout.

usage: python benchmarks/offline.py WHEELS

It installs into build/site only the wheels that this Python lacks, and builds ops/ in place. Programs then need the
checkout and build/site on PYTHONPATH, in that order.
"""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SITE = ROOT / "build" / "site"
TOOLS = ["pybind11>=2.12", "setuptools>=77", "pytest", "pytest-timeout", "peft"]
LEFT_OUT = ["tensorboard", "pyarrow"]  # they do not fit beside the rest, and no part draws charts or reads tables


def environment() -> dict[str, str]:
    """The variables under which a program finds what was installed, and does not try the network."""
    # The checkout comes first, or megatron-core's part of `megatron` would be found before ours.
    python_path = filter(None, [str(ROOT), str(SITE), os.getenv("PYTHONPATH")])
    return {
        "PYTHONPATH": os.pathsep.join(python_path),
        "PATH": os.pathsep.join([os.getenv("PATH", os.defpath), str(SITE / "bin")]),
        "HF_HUB_OFFLINE": "1",
        "PIP_NO_INDEX": "1",
    }


def check_machine() -> None:
    """Refuse a machine that lacks something which no wheel brings."""
    missing = [f"{package} in {sys.executable}" for package in ("torch", "pip") if not find_spec(package)]
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        missing.append("Python's C headers")
    if not shutil.which(os.getenv("CXX", "g++").split()[0]):
        missing.append("a C++ compiler (g++, or the one that CXX names)")
    if missing:
        raise SystemExit(f"this machine must have {' and '.join(missing)}; the wheels do not bring that")


def requirements() -> list[str]:
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return [requirement for requirement in dependencies if requirement not in LEFT_OUT] + TOOLS


def pip_install(*arguments: str) -> subprocess.CompletedProcess[str]:
    """Without the machine's settings for pip, which could name other sources of packages."""
    command = [sys.executable, "-m", "pip", "--isolated", "--quiet", "install", "--no-index", *arguments]
    return subprocess.run(command, env=os.environ | {"PIP_CONFIG_FILE": os.devnull}, capture_output=True, text=True)


def lacking_wheels(folder: Path, wanted: list[str]) -> list[str]:
    """The addresses of the wheels to install. pip keeps each installed package whose version suits the others."""
    result = pip_install("--dry-run", "--report", "-", "--find-links", str(folder), *wanted)
    if result.returncode:
        raise SystemExit(
            f"{result.stderr}\nThat is neither in {sys.executable} (Python {platform.python_version()}) nor in "
            f"{folder}. `make wheels` gathers wheels for Python 3.12 with torch 2.11, on x86-64 Linux."
        )
    return sorted(item["download_info"]["url"] for item in json.loads(result.stdout)["install"])


def install(wheels: list[str]) -> None:
    record, contents = SITE / "installed.txt", "\n".join([sys.executable, *wheels])
    if record.exists() and record.read_text() == contents:
        return
    shutil.rmtree(SITE, ignore_errors=True)
    SITE.mkdir(parents=True)
    if wheels:
        result = pip_install("--no-compile", "--no-deps", "--target", str(SITE), *wheels)
        if result.returncode:
            raise SystemExit(f"{result.stderr}\npip could not install the wheels into {SITE}")
    record.write_text(contents)


def build_ops() -> None:
    command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    if subprocess.run(command, cwd=ROOT, env=os.environ | environment()).returncode:
        raise SystemExit("building ops/ failed")
    # An install may go without the ops, so setup.py only warns. A check of them may not.
    if not (ROOT / "megatron" / f"_ops{sysconfig.get_config_var('EXT_SUFFIX')}").exists():
        raise SystemExit("ops/ did not compile; it needs a C++17 compiler that has OpenMP")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", type=Path)
    folder = parser.parse_args().wheels.resolve()
    check_machine()
    wheels = lacking_wheels(folder, requirements())
    names = [wheel.rpartition("/")[2].partition("-")[0] for wheel in wheels]
    print(f"from {folder} into {SITE}: {', '.join(names) or 'nothing'}", flush=True)
    install(wheels)
    build_ops()


if __name__ == "__main__":
    main()

"""Builds as much of ops/ as this machine's compilers allow. The metadata is in pyproject.toml."""

import os
import shutil
import subprocess
from pathlib import Path

import pybind11
from pybind11.setup_helpers import ParallelCompile
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Machine code for the A100's and the H100's families, and PTX for later GPUs.
NVCC_FLAGS = ["-std=c++17", "-O3", "-Xcompiler=-fPIC", "--threads=2"]
NVCC_FLAGS += ["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=[sm_90,compute_90]"]


class BuildOps(build_ext):
    def build_extension(self, extension: Extension) -> None:
        if nvcc := shutil.which("nvcc") or shutil.which(
            "nvcc", path=f"{os.getenv('CUDA_HOME', '/usr/local/cuda')}/bin"
        ):
            try:
                self.add_cuda(extension, nvcc)
            except (subprocess.CalledProcessError, FileNotFoundError) as error:
                self.warn(f"building without the CUDA op: {error}")
        super().build_extension(extension)

    def add_cuda(self, extension: Extension, nvcc: str) -> None:
        target = Path(self.build_temp, "attention_cuda.o")
        target.parent.mkdir(parents=True, exist_ok=True)
        command = [nvcc, *NVCC_FLAGS, "-c", "ops/cuda/attention.cu", "-o", str(target)]
        # nvcc may be a link or a wrapper, so it is asked where its toolkit is.
        settings = subprocess.run([*command, "--dryrun"], check=True, capture_output=True, text=True).stderr
        roots = [line.partition("=")[2] for line in settings.splitlines() if line.startswith("#$ TOP=")]
        runtimes = [path for root in roots for path in Path(root).glob("lib*/libcudart_static.a")]
        runtimes += [path for root in roots for path in Path(root).glob("targets/*/lib/libcudart_static.a")]
        if not runtimes:
            raise FileNotFoundError(f"{nvcc} has no libcudart_static.a")
        newest_source = max(Path(source).stat().st_mtime for source in extension.depends)
        if self.force or not target.exists() or target.stat().st_mtime < newest_source:
            subprocess.run(command, check=True)
        extension.define_macros.append(("LOCKSTEP_CUDA", None))
        # A private copy of the runtime, so that it need not be the version that torch brings.
        extension.extra_objects += [str(target), str(runtimes[0])]
        extension.extra_link_args += ["-Wl,--exclude-libs,ALL", "-ldl", "-lrt"]


ops = Extension(
    "megatron._ops",
    ["ops/module.cpp", *sorted(str(path) for path in Path("ops/cpu").glob("*.cpp"))],
    depends=sorted(str(path) for pattern in ("*.h", "*.cu") for path in Path("ops").rglob(pattern)),
    include_dirs=[pybind11.get_include()],
    # OpenMP, because torch has loaded the same library: one pool of threads serves both.
    extra_compile_args=[
        "-std=c++17",
        "-O3",
        "-g0",
        "-ffp-contract=fast",
        "-fopenmp",
        "-fvisibility=hidden",
        "-Wno-psabi",
    ],
    extra_link_args=["-fopenmp"],
    language="c++",
    optional=True,
)

ParallelCompile().install()  # each source on a core of its own
setup(ext_modules=[ops], cmdclass={"build_ext": BuildOps})

"""Triton reads TRITON_INTERPRET when a kernel is defined, so each way to run the kernels gets a process of its own."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy
import pytest
import torch
import triton

from megatron.errors import UsageError
from megatron.kernels import attention, backends
from megatron.kernels.backends import triton_attention

# Both half precisions share their configurations, so each GPU generation compiles one of them.
COMPILED = {8: ["float16", "float32"], 9: ["bfloat16", "float32"]}
SHARED_MEMORY = {8: 99 * 1024, 9: 227 * 1024}  # for one block, on the smallest GPU of the generation
JOBS = {generation: ["tests.kernels.compile_triton", str(generation), *COMPILED[generation]] for generation in COMPILED}
JOBS["cases"] = ["pytest", "-q", "-p", "no:cacheprovider", "tests/kernels/triton_cases.py"]


@pytest.fixture(scope="module")
def output_of(tmp_path_factory):
    """The jobs run side by side, since each keeps only one core busy."""
    folder, processes = tmp_path_factory.mktemp("triton"), {}

    def wait(job):
        assert processes[job].wait() == 0, (folder / f"{job}.log").read_text()
        return (folder / f"{job}.log").read_text()

    with ExitStack() as stack:
        for job, command in JOBS.items():
            interprets = job == "cases" and not torch.cuda.is_available()
            processes[job] = subprocess.Popen(
                [sys.executable, "-m", *command],
                cwd=Path(__file__).parents[2],
                env=os.environ | {"TRITON_INTERPRET": str(int(interprets))},
                stdout=stack.enter_context((folder / f"{job}.log").open("w")),
                stderr=subprocess.STDOUT,
            )
            stack.enter_context(processes[job])
            stack.callback(processes[job].kill)
        yield wait


@pytest.mark.timeout(450)
@pytest.mark.slow
def test_the_kernels_match_float64_on_the_gpu_or_in_the_interpreter(output_of):
    summary = output_of("cases").splitlines()[-1]
    assert "passed" in summary
    assert torch.cuda.is_available() or "skipped" not in summary


@pytest.mark.parametrize("generation", COMPILED, ids=lambda generation: f"sm_{generation}0")
def test_every_configuration_compiles_to_matrix_instructions_and_fits_in_shared_memory(generation, output_of):
    binaries = [json.loads(line) for line in output_of(generation).splitlines() if line.startswith('["')]
    found = []
    for kernel, dtype, width, shared, used in binaries:
        size = getattr(torch, dtype.removeprefix("torch.")).itemsize
        found.append((kernel, generation, size, width))
        # No atomics either, so gradients are the same in every run.
        assert used == ["wgmma.mma_async" if (generation, size) == (9, 2) else "mma.sync"], found[-1]
        assert shared <= SHARED_MEMORY[generation], found[-1]
    shipped = [entry for entry in triton_attention.LAUNCHES if entry[0] == generation]
    assert sorted(found) == sorted((kernel, *entry) for entry in shipped for kernel in triton_attention.KERNELS)


@pytest.mark.parametrize(
    ("interpret", "dtype", "size", "message"),
    [
        ("0", torch.float32, 8, "needs a CUDA GPU, and the device is cpu .TRITON_INTERPRET=1"),
        ("1", torch.bfloat16, 8, "computes bf16 wrongly"),
        ("1", torch.float64, 8, "not torch.float64"),
        ("1", torch.float32, 264, "up to 256, not 264"),
    ],
)
def test_what_the_kernels_cannot_run_is_refused_with_the_way_out(interpret, dtype, size, message, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    monkeypatch.setattr(numpy, "__version__", "2.3.0")
    with pytest.raises(UsageError, match=f"--attention-backend triton .*{message}.*use --attention-backend auto"):
        attention(*torch.zeros(3, 4, 1, 1, size, dtype=dtype), backend="triton")


def test_an_interpreter_that_numpy_has_broken_is_refused(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    monkeypatch.setattr(numpy, "__version__", "2.4.1")
    with pytest.raises(UsageError, match=r"numpy<2\.4"):
        backends.require("triton", "cpu")


def test_a_missing_triton_is_named(monkeypatch):
    monkeypatch.setattr(triton_attention, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match="pip install triton"):
        backends.require("triton", "cuda")


def test_an_unknown_back_end_is_refused_with_the_known_ones():
    with pytest.raises(UsageError, match="'flash3'; use one of auto, torch, triton"):
        backends.require("flash3", "cpu")

"""The Triton attention kernels: compiled for GPUs that are not there, and run in the interpreter."""

import json

import numpy
import pytest
import torch
import triton

from megatron.errors import UsageError
from megatron.kernels import attention, backends
from megatron.kernels.backends import triton_attention
from tests.kernels.processes import output_of

# Both half precisions share their configurations, so each GPU generation compiles one of them.
COMPILED = {8: ["float16", "float32"], 9: ["bfloat16", "float32"]}
SHARED_MEMORY = {8: 99 * 1024, 9: 227 * 1024}  # for one block, on the smallest GPU of the generation


@pytest.mark.timeout(450)
@pytest.mark.slow
def test_the_kernels_match_float64_on_the_gpu_or_in_the_interpreter():
    command = "pytest", "-q", "-p", "no:cacheprovider", "tests/kernels/triton_cases.py"
    summary = output_of(*command, interprets=not torch.cuda.is_available())[-1]
    assert "passed" in summary
    assert torch.cuda.is_available() or "skipped" not in summary


@pytest.mark.parametrize("generation", COMPILED, ids=lambda generation: f"sm_{generation}0")
def test_every_configuration_compiles_to_matrix_instructions_and_fits_in_shared_memory(generation):
    lines = output_of("tests.kernels.compile_triton", str(generation), *COMPILED[generation])
    binaries = [json.loads(line) for line in lines if line.startswith('["')]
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

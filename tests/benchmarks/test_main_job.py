"""The main job, and that its checks fail when they should."""

import math
import re
import subprocess
import sys

import pytest
import torch

from tests.benchmarks.scripts import FOLDER, script

checks = script("job_checks")
FUSED = "> kernels that ran: attention: cuda-flash, cudnn; loss: triton; norm: triton; rotary: triton; swiglu: triton\n"


def run_with(*losses, start=1):
    return [checks.Iteration(number, 1.0, loss) for number, loss in enumerate(losses, start)]


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_reference_attention_fails_on_any_device(device_type):
    with pytest.raises(SystemExit, match="attention: reference"):
        checks.check_kernels(FUSED.replace("cudnn", "reference"), device_type)


@pytest.mark.parametrize("operation", ["loss", "norm", "rotary", "swiglu"])
def test_an_unfused_operation_fails_only_on_a_gpu(operation):
    output = FUSED.replace(f"{operation}: triton", f"{operation}: torch, triton")
    checks.check_kernels(output, "cpu")
    with pytest.raises(SystemExit, match=f"{operation}: torch"):
        checks.check_kernels(output, "cuda")


def test_torchs_decoding_is_no_failure_on_a_gpu():
    checks.check_kernels(FUSED.replace("loss", "decode attention: torch; decode linear: torch; loss"), "cuda")


def test_a_command_that_names_no_kernels_fails():
    with pytest.raises(SystemExit, match="did not name"):
        checks.check_kernels("> peak memory: 1 MiB\n", "cpu")


@pytest.mark.parametrize("losses", [[8, 8, 7.9, 7.8, 7.7, 7.6], [8, math.nan, 5, 5, 5, 5, 5]])
def test_a_loss_that_stays_or_is_not_finite_fails(losses):
    with pytest.raises(SystemExit):
        checks.check_loss_falls(run_with(*losses))


@pytest.mark.parametrize(
    "resumed", [run_with(6, 5), run_with(6, start=3), run_with(6, 5.01, start=3), run_with(6, math.nan, start=3)]
)
def test_a_resumed_run_must_repeat_the_same_iterations_with_the_same_losses(resumed):
    checks.check_resumed_losses(run_with(6, 5.0001, start=3), run_with(6, 5, start=3), 1e-4)
    with pytest.raises(SystemExit):
        checks.check_resumed_losses(resumed, run_with(6, 5, start=3), 1e-4)


def test_other_logits_fail():
    logits = torch.randn(1, 4, 9)
    with pytest.raises(SystemExit):
        checks.check_same_logits(logits, logits * 1.001)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_main_job_passes_its_checks_and_ends_with_its_speed():
    result = subprocess.run([sys.executable, FOLDER / "run.py", "bench", "main-job"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("\nchecked: ") == 7
    assert re.search(r"[\d,]+ tokens/s, \d+% of the ceiling", result.stdout.splitlines()[-1])

"""Where the fused kernels serve. They themselves run in processes of their own, as processes.py explains."""

import json
import sys

import pytest
import torch
import triton
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.modules import module as all_modules
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron.execution.hooks import is_watched
from megatron.kernels import fused, loss
from megatron.kernels.fused import toolchain
from tests.kernels.compile_fused import KERNELS
from tests.kernels.processes import output_of

slow = pytest.mark.slow


@pytest.mark.timeout(600)
@pytest.mark.parametrize("cases", ["not slow", pytest.param("slow", marks=slow)])
def test_the_kernels_match_float64_on_the_gpu_or_in_the_interpreter(cases):
    command = "pytest", "-q", "-p", "no:cacheprovider", "-m", cases, "tests/kernels/fused_cases.py"
    summary = output_of(*command, interprets=not torch.cuda.is_available())[-1]
    assert "passed" in summary
    assert "skipped" not in summary


@pytest.mark.parametrize(
    "job",
    ["9 bfloat16", *(pytest.param(job, marks=slow) for job in ("8 bfloat16 others", "8 float32", "9 float16 others"))],
)
def test_each_kernel_compiles_once_for_any_token_count_with_wide_loads_and_no_atomics(job):
    lines = output_of("tests.kernels.compile_fused", *job.split())
    assert [json.loads(line) for line in lines if line.startswith('["')] == [[name, True, False] for name in KERNELS]


class Traffic(TorchDispatchMode):
    """The bytes that all operators but matrix products read and write."""

    bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.name().split("::")[1].split(".")[0]
        result = operator(*args, **kwargs)
        if not (operator.is_view or "empty" in name or name in ("mm", "addmm_") or operator.namespace == "prim"):
            overwritten = args[0] if name == "logits_to_gradient" else None
            tensors = [leaf for leaf in tree_leaves((args, result, overwritten)) if isinstance(leaf, torch.Tensor)]
            self.bytes += sum(tensor.nbytes for tensor in tensors)
        return result


def test_the_loss_of_an_8b_llama_moves_at_most_12_bytes_for_each_logit(monkeypatch):
    """Fake tensors also refuse to give the host a value, so nothing here waits for the device."""
    monkeypatch.setattr(fused, "unavailable", lambda device: None)
    tokens, words = 8192, 128256
    with FakeTensorMode():
        hidden, weight = (torch.empty(rows, 4096, dtype=torch.bfloat16, requires_grad=True) for rows in (tokens, words))
        labels, factors = torch.empty(tokens, dtype=torch.long), torch.empty(tokens)
        with Traffic() as traffic:
            total = loss.weighted_loss(hidden, weight, labels, factors, loss.Vocabulary(range(words)))
            torch.autograd.grad(total, (hidden, weight))
    print(f"{traffic.bytes / (tokens * words):.2f} bytes for each logit")
    assert 6 < traffic.bytes / (tokens * words) <= 12


@pytest.fixture
def reason_on_a_gpu(monkeypatch, tmp_path):
    """`unavailable` on a machine whose GPU suits Triton, and which has a compiler and Python's headers."""
    monkeypatch.setattr(fused._TRITON, "unavailable", lambda device: None)
    monkeypatch.setenv("CC", sys.executable)
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr(toolchain, "_python_headers", lambda: tmp_path)
    return lambda: fused.unavailable.__wrapped__(torch.device("cuda"))


def test_a_missing_compiler_is_named(reason_on_a_gpu, monkeypatch, tmp_path):
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "gcc or clang was not found" in reason_on_a_gpu()


def test_missing_python_headers_are_named(reason_on_a_gpu, tmp_path):
    (tmp_path / "Python.h").unlink()
    assert "python3-dev" in reason_on_a_gpu()


def test_a_driver_that_triton_cannot_load_is_a_reason_and_not_a_crash(reason_on_a_gpu, monkeypatch):
    def fail(_):
        raise AssertionError("no libcuda")

    monkeypatch.setattr(type(triton.runtime.driver), "active", property(fail))
    assert "AssertionError: no libcuda" in reason_on_a_gpu()


def test_the_cpu_is_left_to_torch():
    assert "needs a CUDA GPU" in fused.unavailable(torch.device("cpu"))


@pytest.mark.parametrize("kind", ["forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"])
@pytest.mark.parametrize("is_global", [False, True])
def test_every_kind_of_hook_is_noticed(kind, is_global):
    module = nn.Identity()
    register = getattr(all_modules, f"register_module_{kind}") if is_global else getattr(module, f"register_{kind}")
    with register(lambda *_: None):
        assert is_watched(module)
    assert not is_watched(module)


def test_a_replaced_forward_is_noticed():
    module = nn.Identity()
    module.forward = torch.sin
    assert is_watched(module)

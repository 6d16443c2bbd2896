import pytest
import torch

from megatron import cli
from megatron.kernels import backends, checks, decoding, fused, grouped, native
from megatron.kernels.backends.reference import Reference
from megatron.kernels.decoding.attention import _Problem
from megatron.parallel import launch
from tests.kernels.emulated_cuda import on_an_ampere


def lines_of(capsys):
    return {line[:16].strip(): line[17:] for line in capsys.readouterr().out.splitlines()}


def test_each_kernel_is_checked_or_has_its_reason(capsys):
    cli.run("report", [])
    lines, device = lines_of(capsys), launch.local_device()
    for name, reason in (backends.availability(device) | decoding.availability(device)).items():
        assert lines[name] == f"not available: {reason}" if reason else "cases match" in lines[name]
    for name in checks.FUSED:
        reason = native.MISSING if device.type == "cpu" else fused.unavailable(device)
        assert lines[name] == f"not available: {reason}" if reason else "cases match" in lines[name]
    assert all("3 cases match" in lines[name] for name in checks.EXPERTS)
    assert {"device", "Python", "deepspeed", "apex", "--compile"} <= set(lines)


def crash(result):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("owner", "method", "spoil", "name"),
    [
        (Reference, "backward", lambda grads: (grads[0], grads[1] * 1.001, grads[2]), "reference"),
        (Reference, "forward", lambda pair: (pair[0] * torch.nan, pair[1]), "reference"),
        (_Problem, "with_torch", crash, "torch"),
        (grouped, "_weight_gradient", lambda grad: grad.index_fill(0, grad.new_zeros(1).long(), 1), "products"),
    ],
    ids=["a gradient", "NaN", "a crash", "an empty group"],
)
def test_a_faulty_kernel_is_named_and_fails_the_command(owner, method, spoil, name, monkeypatch, capsys):
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: spoil(original(*arguments)))
    with pytest.raises(SystemExit, match=f"here: {name}$"):
        cli.run("report", [])
    lines = lines_of(capsys)
    assert "FAILS" in lines[name]
    assert "--compile" in lines


@pytest.mark.parametrize(("name", "count"), [("varlen-flash", 6), ("cuda-flash", 4), ("efficient", 9)])
def test_a_cuda_back_end_is_checked_on_the_cases_that_it_serves(name, count):
    with on_an_ampere(flash_takes_fp32=False):
        shares = [check.run() for check in checks.attention_checks(name, torch.device("cpu"))]
    assert len(shares) == count
    assert all(share <= 1 for share in shares)

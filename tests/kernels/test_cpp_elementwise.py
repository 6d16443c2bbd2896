"""The C++ norms, SwiGLU, rotary and loss against float64, and torch's versions, which serve without a compiler."""

from dataclasses import replace

import pytest
import torch

from megatron.kernels import checks, cpp_elementwise, elementwise, native, usage
from tests import reference
from tests.kernels import fused_checks
from tests.models import MODELS, assert_gradients_match, build, expected_weights, sample

INSTRUCTION_SETS = native.ops.instruction_sets() if native.ops else []
needs_ops = pytest.mark.skipif(not native.ops, reason="ops/ is not built")


@pytest.fixture(params=[*INSTRUCTION_SETS, "torch"])
def version(request, monkeypatch):
    """Afterwards, checks that no other version ran."""
    if request.param == "torch":
        monkeypatch.setattr(native, "ops", None)
    else:
        monkeypatch.setattr(native, "instruction_set", INSTRUCTION_SETS.index(request.param))
    usage.take()
    yield
    assert {name for _, name in usage.take()} == {"torch" if request.param == "torch" else "cpp"}


@needs_ops
@pytest.mark.parametrize("name", checks.FUSED)
@pytest.mark.parametrize("instruction_set", range(len(INSTRUCTION_SETS)), ids=INSTRUCTION_SETS)
def test_the_cases_of_the_report_match_in_each_dtype(name, instruction_set, monkeypatch):
    monkeypatch.setattr(native, "instruction_set", instruction_set)
    fused_checks.check_report(name, torch.device("cpu"), dtype_count=3)


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_norm_takes_any_strides_and_sizes(has_bias, version):
    for shape in [(5, 2, 33), (3, 3, 48), (4, 1, 3), (7, 1, 1030), (170, 2, 100)]:
        fused_checks.check_norm(elementwise, shape, has_bias)


def test_rotary_takes_any_strides_and_sizes(version):
    for length, batch, table_batch, size, half in [(2, 2, 2, 13, 3), (3, 3, 1, 24, 12), (70, 2, 1, 140, 66)]:
        fused_checks.check_rotary(elementwise.rotate_both, length, batch, table_batch, (3, 1), size, half)


def test_swiglu_takes_any_strides_and_sizes_and_stays_finite_far_from_zero(version):
    for shape in [(5, 2, 14), (3, 2), (40, 1, 2060)]:
        fused_checks.check_swiglu(elementwise, shape)
    fused_checks.check_swiglu_far_from_zero(elementwise)


@pytest.mark.parametrize("words", [37, 2100])
def test_the_loss_takes_strided_inputs_padding_and_several_chunks(words, version, monkeypatch):
    fused_checks.check_loss(monkeypatch, tokens=5, words=words, scale=3, weight=torch.randn(8, words + 3).T)


@needs_ops
@pytest.mark.parametrize("words", [range(10, 17), range(17, 17)], ids=["some words", "only padding"])
def test_a_rank_reads_and_writes_only_its_own_words(words):
    fused_checks.check_own_words(cpp_elementwise, words)


@needs_ops
@pytest.mark.parametrize("overflow", [torch.inf, torch.nan])
def test_a_logit_that_is_not_finite_shows_in_the_loss(overflow):
    fused_checks.check_overflow(cpp_elementwise, overflow)


@pytest.mark.parametrize("config", MODELS.values(), ids=MODELS)
def test_a_model_that_is_told_to_use_only_torchs_kernels_does_so_and_gives_the_reference(config):
    model, weights = build(replace(config, fused_kernels=False, attention_backend="torch")), expected_weights(config)
    ids, labels, segments, mask = sample()
    usage.take()
    model(ids, attention_mask=segments, labels=labels, loss_mask=mask)[0].backward()
    assert {name for _, name in usage.take()} == {"torch", "cpu-flash"}
    losses = reference.token_losses(reference.gpt(config, weights, ids, segments)[0], labels)
    ((losses * mask).sum() / mask.sum()).backward()
    assert_gradients_match(model, weights)

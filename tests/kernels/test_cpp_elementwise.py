"""The C++ norms, SwiGLU, rotary and loss against float64, and torch's versions, which serve without a compiler."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from megatron.kernels import checks, cpp_elementwise, elementwise, loss, native, usage
from tests import reference
from tests.kernels.fused_cases import assert_same, plain_norm, plain_rotary, plain_swiglu
from tests.kernels.test_attention import strided
from tests.models import MODELS, assert_gradients_match, assert_matches, build, expected_weights, sample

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
    cases = list(checks.fused_checks(name, torch.device("cpu")))
    assert len({case.split(",")[0] for case, _ in cases}) == 3
    for case, run in cases:
        assert run() <= 1, case


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_norm_takes_any_strides_and_sizes(has_bias, version):
    def ours(hidden, update, weight, bias=None):
        stream, first = elementwise.add_and_normalize(hidden, None, weight, bias, 0.01)
        return first, *elementwise.add_and_normalize(stream, update, weight, bias, 0.01)

    def plain(hidden, update, *parameters):
        return plain_norm(hidden, *parameters), hidden + update, plain_norm(hidden + update, *parameters)

    for shape in [(5, 2, 33), (3, 3, 48), (4, 1, 3), (7, 1, 1030), (170, 2, 100)]:
        make = partial(strided, random.Random(sum(shape)))
        assert_same(ours, plain, [make(shape), make(shape), *(make(shape[2:]) for _ in range(1 + has_bias))], make)


def test_rotary_takes_any_strides_and_sizes(version):
    for length, batch, table_batch, size, half in [(2, 2, 2, 13, 3), (3, 3, 1, 24, 12), (70, 2, 1, 140, 66)]:
        make = partial(strided, random.Random(size))
        tables = [make((length, table_batch, 1, half)) for _ in range(2)]

        def plain(*both, tables=tables):
            return [plain_rotary(each, *(table.double() for table in tables)) for each in both]

        ours = partial(elementwise.rotate_both, cos=tables[0], sin=tables[1])
        assert_same(ours, plain, [make((length, batch, count, size)) for count in (3, 1)], make)


def test_swiglu_takes_any_strides_and_sizes_and_stays_finite_far_from_zero(version):
    make = partial(strided, random.Random(0))
    for features in [make((5, 2, 14)), make((3, 2)), make((40, 1, 2060)), torch.tensor([[-200.0, 200, 3, 3]])]:
        assert_same(lambda features: [elementwise.swiglu(features)], plain_swiglu, [features], make)


@pytest.mark.parametrize("words", [37, 2100])
def test_the_loss_takes_strided_inputs_padding_and_several_chunks(words, version, monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_LOGITS", {})
    monkeypatch.setattr(loss, "_MIN_CHUNK_TOKENS", 3)
    make = partial(strided, random.Random(1))
    labels, factors = torch.tensor([0, 1, words - 1, 1, loss.IGNORED, 1, 7, 1, 20, 1])[::2], make((5,))

    def plain(hidden, weight):
        return [(F.cross_entropy(3 * hidden @ weight[:words].T, labels, reduction="none") * factors).sum()]

    def ours(hidden, weight):
        return [loss.weighted_loss(3 * hidden, weight, labels, factors, loss.Vocabulary(range(words)))]

    assert_same(ours, plain, [make((5, 8)), torch.randn(8, words + 3).T])


@needs_ops
@pytest.mark.parametrize("words", [range(10, 17), range(17, 17)], ids=["some words", "only padding"])
def test_a_rank_reads_and_writes_only_its_own_words(words):
    logits, labels = torch.randn(3, 8), torch.tensor([12, 17, 3])
    logits[:, len(words) :] = torch.nan
    own, is_label = logits[:, : len(words)].double(), labels[:, None] == torch.tensor(words)
    lse, target = cpp_elementwise.logsumexp_and_target(logits, labels, words.start, len(words))
    assert_matches(lse.exp(), own.exp().sum(1))
    assert_matches(target, (own * is_label).sum(1))
    whole, factors = torch.full((3,), 4.0), torch.tensor([1.0, -2, 0.5])
    cpp_elementwise.logits_to_gradient(logits, labels, whole, factors, words.start, len(words))
    assert_matches(logits, F.pad(((own - 4).exp() - is_label.double()) * factors[:, None], (0, 8 - len(words))))


@needs_ops
@pytest.mark.parametrize("overflow", [torch.inf, torch.nan])
def test_a_logit_that_is_not_finite_shows_in_the_loss(overflow):
    logits = torch.zeros(1, 8)
    logits[0, 5] = overflow
    assert not cpp_elementwise.logsumexp_and_target(logits, torch.tensor([0]), 0, 8)[0].isfinite()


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

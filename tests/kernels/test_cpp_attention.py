"""Our CPU attention against float64, at sizes that cross its panels, blocks, bands and splits."""

import random
from dataclasses import replace

import pytest
import torch

from megatron.kernels import Mask, attention, attention_forward, backends, native
from tests import reference
from tests.kernels.test_attention import check_against_float64, random_mask, results, strided

pytestmark = pytest.mark.skipif(not native.ops, reason="ops/ is not built")
INSTRUCTION_SETS = native.ops.instruction_sets() if native.ops else []


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    monkeypatch.setattr(native, "instruction_set", INSTRUCTION_SETS.index(request.param))


def test_it_is_the_default_for_all_but_a_few_queries_and_dropout():
    query, key = torch.zeros(64, 1, 2, 8), torch.zeros(64, 1, 1, 8)
    assert backends.choose_whole(query, key, Mask(window=5)).name == "cpp"
    assert backends.choose_whole(query[:1], key, Mask()) is None
    assert backends.choose_whole(query, key, Mask(), "cpp", dropout=True) is None
    assert backends.choose_whole(query, key, Mask(), "torch") is None


def test_any_size_stride_and_mask_gives_the_reference_results(instruction_set, monkeypatch):
    rng = random.Random(0)
    for _ in range(40):
        # The threads that the op is told of decide its bands and splits.
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=rng.randint(1, 3): threads)  # noqa: B008
        batch, groups, size = rng.randint(1, 2), rng.randint(1, 3), rng.choice([1, 7, 16, 40, 64, 80, 130])
        keys = rng.choice([rng.randint(1, 70), 64, 128, rng.randint(129, 330)])
        heads, queries = groups * rng.randint(1, 3), rng.choice([keys, keys, rng.randint(1, keys)])
        q, grad = (strided(rng, (queries, batch, heads, size)) for _ in range(2))
        k, v = (strided(rng, (keys, batch, groups, size)) for _ in range(2))
        mask, _, _ = random_mask(rng, batch, 1, queries, keys)
        mask = replace(mask, explicit=None, window=rng.choice([None, None, 1, 64, 100]))
        visible = reference.visibility(queries, keys, mask.key_segments, mask.causal, mask.window)
        check_against_float64(q, k, v, grad, mask, visible, "cpp")


@pytest.mark.parametrize("offset", [-200, -70, 0, 30, 400])
def test_queries_may_stand_before_among_or_after_the_keys(offset, instruction_set):
    q, grad = torch.randn(2, 150, 2, 2, 40)
    k, v = torch.randn(2, 140, 2, 1, 40)
    distance = torch.arange(150)[:, None] + offset - torch.arange(140)
    visible = ((distance >= 0) & (distance < 300))[None, None]
    check_against_float64(q, k, v, grad, Mask(True, offset, 300), visible, "cpp")


def test_scores_far_apart_stay_exact(instruction_set):
    q, k, v = torch.randn(3, 200, 1, 2, 64)
    q, k = (16 * q).round(), (4 * k).round()  # whole numbers, so that the scores are exact in fp32
    output, lse = attention_forward(q, k, v, Mask(), backend="cpp")
    assert lse.max() > 200
    exact = reference.attention(q.double(), k.double(), v.double(), reference.visibility(200, 200))
    assert (output - exact).abs().max() < 2e-6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_fp32_rounded_once(dtype, instruction_set):
    q, k, v = torch.randn(3, 90, 2, 2, 36).to(dtype)
    wide = attention(q.float(), k.float(), v.float(), backend="cpp")
    assert torch.equal(attention(q, k, v, backend="cpp"), wide.to(dtype))


def test_a_document_gives_the_same_bits_whatever_surrounds_it(instruction_set):
    tensors = torch.randn(4, 300, 1, 2, 40)
    segments = torch.tensor([[0] * 5 + [1] * 70 + [2] * 200 + [0] * 25])
    own = slice(75, 275)
    alone = results(lambda *t: attention(*t, backend="cpp"), tensors[:3, own], tensors[3, own])
    tensors[:, :75] = tensors[:, 275:] = torch.nan
    mask = Mask(query_segments=segments, key_segments=segments)
    packed = results(lambda *t: attention(*t, mask, backend="cpp"), tensors[:3], tensors[3])
    assert torch.equal(packed[0][own], alone[0])
    for mine, right in zip(packed[1:], alone[1:], strict=True):
        torch.testing.assert_close(mine[own], right)
        assert not mine[segments[0] == 0].any()


def test_a_nan_in_a_visible_key_reaches_the_output(instruction_set):
    q, k, v = torch.randn(3, 100, 1, 1, 40)
    k[70] = torch.nan
    is_nan = attention(q, k, v, backend="cpp").isnan().flatten(1)
    assert is_nan[70:].all()
    assert not is_nan[:70].any()


def test_a_nan_in_one_query_changes_no_other(instruction_set):
    q, k, v = torch.randn(3, 200, 1, 1, 32, generator=torch.Generator().manual_seed(0))
    exact = reference.attention(q.double(), k.double(), v.double(), reference.visibility(200, 200))
    for place in range(176, 192):
        is_spoiled = torch.arange(200) == place
        output = attention(q.masked_fill(is_spoiled[:, None, None, None], torch.nan), k, v, backend="cpp")
        assert output[is_spoiled].isnan().all()
        assert (output - exact)[~is_spoiled].abs().max() < 2e-6


def test_it_leaves_subnormal_numbers_to_torch():
    attention(*torch.randn(3, 512, 1, 2, 16), backend="cpp")
    assert (torch.full((2**20,), 1e-20) * 1e-20).all()

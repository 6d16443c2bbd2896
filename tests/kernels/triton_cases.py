"""The Triton kernels against float64. Without a GPU, test_triton.py runs this file in Triton's interpreter."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch

from megatron.kernels import Dropout, Mask, attention, attention_backward, attention_forward
from megatron.kernels.backends import triton_attention
from megatron.parallel import Mesh
from tests import reference
from tests.kernels.test_attention import assert_all_match, check_against_float64, results, strided
from tests.models import assert_gradients_match, assert_matches, build, expected_weights, sample, with_heads
from tests.parallel.test_fpdt import chunked
from tests.parallel.test_layouts import in_layout

ours = partial(attention, backend="triton")
HALVES = [torch.float16, torch.bfloat16] if torch.cuda.is_available() else [torch.float16]


@pytest.fixture(autouse=True)
def _on_the_best_device():
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        yield


@pytest.mark.parametrize("seed", range(12))
def test_any_strides_and_any_mask_give_the_reference_output_logsumexp_and_gradients(seed):
    rng = random.Random(seed)
    batch, groups, heads = rng.choice([(2, 1, 1), (1, 2, 2), (1, 1, 3)])
    keys, size = rng.randint(33, 56), [1, 16, 24, 80, 200, 256][seed % 6]
    queries = rng.choice([keys, keys, 1, rng.randint(1, keys)])
    q, grad = (strided(rng, (queries, batch, heads, size)) for _ in range(2))
    k, v = (strided(rng, (keys, batch, groups, size)) for _ in range(2))
    documents = (torch.arange(keys) + torch.randint(-5, 5, (batch, 1))).div(34, rounding_mode="floor") + 1
    segments = [None, documents << 40, torch.randint(3, (batch, keys)), documents > 0][seed % 4]
    causal, window = seed % 5 != 4, [None, 5, 37][seed % 3]
    own = None if segments is None else segments[:, keys - queries :]
    mask = Mask(causal, keys - queries, window, own, segments)
    check_against_float64(q, k, v, grad, mask, reference.visibility(queries, keys, segments, causal, window), "triton")


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("generation", "size"), [(8, 64), (8, 96), (8, 256), (9, 40), (9, 128), (9, 192)])
def test_half_precision_errs_at_most_twice_as_much_as_plain_torch(dtype, generation, size, monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(triton_attention, "_generation", lambda tensor: generation)
    q, k, v = torch.randn(270, 1, 3, size).to(dtype).split(1, dim=2)
    grad, segments = torch.randn(q.shape).to(dtype), torch.tensor([[1] * 258 + [2] * 9 + [0] * 3])
    visible = reference.visibility(270, 270, segments)
    mine = results(lambda *t: ours(*t, Mask(True, 0, None, segments, segments)), (q, k, v), grad)
    plain, exact = (
        results(partial(reference.attention, visible=visible), [t.to(kind) for t in (q, k, v)], grad)
        for kind in (dtype, torch.float64)
    )
    for one, other, right in zip(mine, plain, exact, strict=True):
        assert one.dtype == dtype
        assert (one - right).abs().max() <= 2 * (other - right).abs().max()


def test_backward_takes_the_logsumexp_over_all_keys():
    q, k, v, grad = torch.randn(4, 40, 1, 1, 16)
    whole = attention_forward(q, k, v, Mask(), backend="triton")
    first, second = (
        attention_backward(grad, q, k[span], v[span], *whole, Mask(query_offset=-span.start), backend="triton")
        for span in (slice(0, 19), slice(19, 40))
    )
    grads = first[0] + second[0], torch.cat([first[1], second[1]]), torch.cat([first[2], second[2]])
    plain = partial(reference.attention, visible=reference.visibility(40, 40))
    assert_all_match(grads, results(plain, [t.double() for t in (q, k, v)], grad)[1:])


@pytest.mark.parametrize(
    ("rule", "poisoned", "clean"),
    [("causal", 2, 0), ("window", 0, 2), ("documents", 0, 2), ("documents", 2, 0), ("padding", 0, 2)],
)
def test_hidden_blocks_are_skipped_in_both_directions(rule, poisoned, clean):
    """A block that is masked rather than skipped multiplies its NaN by zero, which is NaN."""
    thirds = torch.arange(48)[None] // 16
    ids = {"documents": thirds + 1, "padding": thirds.clamp(max=1)}.get(rule)
    mask = Mask(ids is None, 0, 9 if rule == "window" else None, ids, ids)
    q, k, v, grad = tensors = torch.randn(4, 48, 1, 1, 16)
    plain = partial(reference.attention, visible=reference.visibility(48, 48, ids, mask.causal, mask.window))
    exact = results(plain, [t.double() for t in (q, k, v)], grad)
    # Under causality alone, the first keys do meet the last queries.
    tensors[slice(1, 3) if rule == "causal" else slice(None), thirds[0] == poisoned] = torch.nan
    compared = 2 if rule == "causal" else 4
    mine = results(lambda *t: ours(*t, mask), (q, k, v), grad)
    assert_all_match(*([t[thirds[0] == clean] for t in side[:compared]] for side in (mine, exact)))


def test_dropout_is_independent_at_its_rate_and_the_same_in_both_directions():
    q, k, v, grad = torch.randn(4, 32, 2, 2, 32)
    k, v, mask = k[:, :, :1], v[:, :, :1], Mask(causal=False)
    identity = torch.eye(32)[:, None, None].expand_as(v)
    kept, other = (ours(q, k, identity, mask, dropout=Dropout(0.25, seed)) != 0 for seed in (7, 8))
    assert kept.double().mean().item() == pytest.approx(0.75, abs=0.03)
    for unrelated in (other, kept.transpose(0, 3), *(kept.roll(1, dim) for dim in range(4))):
        assert (kept & unrelated).double().mean().item() == pytest.approx(0.75**2, abs=0.04)

    def dropped(q, k, v):
        weights = reference.attention(q, k, identity.double(), reference.visibility(32, 32, causal=False))
        return torch.einsum("qbhk,kbd->qbhd", weights * kept / 0.75, v[:, :, 0])

    mine = results(lambda *t: ours(*t, mask, dropout=Dropout(0.25, 7)), (q, k, v), grad)
    assert_all_match(mine, results(dropped, [t.double() for t in (q, k, v)], grad))


@pytest.mark.parametrize("dim", range(3))
def test_offsets_beyond_32_bits_are_reached(dim, tmp_path):
    shape, strides = [1, 1, 1, 16], [16, 16, 16, 1]
    shape[dim], strides[dim] = 3, 2**30 + 16
    if torch.cuda.is_available():
        storage = torch.empty(2**31 + 128, dtype=torch.float16)
    else:  # a sparse file takes neither memory nor disk
        storage = torch.from_file(str(tmp_path / "sparse"), shared=True, size=2**31 + 128, dtype=torch.float16)
    far = [storage.as_strided(shape, strides, 0 if index < 2 else 64).normal_() for index in range(3)]
    grad = torch.randn(shape)
    assert all(map(torch.equal, results(ours, far, grad), results(ours, [t.contiguous() for t in far], grad)))


def test_a_4d_mask_goes_to_the_other_back_ends():
    q, k, v, grad = torch.randn(4, 9, 1, 1, 8)
    hidden = torch.rand(1, 1, 9, 9) < 0.5
    check_against_float64(q, k, v, grad, Mask(False, explicit=hidden), ~hidden, "triton")


def check_model(config, mesh):
    model, weights = build(config, mesh), expected_weights(config)
    ids, _, segments, _ = sample(batch=2, length=11)
    expected, _ = reference.gpt(config, weights, ids, segments)
    expected.sin().mean().backward()
    launched, original = set(), triton_attention._launch
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton_attention, "_launch", lambda name, *rest: launched.add(name) or original(name, *rest))
        logits = mesh.join(model(mesh.split(ids, 1), None, segments)[0], 1)
        logits.sin().mean().backward()
    mesh.reduce_gradients(model)
    assert launched == set(triton_attention.KERNELS)
    assert_matches(logits, expected)
    assert_gradients_match(model, weights)


@pytest.mark.parametrize("path", ["default", "ulysses", "fpdt"])
def test_a_packed_and_padded_batch_trains_through_the_kernels(path):
    config = replace(with_heads(2, 1), num_layers=1, attention_backend="triton", fused_kernels=False)
    if path != "ulysses":
        check_model(chunked(config, 6) if path == "fpdt" else config, Mesh.single())
    elif torch.cuda.device_count() == 1:
        pytest.skip("two ranks need two GPUs, or the interpreter")
    else:
        in_layout(check_model, config, 1, 2)

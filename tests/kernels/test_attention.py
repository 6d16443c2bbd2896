import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron.errors import UsageError
from megatron.kernels import Dropout, Mask, attention, attention_backward, attention_forward, backends, native, tiles
from megatron.kernels.attention import merge
from megatron.kernels.backends import Options
from tests import reference
from tests.models import assert_matches


@pytest.fixture(params=["fused", "torch", "reference"])
def backend(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(native, "ops", None)
    if request.param == "reference":
        monkeypatch.setattr(backends, "BACKENDS", backends.BACKENDS[-1:])
        monkeypatch.setattr(backends, "choose_whole", lambda *arguments: None)


def strided(rng, shape, dtype=torch.float32):
    """A tensor of this shape that is sliced, stepped, transposed or expanded at random along each dimension."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.6 else list(range(len(shape)))
    steps = [rng.choice([1, 1, 1, 1, 2, 3, 0]) for _ in shape]
    margins = [rng.choice([0, 0, 1, 8]) for _ in shape]
    base = torch.randn([shape[dim] * (steps[dim] or 1) + margins[dim] for dim in order], dtype=dtype)
    view = base.permute([order.index(dim) for dim in range(len(shape))])
    index = [slice(m, None, step) if step else slice(m, m + 1) for m, step in zip(margins, steps, strict=True)]
    return view[tuple(index)].expand(shape)


def random_mask(rng, batch, heads, queries, keys):
    """A mask, and the same as (visible, bias) for the reference."""
    causal, window = rng.random() < 0.8, rng.choice([None, None, None, 3, 9])
    rows = [sorted(rng.choices([1, 2, 3], k=keys)) for _ in range(batch)]
    for row in rows:
        start = rng.choice([0, rng.randrange(keys)])
        stop = rng.choice([keys, rng.randrange(keys)])
        row[start:stop] = [rng.choice([0, 0, 1])] * len(row[start:stop])
    segments = rng.choice([None, torch.tensor(rows), torch.tensor(rows[:1] * batch), torch.randint(3, (batch, keys))])
    visible, bias, explicit = reference.visibility(queries, keys, segments, causal, window), 0.0, None
    if rng.random() < 0.3:
        explicit = strided(rng, (rng.choice([1, batch]), rng.choice([1, heads]), queries, keys))
        hidden = explicit > rng.choice([-1, 1])
        visible = visible & ~hidden
        if rng.random() < 0.5:
            bias, explicit = explicit.double(), explicit.masked_fill(hidden, -torch.inf)
        else:
            explicit = hidden
    own = None if segments is None else segments[:, keys - queries :]
    return Mask(causal, keys - queries, window, own, segments, explicit), visible, bias


def results(function, tensors, grad):
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    output = function(*tensors)
    return output, *torch.autograd.grad(output, tensors, grad.to(output.dtype))


def assert_all_match(ours, exact, name=""):
    """Compared together: a gradient that is exactly zero, as with one key, has no size of its own."""
    assert_matches(*(torch.cat([t.flatten() for t in side]) for side in (ours, exact)), name=name)


def check_against_float64(q, k, v, grad, mask, visible, backend, bias=0.0):
    output, lse = attention_forward(q, k, v, mask, backend=backend)
    ours = output, *attention_backward(grad, q, k, v, output, lse, mask, backend=backend)
    q, k, v = q.double(), k.double(), v.double()
    assert_all_match(ours, results(lambda *t: reference.attention(*t, visible, bias), (q, k, v), grad))
    scores = torch.einsum("qbhd,kbhd->bhqk", q, k.repeat_interleave(q.size(2) // k.size(2), 2)) * q.size(3) ** -0.5
    exact = (scores + bias).masked_fill(~visible, -torch.inf).logsumexp(3).movedim(2, 0)
    assert torch.equal(lse == -torch.inf, exact == -torch.inf)
    assert not output[lse == -torch.inf].any()
    assert_matches(lse[exact.isfinite()], exact[exact.isfinite()])


@pytest.mark.parametrize("seed", range(8))
def test_any_strides_and_any_mask_give_the_reference_output_and_gradients(seed, backend, device, monkeypatch):
    rng = random.Random(seed)
    for case in range(40):
        monkeypatch.setattr(tiles, "BLOCK", rng.choice([4, 7, 512]))
        batch, groups, size, keys = rng.randint(1, 3), rng.randint(1, 3), rng.choice([1, 5, 8, 16]), rng.randint(1, 40)
        heads, queries = groups * rng.randint(1, 3), rng.choice([keys, keys, 1, rng.randint(1, keys)])
        q, grad = (strided(rng, (queries, batch, heads, size)) for _ in range(2))
        k, v = (strided(rng, (keys, batch, groups, size)) for _ in range(2))
        mask, visible, bias = random_mask(rng, batch, heads, queries, keys)
        scale, before = rng.choice([None, 0.5]), [t.clone() for t in (q, k, v, grad)]

        ours = results(lambda *t: attention(*t, mask, scale=scale), (q, k, v), grad)  # noqa: B023
        exact = results(lambda *t: reference.attention(*t, visible, bias, scale), [t.double() for t in (q, k, v)], grad)  # noqa: B023
        assert_all_match(ours, exact, f"case {case}")
        assert all(map(torch.equal, before, (q, k, v, grad)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("packed", [False, True])
def test_half_precision_errs_at_most_twice_as_much_as_plain_torch(dtype, packed, backend, device):
    q, k, v = torch.randn(256, 2, 8, 64).to(dtype).split([4, 2, 2], dim=2)
    grad = torch.randn(q.shape).to(dtype)
    segments = torch.tensor([[0] * 9 + [1] * 247, [1] * 100 + [2] * 156]) if packed else None
    visible = reference.visibility(256, 256, segments)
    ours = results(lambda *t: attention(*t, Mask(query_segments=segments, key_segments=segments)), (q, k, v), grad)
    plain = results(lambda *t: reference.attention(*t, visible), (q, k, v), grad)
    exact = results(lambda *t: reference.attention(*t, visible), [t.double() for t in (q, k, v)], grad)
    for mine, theirs, right in zip(ours, plain, exact, strict=True):
        assert mine.dtype == dtype
        assert (mine - right).abs().max() <= 2 * (theirs - right).abs().max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("spelling", ["segments", "boolean", "infinite", "lowest"])
def test_a_row_that_sees_nothing_gives_zeros_and_finite_gradients(dtype, spelling, backend, device):
    segments = torch.tensor([[0, 0, 0, 1, 1], [1] * 5, [0] * 5])
    hidden = ~reference.visibility(5, 5, segments)
    fill = -torch.inf if spelling == "infinite" else torch.finfo(dtype).min
    explicit = hidden if spelling == "boolean" else torch.zeros(hidden.shape, dtype=dtype).masked_fill(hidden, fill)
    mask = Mask(True, 0, None, segments, segments) if spelling == "segments" else Mask(False, explicit=explicit)
    tensors = torch.randn(3, 5, 3, 2, 8).to(dtype)
    padding = (segments == 0).T
    for tensor in results(lambda *t: attention(*t, mask), tensors, torch.ones_like(tensors[0])):
        assert tensor.isfinite().all()
        assert not tensor[padding].any()
    output, lse = attention_forward(*tensors, mask)
    assert torch.equal(lse == -torch.inf, padding[..., None].expand_as(lse))
    assert_matches(output, reference.attention(*tensors.double(), ~hidden), max(1e-5, torch.finfo(dtype).eps))


def test_blocks_of_keys_merge_to_the_whole_in_both_directions(backend, device):
    q, k, v, grad = torch.randn(4, 24, 2, 2, 8)
    segments = torch.tensor([[0] * 3 + [1] * 21, [1] * 10 + [2] * 14])
    spans = [slice(0, 7), slice(7, 16), slice(16, 24)]
    masks = [Mask(True, -span.start, None, segments, segments[:, span]) for span in spans]
    output, lse = torch.zeros_like(q), torch.full(q.shape[:3], -torch.inf)
    for span, mask in zip(spans, masks, strict=True):
        merge(output, lse, *attention_forward(q, k[span], v[span], mask))
    parts = [attention_backward(grad, q, k[s], v[s], output, lse, mask) for s, mask in zip(spans, masks, strict=True)]
    grad_q, grad_k, grad_v = zip(*parts, strict=True)

    visible = reference.visibility(24, 24, segments)
    exact = results(lambda *t: reference.attention(*t, visible), [t.double() for t in (q, k, v)], grad)
    for mine, right in zip((output, sum(grad_q), torch.cat(grad_k), torch.cat(grad_v)), exact, strict=True):
        assert_matches(mine, right)


@pytest.mark.parametrize("block", [5, 512])
def test_dropout_drops_at_its_rate_and_backward_uses_the_same_mask(block, device, monkeypatch):
    monkeypatch.setattr(tiles, "BLOCK", block)
    q, k, v, grad = torch.randn(4, 32, 2, 4, 32)
    identity = torch.eye(32)[:, None, None].expand_as(v)
    visible = reference.visibility(32, 32)
    # With the identity for values, the output is the attention weights themselves.
    kept = attention(q, k, identity, dropout=Dropout(0.25, seed=7)) != 0
    assert kept.sum() / (8 * visible.sum()) == pytest.approx(0.75, abs=0.03)
    assert not torch.equal(kept, attention(q, k, identity, dropout=Dropout(0.25, seed=8)) != 0)

    def dropped(q, k, v):
        return torch.einsum("qbhk,kbhd->qbhd", reference.attention(q, k, identity.double(), visible) * kept / 0.75, v)

    ours = results(lambda *t: attention(*t, dropout=Dropout(0.25, seed=7)), (q, k, v), grad)
    for mine, right in zip(ours, results(dropped, [t.double() for t in (q, k, v)], grad), strict=True):
        assert_matches(mine, right)


class LargestTensor(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.largest = max(self.largest, *sizes, 0)
        return result


@pytest.mark.parametrize("case", ["causal", "documents", "scattered", "window", "dropout"])
def test_nothing_the_size_of_the_score_matrix_is_made(case, backend, device):
    length = 2048
    positions = torch.arange(length)[None]
    segments = {"documents": positions // 700 + 1, "scattered": positions % 3}.get(case)
    mask = Mask(True, 0, 600 if case == "window" else None, segments, segments)
    tensors = torch.randn(4, length, 1, 1, 8)
    with LargestTensor() as watch:
        dropout = Dropout(0.1, 0) if case == "dropout" else None
        results(lambda *t: attention(*t, mask, dropout=dropout), tensors[:3], tensors[3])
    assert length * 8 <= watch.largest <= length * length / 16


@pytest.mark.parametrize("spelling", ["segments", "4-D causal", "past"])
def test_common_masks_need_no_bias_so_they_reach_every_fused_kernel(spelling):
    segments = torch.tensor([[0] * 100 + [1] * 1100, [1] * 500 + [2] * 600 + [0] * 100])
    mask, queries = {
        "segments": (Mask(True, 0, None, segments, segments), 1200),
        "4-D causal": (Mask(False, explicit=torch.ones(1, 1, 1200, 1200, dtype=torch.bool).triu(1)), 1024),
        "past": (Mask(query_offset=1197), 3),
    }[spelling]
    planned = tiles.plan(mask, 2, queries, 1200, torch.device("cpu")).tiles
    assert 2 <= len(planned) <= 3
    assert all(tile.kind is not tiles.Kind.BIASED for tile in planned)


@pytest.mark.parametrize("kernel", backends.BACKENDS[:3], ids=lambda kernel: type(kernel).__name__)
def test_the_private_cuda_operators_still_take_our_arguments(kernel):
    q, k, v = (torch.empty(2, heads, 256, 64, dtype=torch.bfloat16, device="meta") for heads in (4, 2, 2))
    options = Options(0.125, True, None, None)
    output, lse = kernel.forward(options, q, k, v)
    assert (output.shape, lse.shape) == (q.shape, q.shape[:3])
    assert [grad.shape for grad in kernel.backward(options, q, q, k, v, output, lse)] == [q.shape, k.shape, v.shape]


@pytest.mark.parametrize("key_shape", [(4, 2, 4, 8), (4, 1, 3, 8), (4, 2, 3, 4)])
def test_shapes_that_do_not_fit_are_refused(key_shape):
    with pytest.raises(UsageError, match=r"\[4, 2, 6, 8\]"):
        attention(torch.zeros(4, 2, 6, 8), torch.zeros(key_shape), torch.zeros(key_shape))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("grad", (15, 2, 6, 8)),
        ("query", (16, 2, 6, 4)),
        ("key", (9, 1, 3, 8)),
        ("value", (8, 2, 3, 8)),
        ("output", (16, 2, 3, 8)),
        ("lse", (16, 2, 1)),
        ("segments", (2, 8)),
    ],
)
def test_backward_refuses_shapes_that_do_not_fit(name, shape):
    shapes = dict.fromkeys(["grad", "query", "output"], (16, 2, 6, 8)) | dict.fromkeys(["key", "value"], (9, 2, 3, 8))
    shapes |= {"lse": (16, 2, 6), "segments": (2, 9), name: shape}
    tensors = {each: torch.ones(size) for each, size in shapes.items()}
    mask = Mask(True, 0, None, torch.ones(2, 16, dtype=torch.long), tensors.pop("segments").long())
    with pytest.raises(UsageError, match=", ".join(map(str, shape))):
        attention_backward(**tensors, mask=mask)

"""Checks of elementwise and loss kernels against float64, which the GPU's and the CPU's kernels both take."""

import random
from functools import partial

import torch
import torch.nn.functional as F

from megatron.kernels import checks, loss
from tests.kernels.test_attention import strided
from tests.models import assert_matches


def assert_same(ours, plain, inputs, make_grad=torch.randn):
    """Outputs and gradients. `plain` runs in float64."""
    mine = [tensor.detach().requires_grad_() for tensor in inputs]
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    outputs, expected = ours(*mine), plain(*exact)
    grads = [make_grad(output.shape) for output in outputs]
    outputs = *outputs, *torch.autograd.grad(outputs, mine, grads)
    expected = *expected, *torch.autograd.grad(expected, exact, grads)
    for actual, right in zip(outputs, expected, strict=True):
        assert_matches(actual, right)


def plain_norm(stream, weight, bias=None):
    centred = stream if bias is None else stream - stream.mean(-1, keepdim=True)
    normed = centred / (centred.square().mean(-1, keepdim=True) + 0.01).sqrt() * weight
    return normed if bias is None else normed + bias


def plain_rotary(heads, cos, sin):
    half = cos.size(3)
    turned = torch.complex(heads[..., :half], heads[..., half : 2 * half]) * torch.complex(cos, sin)
    return torch.cat([turned.real, turned.imag, heads[..., 2 * half :]], 3)


def plain_swiglu(features):
    gate, up = features.chunk(2, -1)
    return [gate * gate.sigmoid() * up]


def check_report(name, device, dtype_count):
    cases = list(checks.fused_checks(name, device))
    assert len({case.split(",")[0] for case, _ in cases}) == dtype_count
    for case, run in cases:
        assert run() <= 1, case


def check_norm(kernels, shape, has_bias):
    make = partial(strided, random.Random(sum(shape)))
    inputs = [make(shape), make(shape), *(make(shape[2:]) for _ in range(1 + has_bias))]

    def ours(hidden, update, weight, bias=None):
        stream, first = kernels.add_and_normalize(hidden, None, weight, bias, 0.01)
        return first, *kernels.add_and_normalize(stream, update, weight, bias, 0.01)

    def plain(hidden, update, *parameters):
        return plain_norm(hidden, *parameters), hidden + update, plain_norm(hidden + update, *parameters)

    assert_same(ours, plain, inputs, make)


def check_rotary(rotate, length, batch, table_batch, heads, size, half):
    make = partial(strided, random.Random(size))
    cos, sin = (make((length, table_batch, 1, half)) for _ in range(2))
    assert_same(
        lambda query, key: rotate(query, key, cos, sin),
        lambda *both: [plain_rotary(each, cos.double(), sin.double()) for each in both],
        [make((length, batch, count, size)) for count in heads],
        make,
    )


def check_swiglu(kernels, shape):
    make = partial(strided, random.Random(sum(shape)))
    assert_same(lambda features: [kernels.swiglu(features)], plain_swiglu, [make(shape)], make)


def check_swiglu_far_from_zero(kernels):
    assert_same(lambda features: [kernels.swiglu(features)], plain_swiglu, [torch.tensor([[-200.0, 200, 3, 3]])])


def check_loss(monkeypatch, tokens, words, scale, weight=None):
    """With strided inputs, three rows of padding and several chunks."""
    monkeypatch.setattr(loss, "CHUNK_LOGITS", {})
    monkeypatch.setattr(loss, "_MIN_CHUNK_TOKENS", 3)
    make = partial(strided, random.Random(1))
    labels = torch.tensor([0, 1, words - 1, 1, loss.IGNORED, 1, 7, 1, 20, 1])[: 2 * tokens : 2]
    factors = make((tokens,))
    inputs = [make((tokens, 8)), make((words + 3, 8)) if weight is None else weight]
    # The last bit of a large fp32 logit depends on the processor, so the reference takes the kernel's own logits.
    chunks, make_chunk = [], loss._Plan.chunk

    def note_logits(plan, *arguments):
        chunk = make_chunk(plan, *arguments)
        if isinstance(chunk, loss._KernelChunk):
            chunks.append(chunk.logits[:, :words].clone())
        return chunk

    monkeypatch.setattr(loss._Plan, "chunk", note_logits)

    def plain(hidden, weight):
        logits = scale * hidden @ weight[:words].T
        if chunks:
            assert_matches(torch.cat(chunks), logits)
            logits = logits + (torch.cat(chunks) - logits).detach()
        return [(F.cross_entropy(logits, labels, reduction="none") * factors).sum()]

    def ours(hidden, weight):
        return [loss.weighted_loss(scale * hidden, weight, labels, factors, loss.Vocabulary(range(words)))]

    assert_same(ours, plain, inputs)


def check_own_words(kernels, words):
    logits, labels = torch.randn(3, 8), torch.tensor([12, 17, 3])
    logits[:, len(words) :] = torch.nan
    own, is_label = logits[:, : len(words)].double(), labels[:, None] == torch.tensor(words)
    lse, target = kernels.logsumexp_and_target(logits, labels, words.start, len(words))
    assert_matches(lse.exp(), own.exp().sum(1))
    assert_matches(target, (own * is_label).sum(1))
    whole, factors = torch.full((3,), 4.0), torch.tensor([1.0, -2, 0.5])
    kernels.logits_to_gradient(logits, labels, whole, factors, words.start, len(words))
    assert_matches(logits, F.pad(((own - 4).exp() - is_label.double()) * factors[:, None], (0, 8 - len(words))))


def check_overflow(kernels, overflow):
    logits = torch.zeros(1, 8)
    logits[0, 5] = overflow
    assert not kernels.logsumexp_and_target(logits, torch.tensor([0]), 0, 8)[0].isfinite()

import pytest
import torch
import torch.nn.functional as F

from megatron.kernels import loss
from tests.kernels.test_attention import LargestTensor
from tests.models import assert_matches

WORDS = loss.Vocabulary(range(37))


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_LOGITS", {})
    monkeypatch.setattr(loss, "_MIN_CHUNK_TOKENS", 16)


def inputs(dtype=torch.float32):
    labels = torch.randint(37, (150,))
    labels[::7] = loss.IGNORED
    hidden, weight = (torch.randn(rows, 8).to(dtype).requires_grad_() for rows in (150, 40))
    return hidden, weight, labels, torch.rand(150) * (torch.rand(150) > 0.2)


def ours(form, hidden, weight, labels, factors):
    rows = loss.target_rows(labels, hidden.device)
    if form == "weighted":
        return loss.weighted_loss(hidden, weight, labels, factors, WORDS, rows=rows)
    return (loss.token_losses(hidden, weight, labels, WORDS, rows=rows) * factors).sum()


def plain(hidden, weight, labels, factors):
    logits = (hidden @ weight[:37].T).to(torch.promote_types(hidden.dtype, torch.float32))
    return (F.cross_entropy(logits, labels, reduction="none") * factors).sum()


def results(function, hidden, weight, *rest, scale=3.0):
    value = function(hidden, weight, *rest)
    return value, *torch.autograd.grad(value * scale, (hidden, weight))


@pytest.mark.parametrize("form", ["weighted", "per token"])
def test_loss_and_gradients_match_and_padding_takes_no_probability(form, device):
    hidden, weight, *rest = inputs()
    with LargestTensor() as watch:
        actual = results(lambda *t: ours(form, *t), hidden, weight, *rest)
    for mine, right in zip(actual, results(plain, hidden.double(), weight.double(), *rest), strict=True):
        assert_matches(mine, right)
    assert not actual[2][37:].any()
    assert watch.largest < 150 * 37 / 4


@pytest.mark.parametrize("form", ["weighted", "per token"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_tiny_factors_under_a_large_loss_scale_do_not_underflow(form, dtype, device):
    hidden, weight, labels, factors = inputs(dtype)
    arguments = labels, factors * 2.0**-24
    actual = results(lambda *t: ours(form, *t), hidden, weight, *arguments, scale=2.0**24)
    theirs = results(plain, hidden, weight, *arguments, scale=2.0**24)
    exact = results(plain, hidden.double(), weight.double(), *arguments, scale=2.0**24)
    for mine, other, right in zip(actual[1:], theirs[1:], exact[1:], strict=True):
        assert (mine - right).abs().max() <= 2 * (other - right).abs().max()

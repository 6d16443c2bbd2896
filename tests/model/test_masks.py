import pytest
import torch

from megatron.kernels import backends
from tests import reference
from tests.models import MODELS, assert_gradients_match, assert_matches, build, expected_weights, sample


@pytest.fixture(params=MODELS)
def config(request):
    return MODELS[request.param]


@pytest.fixture(params=["fused", "reference"], autouse=True)
def backend(request, monkeypatch, device):
    if request.param == "reference":
        monkeypatch.setattr(backends, "BACKENDS", backends.BACKENDS[-1:])


def padded(prompts, side, pad_id):
    rows = [prompt + 1 for prompt in prompts]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    return (ids - 1).masked_fill(ids == 0, pad_id), ids != 0


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("pad_id", [0, 100])
def test_padding_does_not_change_real_tokens(config, side, pad_id):
    model, prompts = build(config), [torch.randint(100, (length,)) for length in (3, 5, 8)]
    ids, mask = padded(prompts, side, pad_id)
    logits, _ = model(ids, None, mask)
    assert logits.isfinite().all()
    for row, real, prompt in zip(logits, mask, prompts, strict=True):
        assert_matches(row[real], model(prompt[None])[0][0])


@torch.no_grad()
def test_left_padded_greedy_decoding_matches_each_prompt_alone(config):
    model, prompts = build(config), [torch.randint(100, (length,)) for length in (3, 5, 8)]
    (new, mask), past = padded(prompts, "left", 7), None
    for _ in range(8):
        logits, past = model(new, None, mask, layer_past=past, get_present=True)
        new, mask = logits[:, -1:].argmax(-1), torch.cat([mask, mask.new_ones(3, 1)], 1)
        prompts = [torch.cat([prompt, model(prompt[None])[0][0, -1:].argmax(-1)]) for prompt in prompts]
        assert new[:, 0].tolist() == [prompt[-1] for prompt in prompts]


def test_no_mask_is_causal_and_equals_every_spelling_of_it(config):
    model, ids = build(config), torch.randint(100, (2, 16))
    logits, _ = model(ids)
    future = torch.ones(1, 1, 16, 16, dtype=torch.bool).triu(1)
    larger = torch.ones(1, 1, 20, 20, dtype=torch.bool).triu(1)
    for mask in (None, torch.ones(2, 16), torch.ones(1, 16, dtype=torch.bool), future, future * -1e4, larger):
        assert_matches(model(ids, None, mask)[0], logits)
    ids[:, 10] += 1
    changed, _ = model(ids)
    assert torch.equal(changed[:, :10], logits[:, :10])
    assert (changed[:, 10:] != logits[:, 10:]).any(-1).all()


def test_each_packed_document_matches_its_solo_run(config):
    model, ids, cuts = build(config), torch.randint(100, (2, 16)), (5, 9)
    segments = torch.tensor([[1] * cut + [2] * (16 - cut) for cut in cuts])
    positions = torch.tensor([[*range(cut), *range(16 - cut)] for cut in cuts])
    logits, _ = model(ids, positions, segments)
    for row, cut in enumerate(cuts):
        for span in (slice(0, cut), slice(cut, 16)):
            assert_matches(logits[row, span], model(ids[row, None, span])[0][0])


@pytest.mark.parametrize("is_float", [False, True])
def test_a_4d_mask_replaces_causality(config, is_float):
    model, weights, ids = build(config), expected_weights(config), sample()[0]
    bias = torch.randn(3, config.num_attention_heads, 13, 13)
    hidden = bias < -0.5
    logits, _ = model(ids, None, bias.masked_fill(hidden, -torch.inf) if is_float else hidden)
    expected, _ = reference.gpt(config, weights, ids, visible=~hidden, bias=bias.double() * is_float)
    assert_matches(logits, expected)
    for result in (logits, expected):
        result.sin().mean().backward()
    assert_gradients_match(model, weights)

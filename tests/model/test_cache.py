import copy
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from megatron.errors import UsageError
from megatron.model import ParallelAttention, ParallelTransformer, ParallelTransformerLayer
from tests import reference
from tests.models import LLAMA, MODELS, assert_gradients_match, assert_matches, build, expected_weights, sample


def flat(cache):
    return torch.stack([torch.stack(list(layer)) for layer in cache])


@pytest.mark.parametrize("config", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("masked", [False, True])
def test_a_prompt_and_then_any_numbers_of_tokens_give_the_full_pass(config, mode, masked, device):
    model, (ids, _, segments, _) = build(config), sample()
    expected, cache = reference.gpt(config, expected_weights(config), ids, segments if masked else None)
    past = None
    for start, stop in pairwise([0, 5, 6, 9, 9, 10, 13]):
        with mode():
            mask = segments[:, :stop] if masked else None
            logits, past = model(ids[:, start:stop], None, mask, layer_past=past, get_present=True)
        assert_matches(logits, expected[:, start:stop])
        assert_matches(flat(past), flat(cache)[:, :, :stop])


def test_gradients_flow_through_a_past():
    model, weights, ids = build(LLAMA), expected_weights(LLAMA), sample()[0]
    reference.gpt(LLAMA, weights, ids)[0][:, 5:].sin().mean().backward()
    model(ids[:, 5:], layer_past=model(ids[:, :5], get_present=True)[1])[0].sin().mean().backward()
    assert_gradients_match(model, weights)


@torch.no_grad()
def test_the_first_continuation_appends_in_place_and_a_second_gives_its_own_answer():
    model, (ids, other, _, _) = build(LLAMA), sample()
    other = torch.cat([ids[:, :5], other[:, 5:]], 1)
    _, past = model(ids[:, :5], get_present=True)
    snapshot = flat(past)
    _, first = model(ids[:, 5:8], layer_past=past, get_present=True)
    _, second = model(other[:, 5:8], layer_past=past, get_present=True)
    assert past[0][0].data_ptr() == first[0][0].data_ptr() != second[0][0].data_ptr()
    for tokens, cache in ((ids, first), (other, second)):
        assert_matches(model(tokens[:, 8:], layer_past=cache)[0], model(tokens)[0][:, 8:])
        assert_matches(flat(cache), flat(model(tokens[:, :8], get_present=True)[1]))
    assert torch.equal(flat(past), snapshot)


@torch.no_grad()
def test_a_past_may_be_cropped_reordered_copied_or_plain():
    model, ids, order = build(LLAMA), sample()[0], [2, 0, 0]
    full, _ = model(ids)
    _, past = model(ids[:, :8], get_present=True)
    snapshot = flat(past)
    cropped = [(key[:4], value[:4]) for key, value in past]
    assert_matches(model(ids[:, 4:], layer_past=cropped, get_key_value=True)[0], full[:, 4:])
    reordered = [[key[:, order], value[:, order]] for key, value in past]
    assert_matches(model(ids[order, 8:], layer_past=reordered)[0], full[order, 8:])
    for plain in (snapshot, copy.deepcopy(past)):
        assert_matches(model(ids[:, 8:], layer_past=plain)[0], full[:, 8:])
    assert torch.equal(flat(past), snapshot)
    key = copy.deepcopy(past)[0][0]
    assert key.untyped_storage().nbytes() == key.nbytes


def test_the_cache_grows_and_moves_between_grad_modes():
    model, ids = build(LLAMA), torch.randint(100, (1, 300))
    expected, _ = model(ids)
    past, modes = None, [torch.inference_mode, torch.no_grad, torch.no_grad, torch.no_grad, torch.enable_grad] * 2
    for mode, (start, stop) in zip(modes, pairwise(range(0, 301, 30)), strict=True):
        with mode():
            logits, past = model(ids[:, start:stop], layer_past=past, get_present=True)
        assert_matches(logits, expected[:, start:stop])


def test_appending_does_not_spoil_a_graph_that_read_the_past():
    model, ids, factor = build(LLAMA), sample()[0], torch.ones((), requires_grad=True)
    with torch.no_grad():
        _, past = model(ids[:, :5], get_present=True)
    total = (past[0][0] * factor).sum()
    with torch.no_grad():
        model(ids[:, 5:], layer_past=past, get_present=True)
    total.backward()
    assert_matches(factor.grad, past[0][0].sum())


@pytest.mark.parametrize("kind", [ParallelTransformer, ParallelTransformerLayer, ParallelAttention])
def test_every_module_continues_from_its_own_cache(kind):
    module, hidden = build(LLAMA, kind=kind), torch.randn(9, 2, 32)
    _, past = module(hidden[:6], get_present=True)
    output, present = module(hidden[6:], layer_past=past, get_present=True)
    assert_matches(output, module(hidden)[0][6:])
    key, value = present[-1] if kind is ParallelTransformer else present
    assert key.shape == value.shape == (9, 2, 3, 8)


@torch.no_grad()
def test_inference_params_change_in_place_and_name_their_limit():
    model, ids = build(LLAMA), sample()[0]
    params = SimpleNamespace(max_sequence_len=12, max_batch_size=4, batch_size_offset=1, key_value_memory_dict={})
    for start, stop in pairwise([0, 5, 6, 12]):
        params.sequence_len_offset = start
        assert_matches(model(ids[:, start:stop], inference_params=params)[0], model(ids)[0][:, start:stop])
    params.sequence_len_offset = 12
    with pytest.raises(UsageError, match="holds 12 tokens"):
        model(ids[:, 12:], inference_params=params)

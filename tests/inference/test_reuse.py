"""A decoding step and its graphs serve one `generate` after another, for as long as that is safe."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import megatron
from megatron.execution import decode_step, graphs
from megatron.kernels import usage
from megatron.parallel.group import Group
from tests.inference.fake_graphs import counted_graphs
from tests.inference.models import ONE_LAYER, make, prompts
from tests.inference.test_hybrid import start
from tests.models import assert_matches
from tests.ranks import on_ranks


@pytest.fixture
def counts():
    with counted_graphs() as counts:
        yield counts


@pytest.fixture
def peer():
    return make()


@pytest.fixture
def model(peer):
    return megatron.init_inference(copy.deepcopy(peer)).module


def generate(model, inputs=None, tokens=4, **settings):
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    return model.generate(
        **inputs or prompts(), **lengths, output_logits=True, return_dict_in_generate=True, **settings
    )


def assert_same(model, peer, inputs=None, tokens=4):
    ours, theirs = generate(model, inputs, tokens), generate(peer, inputs, tokens)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_matches(torch.stack(ours.logits), torch.stack(theirs.logits))
    return ours


def cache_of(result):
    (cache,) = (value for value in result.values() if hasattr(value, "layers"))
    return cache


def kept(model):
    """A weak reference to the one step that the model keeps."""
    (only,) = model.base_model.body.kept_steps._steps
    return weakref.ref(only)


def first_mlp(model):
    return model.base_model.body.gpt.encoder.layers[0].mlp


def test_one_graph_serves_other_prompts_and_new_values_of_the_weights(model, peer, counts):
    held = [assert_same(model, peer), assert_same(model, peer, prompts((12, 12, 12), seed=1))]
    other = make(seed=1)
    model.load_state_dict(other.state_dict())
    model.to(model.device)
    usage.take()
    assert_same(model, other, prompts((2, 1, 2), seed=2))
    assert (counts.recordings, counts.replays) == (1, 3 * 3 - 1)
    assert ("decode attention", "torch") in usage.take()
    assert all(cache_of(result).get_seq_length() for result in held)


def _replace_a_weight(model, peer):
    linear = first_mlp(model).dense_4h_to_h
    linear.weight = torch.nn.Parameter(2 * linear.weight)
    peer.model.layers[0].mlp.down_proj.weight.data *= 2


def _move_a_weight(model, peer):
    weight = first_mlp(model).dense_4h_to_h.weight
    weight.data = 2 * weight.data
    peer.model.layers[0].mlp.down_proj.weight.data *= 2


def _add_a_hook(model, peer):
    for mlp in (first_mlp(model), peer.model.layers[0].mlp):
        mlp.register_forward_hook(lambda _, __, output: 2 * output)


class Doubled(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args):
        return 2 * self.inner(*args)


def _add_an_adapter(model, peer):
    first_mlp(model).dense_4h_to_h = Doubled(first_mlp(model).dense_4h_to_h).eval()
    peer.model.layers[0].mlp.down_proj.weight.data *= 2


@pytest.mark.parametrize("change", [_replace_a_weight, _move_a_weight, _add_a_hook, _add_an_adapter])
def test_a_changed_model_drops_its_step(change, model, peer, counts):
    generate(model)
    earlier = kept(model)
    change(model, peer)
    assert_same(model, peer)
    assert earlier() is None


def test_other_rows_or_inference_mode_get_another_step(model, peer):
    for is_inference, lengths in ((False, (3, 5)), (True, (3, 5)), (False, (3, 5)), (False, (4,))):
        earlier = [weakref.ref(each) for each in model.base_model.body.kept_steps._steps]
        with torch.inference_mode(is_inference):
            assert_same(model, peer, prompts(lengths))
        assert kept(model)() is not None
        assert all(each() is None for each in earlier)


def test_a_cast_frees_the_step_at_once_and_so_does_deleting_the_model(peer):
    model = megatron.init_inference(peer).module
    generate(model)
    earlier = kept(model)
    model.bfloat16()
    assert earlier() is None
    other = megatron.init_inference(make()).module
    generate(other)
    earlier = kept(other)
    del other
    gc.collect()
    assert earlier() is None


def test_copies_and_pickles_leave_the_step_behind(model, peer, counts):
    generate(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert not len(twin.base_model.body.kept_steps)
        assert_same(twin, peer)
    assert kept(model)() is not None


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # older releases have no other name
@pytest.mark.parametrize("variant", ["llama", "mistral"])
def test_a_returned_cache_never_changes_and_can_be_continued(variant, counts):
    peer = make(variant)
    model = megatron.init_inference(copy.deepcopy(peer)).module
    inputs = prompts((8, 8))
    first = generate(model, inputs)
    cache = cache_of(first)
    before = [(layer.keys.clone(), layer.values.clone()) for layer in cache.layers]
    generate(model, prompts((9, 9), seed=1))
    for layer, (keys, values) in zip(cache.layers, before, strict=True):
        assert torch.equal(layer.keys, keys)
        assert torch.equal(layer.values, values)
    going_on = {"input_ids": first.sequences, "attention_mask": torch.ones_like(first.sequences)}
    continued = generate(model, going_on, past_key_values=cache)
    assert_matches(torch.stack(continued.logits), torch.stack(generate(peer, going_on).logits))
    assert counts.recordings == 1


def test_keys_that_were_taken_from_the_cache_during_a_call_never_change(model):
    taken = []
    with model.register_forward_hook(lambda _, __, output: taken.append(cache_of(output).layers[0].keys[0])):
        generate(model)
    before = taken[-1].clone()
    generate(model, prompts(seed=1))
    assert torch.equal(taken[-1], before)


def test_a_text_that_was_not_finite_does_not_reach_the_next(model, peer, counts):
    inputs = prompts((20, 20, 20))
    vectors = torch.full((3, 20, model.config.hidden_size), torch.nan, device=model.device)
    generate(model, {"inputs_embeds": vectors, "attention_mask": inputs["attention_mask"]})
    assert kept(model)()._cache.isnan().any()
    assert_same(model, peer)
    assert counts.recordings == 1


def test_after_a_long_text_a_short_one_reads_only_a_short_stretch(model, peer, counts, monkeypatch):
    monkeypatch.setattr(decode_step, "_MIN_SPARE_TOKENS", 4)
    assert_same(model, peer, prompts((26,)))
    long = kept(model)
    read, attend = set(), F.scaled_dot_product_attention

    def noted(query, keys, *args, **kwargs):
        read.add(keys.size(2))
        return attend(query, keys, *args, **kwargs)

    with mock.patch.object(F, "scaled_dot_product_attention", noted):
        generate(model, prompts((2,)), tokens=10)
    assert read - {2} == {4, 8, 12}
    recordings = counts.recordings
    assert_same(model, peer, prompts((2,)), tokens=10)
    assert (kept(model)(), counts.recordings) == (long(), recordings)


def test_threads_that_generate_at_once_have_a_step_each(model, peer):
    generate(model)
    meeting, users, call = threading.Barrier(2, timeout=60), {}, decode_step.DecodeStep._run

    def in_turn(self, *args):
        users.setdefault(self, set()).add(threading.get_ident())
        meeting.wait()
        return call(self, *args)

    # One thread's work on a GPU could spoil the other's recording.
    no_graphs = mock.patch.object(graphs, "can_record", lambda *_: False)
    with mock.patch.object(decode_step.DecodeStep, "_run", in_turn), no_graphs, ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda seed: assert_same(model, peer, prompts(seed=seed)), range(2)))
    assert [len(threads) for threads in users.values()] == [1, 1]


@pytest.mark.parametrize(("backend", "records"), [("cuda:nccl", True), ("cpu:gloo,cuda:nccl", True), ("gloo", False)])
def test_a_graph_holds_only_nccls_collectives(backend, records, monkeypatch):
    monkeypatch.setattr(dist, "get_backend_config", lambda _: str(dist.BackendConfig(backend)))
    assert graphs.can_record(torch.device("cuda"), Group(object(), 0, 2)) == records


def _graphs_after_a_group_ends():
    group = dist.new_group()
    with counted_graphs() as counts:
        held, total = graphs.Graphs(has_collectives=True), prompts()["input_ids"]
        for _ in range(2):
            held.run("key", total.zero_)
        dist.destroy_process_group(group)
    return counts.recordings, len(held._graphs)


def test_graphs_go_before_their_group_or_nccl_would_hang():
    assert on_ranks(2, _graphs_after_a_group_ends) == [(1, 0)] * 2


def _keeps_its_step_when_one_rank_moves_a_weight():
    model = megatron.init_inference(make(**ONE_LAYER), mp_size=2).module
    generate(model)
    earlier = kept(model)
    generate(model)
    was_kept = earlier() is not None
    if dist.get_rank() == 1:
        first_mlp(model).dense_4h_to_h.weight.data = first_mlp(model).dense_4h_to_h.weight.data.clone()
    generate(model)
    return was_kept, earlier() is not None


def test_tp_ranks_keep_or_drop_their_steps_together():
    assert on_ranks(2, _keeps_its_step_when_one_rank_moves_a_weight) == [(True, False)] * 2


def _hybrid_engine_frees(tp):
    engine, inputs = start(make(**ONE_LAYER), 3, tp), prompts()
    ids = inputs["input_ids"]
    generate(engine, inputs)
    shard = weakref.ref(engine.generation.shard.body.gpt.encoder)
    (earlier,) = map(weakref.ref, engine.generation.shard.body.kept_steps._steps)
    with torch.no_grad():
        engine(ids)
    generate(engine, inputs)
    assert earlier() is not None
    loss = engine(ids, labels=ids).loss
    assert earlier() is None
    engine.backward(loss)
    generate(engine, inputs)
    engine.step()
    assert shard() is None
    engine.destroy()


@pytest.mark.parametrize("tp", [1, 2])
def test_the_hybrid_engine_frees_its_step_to_train_and_its_shard_to_update(tp):
    on_ranks(2, _hybrid_engine_frees, tp)

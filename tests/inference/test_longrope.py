"""A text that outgrows LongRoPE's original context, of 8 tokens here, continues as in transformers' Phi-3."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import megatron
from megatron.inference import shared_batch
from megatron.inference.generator import Generator
from tests.inference.models import make, prompts
from tests.inference.test_hybrid import start
from tests.models import assert_matches
from tests.ranks import on_ranks

PHI = "phi3, longrope"
SETTINGS = {"min_new_tokens": 7, "max_new_tokens": 7, "output_logits": True, "return_dict_in_generate": True}
LOOPS = {"own loop": {}, "transformers' loop": {"output_hidden_states": True}, "beams": {"num_beams": 2}}


def assert_generates_alike(model, peer, inputs, settings, **own_settings):
    ours = model.generate(**inputs, **SETTINGS, **settings, **own_settings)
    theirs = peer.generate(**inputs, **SETTINGS, **settings)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_matches(torch.stack(ours.logits), torch.stack(theirs.logits))


def injected_and_wrapped(peer):
    model = megatron.init_inference(copy.deepcopy(peer))
    wrapped = Generator(model.base_model.body.gpt)
    wrapped.generation_config = model.generation_config
    return model, wrapped


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("lengths", [(3, 5), (8, 2)])
def test_the_text_is_read_again_when_it_outgrows_the_original_context(lengths, loop):
    peer = make(PHI)
    for model in injected_and_wrapped(peer):
        assert_generates_alike(model, peer, prompts(lengths), LOOPS[loop])


@pytest.mark.parametrize("loop", LOOPS)
def test_the_chunks_of_a_long_prompt_take_the_frequencies_of_the_whole(loop):
    peer = make(PHI)
    for model in injected_and_wrapped(peer):
        assert_generates_alike(model, peer, prompts((11, 4)), LOOPS[loop], prefill_chunk_size=3)


def test_another_family_keeps_its_cache_when_injected_and_is_read_again_from_a_checkpoint():
    factors = {"short_factor": [1.0, 1.2, 1.5, 2.0], "long_factor": [1.5, 3.0, 4.0, 5.0], "factor": 4.0}
    peer = make("llama", rope_scaling={"rope_type": "longrope", "original_max_position_embeddings": 8, **factors})
    injected, wrapped = injected_and_wrapped(peer)
    assert_generates_alike(injected, peer, prompts((3, 5)), {})
    peer.generation_config.use_cache = False
    assert_generates_alike(wrapped, peer, prompts((3, 5)), {})


def follows_its_own_lengths():
    peer, rank = make(PHI), dist.get_rank()
    engine = start(copy.deepcopy(peer), 0, 2)
    rounds = [
        [((3, 6), {"num_beams": 2}), ((4,), {})],  # they outgrow the context at different tokens
        [((11,), {}), ((2, 1), {})],  # one is long from the start, and the other stays short
    ]
    with mock.patch.object(shared_batch, "PROMPT_CHUNK", 5):
        for lengths, settings in (each[rank] for each in rounds):
            assert_generates_alike(engine, peer, prompts(lengths, seed=rank), settings)
    engine.destroy()


def test_in_the_hybrid_engines_shared_batch_each_rank_follows_the_length_of_its_own_texts():
    on_ranks(2, follows_its_own_lengths)

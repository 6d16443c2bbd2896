"""Our own loop gives what transformers' loop gives, and leaves to it whatever it does not know."""

import copy
from unittest import mock

import pytest
import torch
from transformers import DynamicCache, GenerationConfig, LlamaForCausalLM

import megatron
from megatron.errors import UsageError
from megatron.execution import decode_step
from megatron.inference import continuation
from tests.inference.models import DEVICE, make, prompts
from tests.models import assert_matches

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the loop is for the CPU")
EVERYTHING = {"max_new_tokens": 9, "return_dict_in_generate": True, "output_logits": True, "output_scores": True}


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


def pair(variant="llama"):
    peer = make(variant)
    return megatron.init_inference(copy.deepcopy(peer)).module, peer


def takes_own_loop(model, peer, inputs=None, **settings):
    """Whichever loop it takes, the results must be the peer's."""
    results, read = [], continuation.Continuation.read_prompt
    with mock.patch.object(continuation.Continuation, "read_prompt", autospec=True, side_effect=read) as calls:
        for each in (model, peer):
            torch.manual_seed(1)
            results.append(each.generate(**inputs or prompts(), **EVERYTHING | copy.deepcopy(settings)))
    ours, theirs = results
    assert list(ours) == list(theirs)
    assert torch.equal(ours.sequences, theirs.sequences)
    for name in ("logits", "scores"):
        assert_matches(*(torch.stack(result[name]).nan_to_num(neginf=-50) for result in results))
    for layer, other in zip(ours[-1].layers, theirs[-1].layers, strict=True):
        assert layer.get_seq_length() == other.get_seq_length()
        assert_matches(layer.keys[:, :, -1], other.keys[:, :, -1])
    return calls.called


@pytest.mark.parametrize("variant", ["gpt2", "mistral", "gemma3"])
@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "prefill_chunk_size": 3},
        {"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 0.7, "num_return_sequences": 2},
        {"do_sample": True, "eos_token_id": list(range(10, 25)), "pad_token_id": None, "min_new_tokens": 2},
    ],
    ids=["greedy", "sampling", "rows that end early"],
)
def test_the_loop_generates_as_transformers_does(variant, settings, monkeypatch):
    monkeypatch.setattr(decode_step, "_MIN_SPARE_TOKENS", 5)
    monkeypatch.setattr(continuation, "_ROTATIONS_AT_ONCE", 2)
    model, peer = pair(variant)
    assert takes_own_loop(model, peer, **settings)
    assert takes_own_loop(model, peer, prompts((4, 4)), **settings)


def test_a_streamer_gets_what_transformers_would_give_it():
    streams = []
    for model in pair():
        streams.append(Streamer())
        model.generate(**prompts(), max_new_tokens=5, streamer=streams[-1])
    assert streams[0] == streams[1]


@pytest.mark.parametrize(
    "settings",
    [{"num_beams": 2}, {"guidance_scale": 1.5}, {"position_ids": torch.arange(8)[None]}, {"past_key_values": None}],
    ids=lambda settings: next(iter(settings)),
)
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # older releases have no other name
def test_other_arguments_are_left_to_transformers(settings):
    settings = {name: DynamicCache() if value is None else value for name, value in settings.items()}
    assert not takes_own_loop(*pair(), **settings)


def test_a_setting_counts_wherever_it_stands():
    model, peer = pair()
    assert not takes_own_loop(model, peer, generation_config=GenerationConfig(num_beams=2))
    model.generation_config.num_beams = peer.generation_config.num_beams = 2
    assert not takes_own_loop(model, peer)


@pytest.mark.parametrize("part", ["get_input_embeddings", "get_output_embeddings"])
def test_a_hook_outside_the_layers_runs_for_every_token(part):
    model, peer = pair()
    for each in (model, peer):
        getattr(each, part)().register_forward_hook(lambda _, __, output: 2 * output)
    assert not takes_own_loop(model, peer)


def test_a_subclass_keeps_its_forward():
    class Doubled(LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, position_ids=None, **options):
            output = super().forward(input_ids, attention_mask, position_ids, **options)
            output.logits = 2 * output.logits
            return output

    model, peer = pair()
    model.__class__ = peer.__class__ = Doubled
    assert not takes_own_loop(model, peer)


def test_a_position_or_a_padding_id_without_an_embedding_is_refused():
    model, _ = pair("gpt2")
    with pytest.raises(UsageError, match="has no embedding"):
        model.generate(**prompts(), max_new_tokens=model.config.n_positions, eos_token_id=None)
    third = model.generate(**prompts(), max_new_tokens=3)[0, -1]
    with pytest.raises(UsageError, match="outside the vocabulary"):
        model.generate(**prompts(), max_new_tokens=9, eos_token_id=int(third), pad_token_id=10**6)

"""`generate`'s step gives what the modules give."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import megatron
from megatron.config import ModelConfig
from megatron.execution import decode_step
from megatron.kernels import native
from megatron.model import ParallelTransformer
from megatron.model.decoding import describe_stack
from tests.checkpointing.sources import EXPERT_VARIANTS, VARIANTS
from tests.inference.fake_graphs import counted_graphs
from tests.inference.models import make, prompts
from tests.models import assert_matches
from tests.ranks import on_ranks

SETTINGS = {"min_new_tokens": 9, "max_new_tokens": 9, "output_logits": True, "return_dict_in_generate": True}


def decodes_as_transformers(variant, tp=1, backend="auto", changes=(), **settings):
    peer = make(variant, **dict(changes))
    model = megatron.init_inference(copy.deepcopy(peer), mp_size=tp, attention_backend=backend)
    with (
        mock.patch.object(decode_step, "_MIN_SPARE_TOKENS", 3),
        mock.patch.object(
            decode_step.DecodeStep, "_run", autospec=True, side_effect=decode_step.DecodeStep._run
        ) as calls,
    ):
        ours, theirs = (each.generate(**prompts(), **SETTINGS, **settings) for each in (model, peer))
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_matches(torch.stack(ours.logits), torch.stack(theirs.logits))
    assert calls.call_count >= 8
    assert len({id(call.args[0]) for call in calls.call_args_list}) >= 3, "the buffers must have been outgrown"


@pytest.mark.parametrize("has_ops", [True, False], ids=["ops", "no compiler"])
@pytest.mark.parametrize("variant", [name for name in VARIANTS if name not in EXPERT_VARIANTS])
def test_every_family_decodes_as_in_transformers(variant, has_ops, monkeypatch):
    monkeypatch.setattr(native, "ops", native.ops if has_ops else None)
    # test_longrope.py has the token at which the text is read again, and no step runs.
    changes = {"original_max_position_embeddings": 6} if variant == "phi3, longrope" else {}
    decodes_as_transformers(variant, changes=changes)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_the_cuda_op_decodes_as_transformers_and_steps_are_graphs():
    with counted_graphs() as counts:
        decodes_as_transformers("llama", backend="triton", changes={"head_dim": 16})
    assert counts.replays == 4


@pytest.mark.parametrize(("variant", "beams"), [("gpt2", 1), ("mistral", 3), ("gemma3", 1)])
def test_replayed_graphs_decode_as_transformers_while_the_buffers_are_outgrown(variant, beams):
    with counted_graphs() as counts:
        decodes_as_transformers(variant, num_beams=beams)
    assert counts.replays == 4  # of eight tokens, the first in each of four reaches runs plainly


def test_beams_and_a_second_cache_within_one_call_keep_their_own_keys():
    decodes_as_transformers("llama", num_beams=3)
    decodes_as_transformers("gpt2", guidance_scale=1.5)


@pytest.mark.parametrize("key_value_heads", [1, 3])
def test_the_step_runs_under_tp_even_where_ranks_share_a_head(key_value_heads):
    changes = {"num_attention_heads": 6, "num_key_value_heads": key_value_heads, "hidden_size": 48}
    on_ranks(2, decodes_as_transformers, "llama, tied and biased", 2, changes=changes)


def test_a_returned_cache_is_not_changed_by_later_calls_and_threads_do_not_disturb_each_other():
    model = megatron.init_inference(make())
    inputs = [prompts(seed=seed) for seed in range(4)]
    first = model.generate(**inputs[0], **SETTINGS)
    (cache,) = (value for value in first.values() if hasattr(value, "layers"))
    keys = cache.layers[0].keys.clone()
    expected = [model.generate(**each, **SETTINGS).sequences for each in inputs]
    with ThreadPoolExecutor(1 if torch.cuda.is_available() else 4) as pool:
        results = pool.map(lambda each: model.generate(**each, **SETTINGS).sequences, inputs)
    assert all(map(torch.equal, results, expected))
    assert torch.equal(cache.layers[0].keys, keys)


def test_a_hook_on_a_layer_runs_for_every_token():
    model, lengths = megatron.init_inference(make()), []
    mlp = model.base_model.body.gpt.encoder.layers[0].mlp
    mlp.register_forward_hook(lambda _, __, output: lengths.append(len(output)))
    model.generate(**prompts(), **SETTINGS)
    assert lengths == [8, *[1] * 8]


def test_hidden_states_come_for_every_token_even_after_a_prompt_in_chunks():
    peer = make()
    model = megatron.init_inference(copy.deepcopy(peer))
    settings = {"max_new_tokens": 3, "prefill_chunk_size": 3, "output_hidden_states": True}
    ours, theirs = (each.generate(**prompts(), **settings, return_dict_in_generate=True) for each in (model, peer))
    assert_matches(torch.stack(ours.hidden_states[-1]), torch.stack(theirs.hidden_states[-1]))


def test_a_step_reads_no_value_on_the_host_so_that_a_graph_can_record_it():
    config = ModelConfig(num_layers=2, hidden_size=16, num_attention_heads=2, use_rotary_position_embeddings=True)
    with torch.device("meta"), torch.no_grad():
        made = decode_step.DecodeStep(describe_stack(ParallelTransformer(config).eval()), torch.empty(1, 3, 16), past=5)
        made._run_calls()  # a meta tensor raises if its value is asked for
    assert len(made._calls) == 5 * config.num_layers

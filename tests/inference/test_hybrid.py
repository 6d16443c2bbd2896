import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import GenerationConfig

import megatron
from megatron.errors import UsageError
from megatron.inference.weights import LiveWeights
from tests.inference.models import NEWER_FAMILIES, ONE_LAYER, make, prompts
from tests.models import assert_matches
from tests.ranks import on_ranks
from tests.training.runs import MODELS, SGD, layout, pretrain


def start(model, stage, tp, bf16=False, **block):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": bf16},
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 40},
        "hybrid_engine": {"enabled": True, "inference_tp_size": tp, "max_out_tokens": 4, **block},
    }
    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.3)
    engine, _, _, _ = megatron.init_hybrid_engine(model=model, optimizer=optimizer, config=config)
    assert "hybrid_engine" in config
    return engine


def train(engine, ids):
    engine.backward(engine(ids, labels=ids).loss)
    engine.step()


def gets_its_own_continuations(stage, tp, lengths, changes, block):
    peer, rank = make(**changes), dist.get_rank()
    engine = start(copy.deepcopy(peer), stage, tp, **block)
    for own in lengths:
        ids, mask = prompts(own[rank % len(own)], seed=rank).values()
        settings = {"attention_mask": mask, "max_new_tokens": 3}
        if rank % 2:  # scripts make either call
            result = engine.module.generate(ids, **settings, synced_gpus=True)
        else:
            result = engine.generate(input_ids=ids, **settings)
        assert torch.equal(result, peer.generate(ids, **settings))
    held, whole = (sum(p.numel() for p in each.parameters() if p.dim() > 1) for each in (engine.generation.shard, peer))
    engine.destroy()
    return held / whole


@pytest.mark.parametrize("pin", [True, False])
def test_under_zero_3_each_rank_gets_its_own_continuations_from_half_of_the_weights(pin):
    block = {"tp_gather_partition_size": 2, "pin_parameters": pin}
    shares = on_ranks(4, gets_its_own_continuations, 3, 2, [[(5, 3), (4, 7)]], {"num_hidden_layers": 3}, block)
    assert shares == pytest.approx([0.5] * 4, abs=0.01)


def test_llama_2s_32_heads_generate_on_8_ranks_at_1_and_4_prompts_each():
    llama = {**ONE_LAYER, "hidden_size": 64, "num_attention_heads": 32, "num_key_value_heads": 32}
    lengths = [[(5,), (3,)], [(2, 6, 4, 6), (7, 1, 3, 5)]]
    assert on_ranks(8, gets_its_own_continuations, 3, 8, lengths, llama, {}) == pytest.approx([1 / 8] * 8, abs=0.01)


def test_the_layout_of_an_earlier_run_in_the_same_processes_is_forgotten(corpus):
    pretrain(2, corpus, MODELS["gpt"], SGD, layout(tp=2), "--exit-interval 1")
    assert on_ranks(2, gets_its_own_continuations, 3, 1, [[(5,), (3,)]], ONE_LAYER, {}) == pytest.approx(
        [1, 1], abs=0.01
    )


def uses_its_own_settings(variant):
    peer, rank = make(variant), dist.get_rank()
    engine = start(copy.deepcopy(peer), 2, 2)
    rounds = [
        [((3, 5, 8), {"num_beams": 3, "max_new_tokens": 6}), ((4,), {"do_sample": True, "max_length": 7})],
        [((2,), {"max_new_tokens": 1}), ((6, 2), {"num_beams": 2, "use_cache": False, "max_new_tokens": 5})],
    ]
    for lengths, settings in (each[rank] for each in rounds):
        results = []
        for model in (engine, peer):
            torch.manual_seed(rank)
            results.append(model.generate(**prompts(lengths, seed=rank), **settings))
        assert torch.equal(*results)

    inputs = {**prompts((3, 4)), "max_new_tokens": 3}
    if rank:
        assert len(engine.generate(**prompts(()), max_new_tokens=3)) == 0
        with pytest.raises(ValueError, match="misspelt"):
            engine.generate(**inputs, misspelt=1)
    else:
        for _ in range(2):
            assert torch.equal(engine.generate(**inputs), peer.generate(**inputs))
    with pytest.raises(UsageError, match="outside the vocabulary"):
        engine.generate(inputs["input_ids"] + 200 * rank, max_new_tokens=2)
    engine.destroy()


@pytest.mark.parametrize("variant", ["gpt-neo", "mistral"])
def test_ranks_may_differ_in_prompts_strategy_and_length_and_one_may_have_none_or_fail(variant):
    on_ranks(2, uses_its_own_settings, variant)


def assert_generates_what_it_trains(engine, tolerance=1e-5):
    inputs = prompts((3, 5), seed=dist.get_rank())
    settings = {"min_new_tokens": 3, "max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    result = engine.module.generate(**inputs, **settings, do_sample=True)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 3), value=1)
    with torch.no_grad():
        logits = engine(result.sequences, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    assert_matches(torch.stack(result.logits, 1), logits[:, 4:-1], tolerance)
    return result.sequences


def follows_training(stage, tp, folder):
    engine = start(make("llama, tied and biased", **ONE_LAYER), stage, tp)
    with mock.patch.object(LiveWeights, "build", autospec=True, side_effect=LiveWeights.build) as build:
        sequences = assert_generates_what_it_trains(engine)
        engine.save_checkpoint(folder)
        for _ in range(2):
            train(engine, sequences)
            sequences = assert_generates_what_it_trains(engine)
        assert build.call_count == 3
        assert_generates_what_it_trains(engine)
        assert build.call_count == 3
    engine.load_checkpoint(folder)
    assert_generates_what_it_trains(engine)
    if not stage:
        engine.module.load_state_dict(make("llama, tied and biased", seed=1, **ONE_LAYER).state_dict())
        assert_generates_what_it_trains(engine)
    engine.destroy()


@pytest.mark.parametrize(("stage", "tp"), [(0, 2), (1, 1), (2, 2), (3, 1), (3, 2)])
def test_generation_follows_the_current_weights_and_gathers_once_for_each_step(stage, tp, tmp_path):
    on_ranks(2, follows_training, stage, tp, tmp_path)


def generates_before_and_after_a_step(variant, tp):
    peer = make(variant)
    engine = start(copy.deepcopy(peer), 3, tp)
    inputs = {**prompts((3, 5), seed=dist.get_rank()), "max_new_tokens": 3}
    sequences = engine.generate(**inputs)
    assert torch.equal(sequences, peer.generate(**inputs))
    train(engine, sequences)
    assert_generates_what_it_trains(engine)
    engine.destroy()


@pytest.mark.parametrize("tp", [pytest.param(1, marks=pytest.mark.slow), 2])
@pytest.mark.parametrize("variant", NEWER_FAMILIES)
def test_newer_families_generate_under_zero_3(variant, tp):
    on_ranks(2, generates_before_and_after_a_step, variant, tp)


def with_lora(variant, **settings):
    import peft

    config = peft.LoraConfig(r=2, lora_alpha=1, init_lora_weights=False, task_type="CAUSAL_LM", **settings)
    changes = {} if variant == "gemma3" else ONE_LAYER  # its config lists a kind for each layer
    return peft.get_peft_model(make(variant, **changes), config).eval()


def applies_adapters(variant, tp, settings):
    engine = start(with_lora(variant, **settings), 3, tp)
    train(engine, assert_generates_what_it_trains(engine))
    assert_generates_what_it_trains(engine)
    with engine.module.disable_adapter():
        assert_generates_what_it_trains(engine)
    assert_generates_what_it_trains(engine)
    engine.destroy()


@pytest.mark.parametrize(
    ("variant", "tp", "settings"),
    [
        ("llama", 1, {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["lm_head"]}),
        ("gpt2", 2, {"target_modules": "all-linear", "fan_in_fan_out": True}),
        ("qwen2", 2, {"target_modules": ["embed_tokens", "k_proj", "up_proj"]}),
        ("qwen3", 2, {"target_modules": ["q_proj", "k_proj"]}),
        ("gemma3", 1, {"target_modules": ["embed_tokens", "k_proj", "gate_proj"]}),
        ("phi3", 2, {"target_modules": ["qkv_proj", "gate_up_proj"]}),
        ("gpt-neox", 2, {"target_modules": ["query_key_value"]}),
        ("olmoe", 2, {"target_modules": ["q_proj"], "target_parameters": ["gate.weight", "gate_up_proj", "down_proj"]}),
    ],
)
def test_lora_adapters_are_applied(variant, tp, settings):
    on_ranks(2, applies_adapters, variant, tp, settings)


def keeps_base_weights():
    engine = start(with_lora("llama", target_modules="all-linear"), 3, 2, bf16=True)
    frozen = {
        parameter: parameter.ds_tensor.clone() for parameter in engine.parameters() if not parameter.requires_grad
    }
    for _ in range(20):
        engine.generation.release()
        sequences = engine.generate(**prompts((3,)), max_new_tokens=1)
    train(engine, sequences)
    assert frozen
    assert all(torch.equal(parameter.ds_tensor, before) for parameter, before in frozen.items())
    engine.destroy()


def test_twenty_cycles_in_bf16_leave_the_base_weights_bit_for_bit():
    on_ranks(2, keeps_base_weights)


def refuses():
    for model, block, message in (
        (make(), {"inference_tp_size": 3}, "does not divide the 1 ranks"),
        (make(), {"inference_tp": 1}, "no setting inference_tp;"),
        (with_lora("llama", use_dora=True), {}, "Dora"),
        (torch.nn.Linear(2, 2), {}, "Linear holds 0"),
    ):
        with pytest.raises(UsageError, match=message):
            start(model, 0, 1, **block)
    config = {"train_batch_size": 1, "optimizer": {"type": "AdamW", "params": {"lr": 0.1}}}
    model = make()
    engine, *_ = megatron.init_hybrid_engine(model=model, model_parameters=model.parameters(), config=config)
    reference = copy.deepcopy(engine.module)
    train(engine, assert_generates_what_it_trains(engine))
    inputs = {**prompts(), "max_new_tokens": 4}
    assert torch.equal(reference.generate(**inputs), make().generate(**inputs))
    assert not torch.equal(engine.generate(**inputs), make().generate(**inputs))
    engine.destroy()


def test_what_cannot_work_is_refused_at_the_start_and_a_copy_generates_from_its_own_weights():
    on_ranks(1, refuses)


def generates_as_transformers_at_the_edges(tp):
    peer = make("gpt2", **ONE_LAYER)
    engine = start(copy.deepcopy(peer), 3, tp)
    nearly_full = prompts((peer.config.n_positions - 3,))
    assert torch.equal(engine.generate(**nearly_full), peer.generate(**nearly_full))
    ids = prompts(() if dist.get_rank() else (4,))["input_ids"]
    settings = GenerationConfig(use_cache=False, max_new_tokens=2, pad_token_id=0)
    result = engine.generate(ids, settings, return_dict_in_generate=True)
    assert torch.equal(result.sequences, peer.generate(ids, settings) if len(ids) else ids)
    engine.destroy()


@pytest.mark.parametrize("tp", [1, 2])
def test_generation_stops_at_the_last_position_and_a_rank_may_have_no_prompt(tp):
    on_ranks(2, generates_as_transformers_at_the_edges, tp)

import copy

import pytest
import torch
import torch.distributed as dist
import transformers

import megatron
from megatron.errors import UsageError
from megatron.model import ParallelTransformerLayer
from tests.checkpointing.sources import VARIANTS, assert_identical, load_hf
from tests.inference.models import NEWER_FAMILIES, make, prompts
from tests.models import assert_matches
from tests.ranks import on_ranks

# Every window holds a real token. A row that sees nothing is zeros here and arbitrary in transformers.
RIGHT = {"lengths": (5, 6, 8), "side": "right"}
FAMILIES = ["gpt2", "gpt-neo", "llama", "mistral", "qwen2, window", *NEWER_FAMILIES]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def pair(variant="llama", tp=1, **changes):
    peer = make(variant, **changes)
    return megatron.init_inference(copy.deepcopy(peer), mp_size=tp, dtype=torch.float32), peer


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_loss_and_hidden_states_equal_transformers(variant):
    model, peer = pair(variant)
    inputs = prompts(**RIGHT)
    ours, theirs = (each(**inputs, labels=inputs["input_ids"], output_hidden_states=True) for each in (model, peer))
    assert type(model.module) is type(peer)
    assert model.replaced_layers == sum(isinstance(m, ParallelTransformerLayer) for m in model.modules()) == 2
    assert_matches(ours.logits, theirs.logits)
    assert_matches(ours.loss, theirs.loss)
    assert_matches(torch.stack(ours.hidden_states), torch.stack(theirs.hidden_states))


@pytest.mark.parametrize("variant", ["gpt2", "gpt-neo"])
def test_no_mask_equals_a_mask_of_ones_and_is_causal(variant):
    model, _ = pair(variant)
    ids = prompts((12, 12))["input_ids"]
    logits = model(ids, use_cache=True, return_dict=True).logits
    for mask in (None, torch.ones_like(ids)):
        assert torch.equal(model(ids, attention_mask=mask).logits, logits)
    assert torch.equal(model(ids, use_cache=False, return_dict=False)[0], logits)
    ids[:, 10] += 1
    assert torch.equal(model(ids).logits[:, :10], logits[:, :10])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("variant", FAMILIES)
def test_padding_does_not_change_real_tokens(variant, side):
    model, _ = pair(variant)
    for pad in (0, 77):
        ids, mask = prompts(side=side, pad=pad).values()
        logits = model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
        for row, real in enumerate(mask.bool()):
            assert_matches(logits[row, real], model(ids[row, real][None]).logits[0])


@pytest.mark.parametrize("variant", ["gpt2", "llama", "gemma3"])
def test_the_other_ways_to_call_a_model_equal_transformers(variant):
    model, peer = pair(variant)
    ids = prompts((8, 8))["input_ids"]
    visible = (torch.rand(2, 1, 8, 8) < 0.5).to(ids.device) | torch.eye(8, dtype=torch.bool, device=ids.device)
    calls = [
        {"input_ids": ids, "attention_mask": visible},
        {"input_ids": ids, "attention_mask": torch.randn(2, 1, 8, 8).to(ids.device).masked_fill(~visible, -1e9)},
        {"input_ids": ids, "position_ids": ids.new_tensor([[0, 1, 2, 0, 1, 2, 3, 4]]), "use_cache": False},
        {"input_ids": ids, "logits_to_keep": 2},
        {"inputs_embeds": model.get_input_embeddings()(ids) * 2},
        *[{"input_ids": ids, "token_type_ids": ids.flip(1)}] * (variant == "gpt2"),
    ]
    for call in calls:
        assert_matches(model(**call).logits, peer(**call).logits, name=str(list(call)))


@pytest.mark.parametrize("variant", FAMILIES)
def test_a_cache_holds_the_true_keys_and_continues_by_several_tokens(variant):
    model, peer = pair(variant)
    ids, other = prompts((12, 12))["input_ids"], prompts((6, 6), seed=1)["input_ids"]
    expected = peer(ids).logits
    cache, theirs = (each(ids[:, :5], use_cache=True).past_key_values for each in (model, peer))
    model(other, use_cache=True)
    for span in (slice(5, 8), slice(8, 9)):
        assert_matches(model(ids[:, span], past_key_values=cache).logits, expected[:, span])
        peer(ids[:, span], past_key_values=theirs)
    for ours, true in zip(cache.layers, theirs.layers, strict=True):
        assert_matches(torch.stack([ours.keys, ours.values]), torch.stack([true.keys, true.values]))
    for reader, past in ((model, copy.deepcopy(cache)), (model, theirs), (peer, cache)):
        assert_matches(reader(ids[:, 9:], past_key_values=past).logits, expected[:, 9:])


def test_a_cache_grows_in_place_and_can_be_cropped():
    model, peer = pair()
    ids = prompts((12, 12))["input_ids"]
    cache = model(ids[:, :7]).past_key_values
    before, kept = cache.layers[0].keys, cache.layers[0].keys.clone()
    model(ids[:, 7:8], past_key_values=cache)
    assert cache.layers[0].keys.data_ptr() == before.data_ptr()
    cache.crop(-4)
    ids[:, 4:] = ids[:, 4:].flip(1)
    assert_matches(model(ids[:, 4:], past_key_values=cache).logits, peer(ids).logits[:, 4:])
    assert torch.equal(before, kept)


STRATEGIES = {
    "greedy": {"do_sample": False},
    "beams": {"num_beams": 3, "num_return_sequences": 2, "output_scores": True},
    "sampling": {"do_sample": True, "top_k": 20, "temperature": 1.5, "repetition_penalty": 1.2},
    "no cache": {"do_sample": False, "use_cache": False},
    "chunked prompt": {"do_sample": False, "prefill_chunk_size": 3},
}


@torch.no_grad()
def generation_equals_transformers(variant, tp, strategies, **changes):
    model, peer = pair(variant, tp, **changes)
    rank = dist.get_rank() if tp > 1 else 0
    for strategy in strategies:
        settings, results = STRATEGIES[strategy], []
        for each, seed in ((model, 5 + rank), (peer, 5)):
            torch.manual_seed(seed)
            results.append(each.generate(**prompts(), max_new_tokens=5, return_dict_in_generate=True, **settings))
        ours, theirs = results
        assert torch.equal(ours.sequences, theirs.sequences), settings
        if "num_beams" in settings:
            assert (theirs.beam_indices[:, 1:] != theirs.beam_indices[:, :-1]).any(), "beams must swap"
            assert_matches(ours.sequences_scores, theirs.sequences_scores)
    assert_matches(model(**prompts(**RIGHT)).logits, peer(**prompts(**RIGHT)).logits)
    return [sum(p.numel() for p in each.parameters() if p.dim() > 1) for each in (model, peer)]


@pytest.mark.parametrize("variant", FAMILIES)
def test_generation_equals_transformers_and_the_weights_are_held_once(variant):
    ours, theirs = generation_equals_transformers(variant, 1, STRATEGIES)
    assert ours == theirs


@pytest.mark.parametrize(
    ("variant", "tp", "strategies", "changes"),
    [
        ("gpt2", 2, ["sampling", "no cache"], {}),
        ("gpt-neo", 2, ["greedy"], {}),
        ("llama", 2, ["sampling", "beams"], {}),
        ("mistral", 2, ["chunked prompt"], {}),
        ("qwen2, window", 2, ["beams"], {}),
        ("llama", 4, ["beams"], {"num_attention_heads": 8}),
        ("gpt2", 4, ["sampling"], {"num_attention_heads": 6, "hidden_size": 48}),
    ],
)
def test_ranks_with_different_seeds_generate_alike_from_their_share_of_the_weights(variant, tp, strategies, changes):
    for ours, theirs in on_ranks(tp, generation_equals_transformers, variant, tp, strategies, **changes):
        assert ours < theirs * (1 / tp + 0.06)


@pytest.mark.parametrize("variant", NEWER_FAMILIES)
def test_newer_families_generate_under_tp(variant):
    on_ranks(2, generation_equals_transformers, variant, 2, ["greedy"])


def disagree():
    model, _ = pair(tp=2)
    with pytest.raises(UsageError, match="different inputs"):
        model(**prompts(seed=dist.get_rank()))
    with pytest.raises(UsageError, match="stopped generating at different tokens"):
        model.generate(**prompts(), min_new_tokens=2, max_new_tokens=2 + dist.get_rank())
    with pytest.raises(UsageError, match="save it before"):
        model.save_pretrained("unused")
    torch.manual_seed(1)
    model.generate(**prompts(), max_new_tokens=2, do_sample=True)
    drawn = torch.rand(1).item()
    other = make(seed=1)
    model.load_state_dict(other.state_dict())
    assert_matches(model(**prompts(**RIGHT)).logits, other(**prompts(**RIGHT)).logits)
    return drawn


def test_ranks_that_disagree_are_refused_and_those_seeded_alike_stay_alike():
    first, second = on_ranks(2, disagree)
    assert first == second


def test_a_streamer_gets_every_token_and_prompt_lookup_works():
    model, peer = pair()
    seen = []
    streamer = type("Streamer", (), {"put": lambda _, ids: seen.extend(ids.flatten().tolist()), "end": lambda _: None})
    inputs = {"input_ids": prompts((4,))["input_ids"].repeat(1, 3), "max_new_tokens": 8}
    expected = peer.generate(**inputs)
    model.generate(**inputs, streamer=streamer())
    assert seen == expected[0].tolist()
    assert torch.equal(model.generate(**inputs, prompt_lookup_num_tokens=3), expected)


@pytest.mark.parametrize(("prompt", "new"), [(12, 4), (12, 8), (17, 2), (1026, 4)])
def test_there_is_no_limit_on_tokens(prompt, new):
    peer = make(max_position_embeddings=2048)
    model = megatron.init_inference(copy.deepcopy(peer), max_out_tokens=16)
    inputs = {**prompts((prompt,)), "min_new_tokens": new, "max_new_tokens": new}
    assert torch.equal(model.generate(**inputs), peer.generate(**inputs))


@pytest.mark.parametrize("variant", ["gpt2", "llama", "qwen2", "gemma3", "phi3", "gpt-neox"])
def test_state_dicts_keep_transformers_keys(variant, tmp_path):
    (model, peer), other = pair(variant), make(variant, seed=1)
    assert_identical(model.module.state_dict(), peer.state_dict())
    model.module.load_state_dict(other.state_dict())
    model.load_state_dict(model.state_dict())
    assert_matches(model(**prompts(**RIGHT)).logits, other(**prompts(**RIGHT)).logits)
    model.save_pretrained(tmp_path)
    assert_identical(load_hf(tmp_path).state_dict(), other.cpu().state_dict())
    with pytest.raises(RuntimeError, match=r"(?s)Missing.*Unexpected.*stranger"):
        model.module.load_state_dict({"stranger": torch.zeros(1)})


@pytest.mark.parametrize("kind", [transformers.AutoModel, transformers.AutoModelForSequenceClassification])
def test_other_heads_stay(kind):
    model, peer = pair(kind=kind)
    assert_identical(model.module.state_dict(), peer.state_dict())
    assert_matches(model(**prompts(**RIGHT))[0], peer(**prompts(**RIGHT))[0])


def test_deepspeeds_keywords_are_taken_and_half_precision_is_as_close_as_transformers():
    peer, inputs = make(), prompts(**RIGHT)
    keywords = {"replace_with_kernel_inject": True, "replace_method": "auto", "checkpoint": None}
    model = megatron.init_inference(copy.deepcopy(peer), {"dtype": "bf16"}, tensor_parallel={"tp_size": 1}, **keywords)
    exact, ours = peer(**inputs).logits, model(**inputs).logits
    assert ours.dtype == model.dtype == torch.bfloat16
    assert (ours - exact).abs().max() <= 2 * (peer.bfloat16()(**inputs).logits - exact).abs().max()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dtype": torch.int8}, "torch.int8"),
        ({"checkpoint": "weights.json"}, "checkpoint"),
        ({"mp_sise": 2}, "mp_sise"),
        ({"mp_size": 2}, "needs a multiple of 2 ranks"),
        ({"tensor_parallel": {"tp_group": 1}}, "tp_group"),
    ],
)
def test_a_refused_keyword_leaves_the_model_as_it_was(keywords, message):
    model = make()
    with pytest.raises(UsageError, match=message):
        megatron.init_inference(model, **keywords)
    assert len(model.model.layers) == 2


def test_what_cannot_be_run_is_refused_by_name():
    config = transformers.OPTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, vocab_size=9, ffn_dim=8)
    altered, (model, _) = make(), pair()
    altered.model.layers[1].gain = torch.nn.Parameter(torch.ones(1))
    for given, message in ((transformers.OPTForCausalLM(config), "OPTFor"), (altered, "1.gain"), (model, "already")):
        with pytest.raises(UsageError, match=message):
            megatron.init_inference(given)
    with pytest.raises(UsageError, match="output_attentions"):
        model(**prompts(), output_attentions=True)
    with pytest.raises(UsageError, match="StaticCache"):
        model.generate(**prompts(), max_new_tokens=2, past_key_values=transformers.StaticCache(model.config, 16))


def test_fused_kernels_can_be_turned_off():
    model = megatron.init_inference(make(), fused_kernels=False)
    assert {m.config.fused_kernels for m in model.modules() if isinstance(m, ParallelTransformerLayer)} == {False}

"""What only the families with experts have. The tests of all families run on them too."""

import json
from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

import megatron
from megatron.checkpointing import convert as conversion
from megatron.checkpointing.formats import open_checkpoint
from megatron.checkpointing.hf.reader import HuggingFaceCheckpoint
from megatron.cli import inspect
from megatron.errors import UsageError
from megatron.parallel import Mesh, launch
from tests.checkpointing.sources import EXPERT_VARIANTS, IDS, assert_identical, convert, hf_tensors, load_hf, make_hf
from tests.checkpointing.test_architecture_fields import save_random
from tests.checkpointing.test_families import read
from tests.lora.sources import PLAIN_SGD, tune
from tests.lora.test_peft import samples
from tests.models import LLAMA, assert_matches
from tests.ranks import on_ranks
from tests.training.runs import _refusal, layout

EXPERTS = replace(LLAMA, hidden_size=36, kv_channels=0, num_experts=4, expert_interval=1, topk=2)


def stack_experts(folder, model):
    save_file(model.state_dict(), folder / "model.safetensors")
    assert any(key.endswith("experts.gate_up_proj") for key in hf_tensors(folder))


@pytest.mark.parametrize("variant", EXPERT_VARIANTS)
def test_files_with_stacked_experts_load_and_export_as_save_pretrained_writes_them(variant, tmp_path):
    peer = make_hf(tmp_path / "in", variant)
    saved = {key: tensor.clone() for key, tensor in hf_tensors(tmp_path / "in").items()}
    assert all(tensor.dim() < 3 for tensor in saved.values())
    stack_experts(tmp_path / "in", peer)
    assert_identical(hf_tensors(convert(tmp_path / "in", tmp_path / "out", "hf")), saved)


def test_a_missing_expert_is_named_as_the_file_would(tmp_path):
    make_hf(tmp_path, "mixtral")
    weights = {key: tensor.clone() for key, tensor in hf_tensors(tmp_path).items()}
    del weights["model.layers.1.block_sparse_moe.experts.2.w3.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(UsageError, match=r"lacks model\.layers\.1\.block_sparse_moe\.experts\.2\.w3\.weight$"):
        open_checkpoint(tmp_path)


def logits_and_expert_values_read(folder):
    get, sizes = HuggingFaceCheckpoint._get, []

    def counting(source, key, index):
        values = get(source, key, index)
        if ".experts." in key:
            sizes.append(values.numel())
        return values

    with mock.patch.object(HuggingFaceCheckpoint, "_get", counting), torch.device(launch.local_device()):
        model = megatron.from_pretrained(folder, mesh=Mesh(ep=2))
    return model(IDS.to(launch.local_device()))[0].detach().cpu(), sum(sizes)


@pytest.mark.parametrize("is_stacked", [False, True])
def test_a_rank_reads_only_its_own_experts(is_stacked, tmp_path):
    peer = make_hf(tmp_path, "olmoe")
    if is_stacked:
        stack_experts(tmp_path, peer)
    logits, values_read = zip(*on_ranks(2, logits_and_expert_values_read, tmp_path), strict=True)
    one_expert = 2 * 3 * 14 * 32  # in both layers
    assert values_read == (3 * one_expert, 2 * one_expert)
    for each in logits:
        assert_matches(each, peer(IDS).logits)


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("mixtral", {"num_experts_per_tok": 1}),
        ("qwen2-moe", {"norm_topk_prob": True, "qkv_bias": False, "mlp_only_layers": [7]}),
        ("qwen3-moe", {"norm_topk_prob": False, "use_sliding_window": True, "sliding_window": 3}),
        ("qwen3-moe", {"decoder_sparse_step": 1, "tie_word_embeddings": True}),
        ("olmoe", {"norm_topk_prob": True}),
    ],
    ids=str,
)
def test_the_other_settings_are_followed_and_exported(variant, changes, tmp_path):
    expected = make_hf(tmp_path / "in", variant, router_aux_loss_coef=0.03, **changes)(IDS).logits
    model = megatron.from_pretrained(tmp_path / "in")
    assert_matches(model(IDS)[0], expected)
    exported = load_hf(convert(tmp_path / "in", tmp_path / "out", "hf"))
    assert_matches(exported(IDS).logits, expected)
    assert model.config.moe_loss_coeff == exported.config.router_aux_loss_coef == 0.03


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("olmoe", {"clip_qkv": 8.0}),
        ("olmoe", {"head_dim": 4}),
        ("olmoe", {"attention_bias": True}),
        ("mixtral", {"num_local_experts": 1}),
        ("mixtral", {"num_experts_per_tok": 5}),
        ("qwen2-moe", {"mlp_only_layers": [0, 1]}),
        ("qwen2-moe", {"shared_expert_intermediate_size": 0}),
        ("qwen3-moe", {"decoder_sparse_step": 0}),
        ("qwen3-moe", {"shared_expert_intermediate_size": 8}),
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name(variant, changes):
    with pytest.raises(UsageError, match=next(iter(changes))):
        read(variant, **changes)


def test_a_count_that_is_no_number_is_refused_under_its_second_name_too():
    with pytest.raises(UsageError, match="num_experts '4' is not supported"):
        read("olmoe", num_local_experts="4")


@pytest.mark.parametrize(
    ("variant", "ranks", "flags"),
    [
        ("mixtral", 1, ""),
        ("qwen2-moe", 2, "--moe-expert-parallel-size 2"),
        ("qwen3-moe", 1, ""),
        ("olmoe", 2, layout(2)),
    ],
)
def test_three_steps_and_their_export_match_transformers(variant, ranks, flags, corpus, tmp_path):
    theirs = make_hf(tmp_path / "in", variant, router_aux_loss_coef=0.0)
    optimizer, losses = torch.optim.SGD(theirs.parameters(), lr=0.5), []
    for text in on_ranks(1, samples, corpus)[0].split(4):
        optimizer.zero_grad()
        losses.append(theirs(text, labels=text).loss)
        losses[-1].backward()
        optimizer.step()

    ours = tune(ranks, corpus, PLAIN_SGD, flags, f"--load {tmp_path}/in --finetune --save {tmp_path}/run")
    assert_matches(ours.column("loss"), torch.stack(losses))
    exported = load_hf(convert(tmp_path / "run", tmp_path / "out", "hf")).state_dict()
    for key, expected in theirs.state_dict().items():
        assert_matches(exported[key], expected, name=key)


def test_router_jitter_is_refused_only_in_training(corpus, tmp_path):
    expected = make_hf(tmp_path / "in", "mixtral", router_jitter_noise=0.1)(IDS).logits
    assert_matches(megatron.from_pretrained(tmp_path / "in")(IDS)[0], expected)
    assert any("router_jitter_noise 0.1" in note for note in open_checkpoint(tmp_path / "in").notes)
    native = convert(tmp_path / "in", tmp_path / "native", "native")
    message = tune(1, corpus, f"--load {native} --finetune", run=_refusal)
    assert "router_jitter_noise 0.1, which is not supported in training" in message


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("mixtral", {"moe_ffn_hidden_size": 10}),
        ("qwen2_moe", {"moe_shared_expert_intermediate_size": 6, "moe_shared_expert_gate": True, "topk": 1}),
        ("qwen3_moe", {"qk_layernorm": True, "num_experts": (1, 3)}),
        ("olmoe", {"qk_layernorm_all_heads": True, "moe_router_pre_softmax": True}),
    ],
)
def test_a_model_from_flags_is_exported_as_the_family_that_fits(model_type, changes, tmp_path):
    source = save_random(tmp_path / "in", replace(EXPERTS, **changes))
    assert not any("transformers will" in note for note in conversion.convert(source, tmp_path / "out", "hf"))
    exported = load_hf(tmp_path / "out")
    assert exported.config.model_type == model_type
    assert_matches(exported(IDS).logits, megatron.from_pretrained(tmp_path / "in")(IDS)[0])
    if model_type != "mixtral":  # transformers 4 knows only this name
        assert json.loads((tmp_path / "out/config.json").read_text())["num_experts"] == max(source.config.num_experts)


def test_dropped_tokens_and_sampled_experts_are_shown_by_inspect_and_noted_by_an_export(tmp_path, capsys):
    source = save_random(tmp_path / "in", replace(EXPERTS, moe_token_dropping=True, moe_top2_2nd_expert_sampling=True))
    notes = " ".join(conversion.convert(source, tmp_path / "out", "hf"))
    assert "transformers will drop none" in notes
    assert "transformers will take the second best" in notes
    inspect.main([str(tmp_path / "in")])
    facts = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert (facts["experts_by_layer"], facts["moe_token_dropping"]) == ("[4, 4]", "True")

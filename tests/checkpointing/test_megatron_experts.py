"""Megatron-DeepSpeed's checkpoints with experts, in and out."""

import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch

import megatron
from megatron.checkpointing import pickles
from megatron.checkpointing.formats import open_checkpoint
from megatron.checkpointing.source import logical_tensors
from megatron.errors import UsageError
from megatron.parallel import Mesh
from tests import reference
from tests.checkpointing.sources import assert_identical, convert
from tests.checkpointing.test_huggingface import save_native
from tests.checkpointing.test_megatron import GPT, GROUPED, flattened
from tests.checkpointing.upstream_format import write, write_experts
from tests.ranks import on_ranks

PLAIN = replace(GPT, num_experts=4)
RESIDUAL = replace(GPT, num_experts=(2, 4), topk=2, mlp_type="residual")
GATED = replace(GROUPED, num_experts=(2, 1, 4, 2), expert_interval=1, topk=2, mlp_type="residual")
LAST_EXPERT = "layer_1_expert_3_mp_rank_00_model_states.pt"

CASES = {
    "one number": (PLAIN, {"num_experts": 4, "mlp_type": "any other word"}),
    "a file for all layers": (PLAIN, {"by_layer": False}),
    "whole under TP": (RESIDUAL, {"tp": 2}),
    "split by TP": (RESIDUAL, {"tp": 2, "splits": True}),
    "gated, whole under TP": (GATED, {"tp": 2}),
    "gated, split by TP": (GATED, {"tp": 2, "splits": True}),
    "pipeline, tied": (RESIDUAL, {"pp": 2}),
    "pipeline, untied": (GATED, {"tp": 2, "pp": 2, "splits": True}),
}


def assert_holds(source, config):
    assert source.config.architecture == config.architecture
    tensors = {name: source.read(part) for name, part in logical_tensors(config).items()}
    assert_identical(tensors, reference.random_weights(config))


@pytest.mark.parametrize(("config", "options"), CASES.values(), ids=CASES)
def test_every_layout_of_expert_files_gives_the_logical_tensors(config, options, tmp_path):
    write_experts(tmp_path, config, **options)
    assert_holds(open_checkpoint(tmp_path), config)


def test_routing_comes_with_the_checkpoint_and_is_upstreams_default_where_it_is_not_saved(tmp_path):
    config = replace(RESIDUAL, moe_loss_coeff=0.3, moe_eval_capacity_factor=2.0, moe_min_capacity=7)
    saved = open_checkpoint(write_experts(tmp_path / "new", config)).config
    assert (saved.moe_loss_coeff, saved.moe_eval_capacity_factor, saved.moe_min_capacity) == (0.3, 2.0, 7)
    assert (saved.moe_token_dropping, saved.samples_second_expert) == (False, False)
    lacking = ("moe_token_dropping", "moe_top2_2nd_expert_sampling", "enable_expert_tensor_parallelism")
    old = open_checkpoint(write_experts(tmp_path / "old", config, without=lacking))
    assert (old.config.moe_token_dropping, old.config.samples_second_expert) == (True, True)
    assert "varies even in evaluation" in old.notes[-1]


def test_a_dense_checkpoint_opens_whatever_its_args_say_of_experts(tmp_path):
    write(tmp_path, GPT, num_experts=[1, 1, 1], topk=0, mlp_type="x", moe_token_dropping=True)
    assert not open_checkpoint(tmp_path).config.moe_token_dropping


def test_a_missing_or_extra_expert_file_is_named_on_opening(tmp_path):
    folder = write_experts(tmp_path, PLAIN)
    extra = shutil.copy(folder / LAST_EXPERT, folder / LAST_EXPERT.replace("expert_3", "expert_4"))
    with pytest.raises(UsageError, match=f"holds {extra.name}, although its args have --num-experts 4"):
        open_checkpoint(tmp_path)
    (folder / LAST_EXPERT).unlink()
    with pytest.raises(UsageError, match=f"lacks {LAST_EXPERT}"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("damage", ["truncated", "flipped", "another expert's", "no tensors"])
def test_a_damaged_expert_file_is_named(damage, tmp_path):
    victim = write_experts(tmp_path, PLAIN) / LAST_EXPERT
    content = bytearray(victim.read_bytes())
    if damage == "truncated":
        victim.write_bytes(content[:-100])
    elif damage == "flipped":
        content[len(content) // 2] ^= 1
        victim.write_bytes(content)
    elif damage == "no tensors":
        torch.save([1], victim)
    else:
        shutil.copy(victim.with_name(LAST_EXPERT.replace("expert_3", "expert_2")), victim)
    with pytest.raises(UsageError, match=LAST_EXPERT):
        open_checkpoint(tmp_path).verify_all_weights()
    with pytest.raises(UsageError, match=LAST_EXPERT):
        megatron.from_pretrained(tmp_path)


def experts_opened(folder):
    with (
        mock.patch.object(pickles, "load", wraps=pickles.load) as load,
        mock.patch.object(pickles, "verify", wraps=pickles.verify) as verify,
    ):
        megatron.from_pretrained(folder, mesh=Mesh(ep=2))
    names = {call.args[0].name for call in load.call_args_list + verify.call_args_list}
    return {int(name.split("_")[3]) for name in names if "expert" in name}


def test_a_rank_opens_only_its_own_experts_files(tmp_path):
    write_experts(tmp_path, PLAIN)
    assert on_ranks(2, experts_opened, tmp_path) == [{0, 1}, {2, 3}]


@pytest.mark.parametrize(("config", "tp"), [(RESIDUAL, 1), (GATED, 2)], ids=["gpt", "llama"])
def test_an_export_is_what_deepspeed_would_have_written(config, tp, tmp_path, capsys):
    config = replace(config, make_vocab_size_divisible_by=64, moe_loss_coeff=0.3)
    flags = f"--target-tp {tp} --qkv-layout interleaved"
    output = convert(save_native(tmp_path / "in", config), tmp_path / "out", "megatron", flags)
    said, folder = capsys.readouterr().out, output / (output / "latest").read_text()
    assert "--topk 2 --mlp-type residual --moe-loss-coeff 0.3 --disable-moe-token-dropping" in said
    assert ("--enable-expert-tensor-parallelism" in said) == (tp > 1)
    expected = write_experts(tmp_path / "expected", config, tp, splits=True)
    assert {path.name for path in folder.glob("*.pt")} == {path.name for path in expected.iterdir()}
    for path in expected.iterdir():
        ours, theirs = (torch.load(each / path.name, weights_only=False) for each in (folder, expected))
        assert_identical(flattened(ours.get("module", ours)), flattened(theirs.get("module", theirs)))
    assert_holds(open_checkpoint(output), config)


def test_layers_without_experts_are_exported_as_layers_with_one(tmp_path):
    config = replace(PLAIN, expert_interval=1, layers_without_experts=(0, 2))
    source = open_checkpoint(convert(save_native(tmp_path / "in", config), tmp_path / "out", "megatron"))
    assert source.config.num_experts == (1, 4, 1, 4)
    assert_holds(source, config)


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({"topk": 2, "moe_router_pre_softmax": True}, "", "renormalizes_experts False"),
        ({"moe_ffn_hidden_size": 8}, "", "expert_width 8"),
        ({"moe_shared_expert_intermediate_size": 48}, "", "shared_expert_width 48"),
        ({}, "--target-pp 2", "remove --target-pp 2"),
    ],
)
def test_experts_that_upstream_cannot_run_are_not_exported(changes, flags, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        convert(save_native(tmp_path / "in", replace(PLAIN, **changes)), tmp_path / "out", "megatron", flags)

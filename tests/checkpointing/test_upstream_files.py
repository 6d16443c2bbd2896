"""Checkpoints and training curves that Megatron-DeepSpeed itself wrote."""

import json
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import megatron
from tests.checkpointing.sources import assert_identical, convert, hf_tensors, load_hf
from tests.ranks import on_ranks
from tests.training.runs import PARKED, _pretrain, layout, short

UPSTREAM = Path(__file__).parents[3] / "shared/upstream"
FAULTY = "head_llama_mha_tp1"
pytestmark = pytest.mark.skipif(not UPSTREAM.exists(), reason="needs files recorded from Megatron-DeepSpeed")


@pytest.mark.parametrize("name", sorted({path.name for path in UPSTREAM.glob("checkpoints/*")} - {FAULTY}))
def test_a_checkpoint_gives_upstreams_logits_directly_and_in_transformers(name, tmp_path):
    folder = UPSTREAM / "checkpoints" / name
    (recorded,) = map(load_file, folder.glob("*logits.safetensors"))
    ids, expected = recorded["input_ids"], recorded["logits"][..., :100]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*rotary")
        model = megatron.from_pretrained(folder / "ckpt")
    output = convert(folder / "ckpt", tmp_path, "hf")
    for logits in (model(ids)[0], load_hf(output)(ids).logits):
        assert logits.shape == expected.shape
        assert (logits - expected).abs().max() < 1e-4
    if (folder / "hf").exists():
        assert_identical(hf_tensors(output), hf_tensors(folder / "hf"))


def test_the_checkpoint_with_the_faulty_rotary_warns():
    with pytest.warns(UserWarning, match="faulty rotary"):
        megatron.from_pretrained(UPSTREAM / "checkpoints" / FAULTY / "ckpt")


# tests/compat/test_scripts.py takes the other model through each of these layouts.
@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [
        ("gpt", 1, ""),
        ("llama", 1, ""),
        ("gpt", 2, layout(tp=2)),
        ("llama", 2, layout(sp=2)),
        ("gpt", 2, f"{layout(sp=2)} {PARKED}"),
    ],
    ids=short,
)
def test_a_training_curve_is_reproduced_step_for_step(name, ranks, flags):
    folder = UPSTREAM / "curves" / name
    curve = json.loads((folder / "curve.json").read_text())
    flags += " --ds-sequence-parallel-fpdt-chunk-size 12"
    argv = [*curve["flags"].split(), *flags.split(), "--load", f"{folder}/start", "--data-path", f"{folder}/corpus"]
    result = on_ranks(ranks, _pretrain, argv)[-1]
    for ours, theirs in zip(result.steps, curve["steps"], strict=True):
        assert ours.loss == pytest.approx(theirs["lm_loss"], abs=1e-5)
        # Upstream's log has no more digits than these.
        assert ours.grad_norm == pytest.approx(theirs["grad_norm"], abs=5.1e-4)
        assert ours.learning_rate == pytest.approx(theirs["learning_rate"], rel=5e-4)


@pytest.mark.parametrize("name", ["top1_ep1", "top2_ep2"])
def test_a_checkpoint_with_experts_gives_upstreams_logits_and_balance_losses(name):
    recorded = load_file(UPSTREAM / "moe" / name / "logits.safetensors")
    logits, balance = megatron.from_pretrained(UPSTREAM / "moe" / name / "ckpt")(recorded["input_ids"])
    assert (logits - recorded["logits"]).abs().max() < 1e-4
    assert (torch.stack(balance) - recorded["aux_loss_per_layer"][1::2]).abs().max() < 1e-5
    assert balance.tokens_per_expert.tolist() == [recorded[f"expert_counts.{layer}"].tolist() for layer in (1, 3)]


def check_the_curve_with_experts(ranks, run):
    folder = UPSTREAM / "moe/curve_top1"
    curve = json.loads((folder / "curve.json").read_text())
    argv = [*curve["flags"].split(), "--load", f"{folder}/start", "--data-path", f"{folder}/corpus"]
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(curve["ds_config"], file)
        file.flush()
        argv += ["--deepspeed_config", file.name, "--moe-expert-parallel-size", str(ranks)]
        result = on_ranks(ranks, run, argv)[-1]
    for ours, theirs in zip(result.steps, curve["steps"], strict=True):
        losses = {"lm loss": ours.loss} | ours.statistics | ours.named_losses
        assert losses["lm loss"] == pytest.approx(theirs["lm_loss"], abs=1e-5)
        assert losses["moe loss"] == pytest.approx(theirs["moe_loss"], abs=1e-5)
        assert ours.grad_norm == pytest.approx(theirs["engine_grad_norm"], abs=1e-5)
        assert ours.learning_rate == pytest.approx(theirs["learning_rate"], rel=1e-9)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_curve_with_experts_is_reproduced_step_for_step(ranks):
    check_the_curve_with_experts(ranks, _pretrain)

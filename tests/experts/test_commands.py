"""`verify` and `evaluate` on models with experts."""

import re
from dataclasses import replace

import pytest
import torch

from megatron.checkpointing import native
from megatron.checkpointing.source import logical_tensors
from megatron.cli import verify
from megatron.errors import UsageError
from megatron.parallel.group import Group
from megatron.verification import floor, trial
from megatron.verification.shrink import shrink
from tests import reference
from tests import test_evaluate as evaluating
from tests.arguments.command_line import parse
from tests.experts.models import SHARED
from tests.models import expected_weights
from tests.test_verify import LLAMA_70B, SMALL, run
from tests.training.runs import layout

EP = "--moe-expert-parallel-size"
EXPERTS = f"{SMALL} --num-experts 5 --topk 2 {EP} 2"


def test_verify_turns_off_what_depends_on_the_layout_and_compares_the_balance_loss(capsys):
    code, output = run(capsys, EXPERTS, "--moe-train-capacity-factor 0.5 --ds-sequence-parallel-size 2")
    assert code == 0
    assert "Ulysses 2 x PP 1 x DP 1, EP 2" in output
    assert "without dropout, token dropping or a sampled second expert" in output
    for row in ("balance loss", "layers.1.mlp.router.weight", "layers.1.mlp.experts.4.down.bias"):
        assert re.search(rf"^{row} +\d\.\de", output, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["--bf16", "--fp16"])
def test_a_large_model_with_experts_shrinks_and_matches_in_both_precisions(precision, capsys):
    code, output = run(capsys, LLAMA_70B, f"--num-experts 127 --topk 2 {EP} 2 --zero-stage 1 --shrink", precision)
    assert (code, output.count("\nMATCH")) == (0, 2)
    assert "DP 4, EP 2" in output
    assert "top 2 of 5 experts in 1 of the layers" in output


class ExpertOfAnotherScale(trial.RandomTask):
    """The second rank's experts get gradients that are slightly too large."""

    def model(self, config, stage, initializer):
        model = super().model(config, stage, initializer)
        if model.mesh.ep_rank:
            model.encoder.layers[1].mlp.experts.down_weight.register_hook(lambda grad: grad * 1.0001)
        return model


class BalanceOfOwnTokens(trial.RandomTask):
    """Each Ulysses rank balances only its part of the sequence."""

    def model(self, config, stage, initializer):
        model = super().model(config, stage, initializer)
        model.encoder.balance_losses = lambda context, result: context.routing.balance.losses(result, [1], [])
        return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "flags", "first"),
    [
        (ExpertOfAnotherScale, "", "gradient of layers.1.mlp.experts.4.down.weight"),
        (BalanceOfOwnTokens, layout(sp=2), "balance loss of step 1"),
    ],
)
def test_verify_catches_a_planted_fault_where_it_starts(task, flags, first, capsys, monkeypatch):
    monkeypatch.setattr(trial, "RandomTask", task)
    code, output = run(capsys, EXPERTS, flags)
    assert code == 1
    assert f"MISMATCH: the first to depart is the {first}" in output


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        (f"{EP} 4", 4),
        (f"{EP} 4 {layout(2, 2)}", 8),
        (f"{EP} 3 --context-parallel-size 2", 6),
        (f"{EP} 2 {layout(sp=4, zero=1)}", 4),
        (f"{EP} 2 --zero-stage 2", 4),
        (f"{EP} 2 --zero-stage 2 --global-batch-size 4", 2),
        (f"{EP} 4 --num-experts 1 {layout(2)}", 2),
    ],
)
def test_verify_starts_the_fewest_ranks_that_split_the_experts(flags, ranks):
    assert verify._parse(f"{EXPERTS} {flags}".split()).world_size == ranks


def test_the_floor_reverses_only_a_choice_that_rounding_could_reverse():
    logits = torch.tensor([[[3.0, 1.0, 0.0], [-1.0, 2.0, 2.01]]])
    assert torch.equal(floor._turn_closest_tie(1, None, (logits,), logits), logits)
    turned = floor._turn_closest_tie(1, None, (logits.bfloat16(),), logits)
    assert turned.argmax(2).tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("flags", "counts"),
    [
        (f"--num-experts 64 --expert-interval 1 --topk 8 {EP} 4", [12, 12]),
        (f"--num-experts 61 --expert-interval 1 --layers-without-experts 0 {EP} 4", [0, 9]),
        ("--num-experts 3 16 --expert-interval 6 --topk 2", [0, 3]),
        ("--num-experts 2 8 16 16 16 16 --pipeline-model-parallel-size 2", [0, 2, 0, 3]),
    ],
)
def test_shrinking_keeps_dense_and_expert_layers_and_the_experts_remainders(flags, counts):
    sizes = "--num-layers 12 --moe-ffn-hidden-size 1001 --moe-shared-expert-intermediate-size 4000"
    large = parse(f"{sizes} {layout(2)} {flags} --micro-batch-size 1 --global-batch-size 8", world_size=8)
    small = shrink(replace(large, model=replace(large.model, vocab_size=1000))).model
    assert (small.experts_by_layer, small.topk) == (counts, large.model.topk)
    assert (small.expert_width, small.shared_expert_width) == (25, 24)


def test_evaluate_gives_the_reference_losses_when_an_expert_rank_has_no_window(tmp_path, capsys):
    """The checkpoint asks for token dropping, which would make the losses depend on the batches."""
    config = replace(SHARED, vocab_size=257, moe_token_dropping=True, moe_train_capacity_factor=0.5)
    weights = reference.random_weights(config)
    tensors = [("weights", part, weights[name]) for name, part in logical_tensors(config).items()]
    native.save(tmp_path / "model", 0, config, tensors, {}, Group(), {})
    text = "The tide comes in and goes out, and a cart rolls down the lane to the old mill."
    (tmp_path / "text.txt").write_text(text)
    tokens = torch.tensor(list(text.encode()[:72])).view(3, 24)
    logits, _ = reference.gpt(config, expected_weights(config), tokens[:, :-1])
    expected = reference.token_losses(logits, tokens[:, 1:]).mean().item()

    flags = f"--load {tmp_path}/model --tokenizer-type ByteTokenizer --data-path {tmp_path}/text.txt --seq-length 23"
    flags += " --passkey-lengths 160 --passkey-trials 1 --passkey-depths 0.5"
    alone = evaluating.measured(tmp_path, flags)
    assert "none is dropped" in capsys.readouterr().err
    split = evaluating.measured(tmp_path, f"{flags} {EP} 2", ranks=2)
    assert [alone["loss"]["mean"], split["loss"]["mean"]] == pytest.approx([expected] * 2, abs=1e-5)
    assert split["passkey"]["cells"] == [pytest.approx(cell, rel=1e-5) for cell in alone["passkey"]["cells"]]
    with pytest.raises(UsageError, match="ep=2 must divide 1"):
        evaluating.run(f"{flags} {EP} 2")


def test_evaluate_refuses_expert_ranks_for_a_dense_model(saved):
    with pytest.raises(UsageError, match=f"{EP} has no effect"):
        evaluating.run(f"--load {saved} {EP} 2")

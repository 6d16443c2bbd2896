import pytest
import torch

import megatron
from megatron.errors import UsageError
from megatron.parallel import Mesh
from tests import reference
from tests.models import assert_matches, sample
from tests.ranks import on_ranks
from tests.training.runs import (
    ADAM,
    FPDT,
    MODELS,
    PARKED,
    SGD,
    assert_same_tensors,
    latest,
    layout,
    pretrain,
    refusal,
    saved_tensors,
    short,
)

GPT = f"{MODELS['gpt']} {ADAM}"
NOISY = "--attention-dropout 0.1 --hidden-dropout 0.1 --lr-warmup-iters 3 --train-iters 10 --global-batch-size 4"
NOISY += " --eval-interval 4"
LOSS_SCALING = "--fp16 --initial-loss-scale 524288 --loss-scale-window 2"


def history(result):
    names = ("iteration", "consumed_samples", "loss", "grad_norm", "learning_rate", "loss_scale", "skipped")
    lines = [line for line in result.output.splitlines() if "validation" in line]
    return [[getattr(step, name) for name in names] for step in result.steps], lines


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, f"{layout()} --num-workers 1"),
        (1, f"{layout()} {SGD} --dataloader-type cyclic"),
        (4, layout(2, 1, 1)),
        (2, f"{layout(1, 2, 2)} --bf16 --cpu-optimizer"),
        pytest.param(
            4, f"{layout(2, 2, 3)} --bf16 --sequence-parallel --checkpoint-activations", marks=pytest.mark.slow
        ),
        (2, f"{layout(1, 1, 3)} --cpu-optimizer"),
        (2, f"{layout(1, 1, 1)} {LOSS_SCALING}"),
        (2, f"{layout(1, 2, 1)} {PARKED}"),
    ],
    ids=short,
)
def test_ten_steps_equal_five_a_restart_and_five_more_bit_for_bit(ranks, flags, corpus, tmp_path):
    whole = pretrain(ranks, corpus, GPT, NOISY, flags, f"--save {tmp_path}/whole --save-interval 5")
    restarted = f"--load {tmp_path}/whole --load-tag iter_0000005 --save {tmp_path}/halves"
    second = pretrain(ranks, corpus, GPT, NOISY, flags, restarted)
    steps, validation_lines = history(whole)
    assert len(steps) == 10
    assert history(second) == (steps[5:], validation_lines[1:])  # one evaluation came before the restart
    expected, actual = saved_tensors(tmp_path / "whole"), saved_tensors(tmp_path / "halves")
    assert expected.keys() == actual.keys()
    assert all(torch.equal(actual[key], tensor) for key, tensor in expected.items())
    if LOSS_SCALING in flags:
        assert 0 < whole.column("skipped").sum() < 8
        assert len(whole.column("loss_scale").unique()) > 1


def test_a_checkpoint_moves_between_the_default_ulysses_and_fpdt_paths(corpus, tmp_path):
    common = f"{MODELS['llama']} {ADAM} --train-iters 5 --global-batch-size 4 --eval-iters 0"
    whole = pretrain(1, corpus, common, f"--save {tmp_path}/whole")
    paths = [(2, f"{layout(1, 2)} {PARKED}"), (1, ""), (1, FPDT), (2, layout(1, 2)), (2, f"{layout(1, 2)} {FPDT}")]
    moving = f"--save {tmp_path}/moving --load {tmp_path}/moving --exit-interval 1"
    losses = [pretrain(ranks, corpus, common, flags, moving).column("loss") for ranks, flags in paths]
    assert_matches(torch.cat(losses), whole.column("loss"))
    assert_same_tensors(tmp_path / "moving", tmp_path / "whole")


def test_a_checkpoint_holds_unpadded_logical_tensors_and_no_pickle(saved):
    names = sorted(path.name for path in saved.iterdir())
    assert names == ["iter_0000001", "iter_0000002", "latest_checkpointed_iteration.txt"]
    assert {path.suffix for path in latest(saved).iterdir()} == {".json", ".safetensors"}
    assert len({path.stat().st_mode for path in latest(saved).iterdir()}) == 1
    expected = reference.random_weights(megatron.from_pretrained(saved).config)
    assert {key: tensor.shape for key, tensor in saved_tensors(saved).items()} == {
        (kind, name): tensor.shape for kind in ("weights", "exp_avg", "exp_avg_sq") for name, tensor in expected.items()
    }


def pretrained_logits(source, tp):
    return megatron.from_pretrained(source, mesh=Mesh(tp=tp))(sample()[0])[0].detach()


@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="the model stays on the CPU, where NCCL cannot reach it")
def test_from_pretrained_needs_no_flags_and_opens_in_any_layout(saved):
    weights = reference.leaves({name: t for (kind, name), t in saved_tensors(saved).items() if kind == "weights"})
    expected, _ = reference.gpt(megatron.from_pretrained(saved).config, weights, sample()[0])
    for logits in (pretrained_logits(latest(saved), 1), *on_ranks(4, pretrained_logits, saved, 4)):
        assert_matches(logits, expected)
    assert {p.dtype for p in megatron.from_pretrained(saved, torch.bfloat16).parameters()} == {torch.bfloat16}
    assert megatron.from_pretrained(saved, hidden_dropout=0.5).config.hidden_dropout == 0.5
    with pytest.raises(UsageError, match="cannot set num_layers"):
        megatron.from_pretrained(saved, num_layers=1)


def test_finetune_takes_the_weights_and_nothing_else(saved, corpus, tmp_path):
    flags = f"--load {saved} --finetune --save {tmp_path}/new --lr-warmup-iters 1 --exit-interval 1"
    result = pretrain(1, corpus, GPT, SGD, flags)
    assert (result.steps[0].iteration, result.steps[0].consumed_samples) == (1, 8)
    before, after = saved_tensors(saved), saved_tensors(tmp_path / "new")
    assert all(torch.equal(after[key], tensor) for key, tensor in before.items() if key[0] == "weights")


def test_load_tag_picks_an_earlier_iteration(saved, corpus):
    assert pretrain(1, corpus, GPT, f"--load {saved} --load-tag iter_0000001").column("iteration").tolist() == [2, 3]


def test_a_schedule_in_tokens_can_start_afresh_and_be_resumed_again(saved, corpus):
    flags = f"--train-iters 6 --lr-warmup-tokens 480 --lr-decay-tokens 1200 --load {saved} --save {saved}"
    first = pretrain(1, corpus, GPT, flags, "--no-load-lr-state --exit-interval 4")
    rates = torch.cat([first.column("learning_rate"), pretrain(1, corpus, GPT, flags).column("learning_rate")])
    assert rates.tolist() == pytest.approx([0, 0.0025, 0.005, 0.0075])


def test_a_changed_sample_order_is_reported(saved, corpus):
    assert "warning" not in pretrain(1, corpus, GPT, f"--load {saved}").output
    assert "--seed was 1234 and is 5" in pretrain(1, corpus, GPT, f"--load {saved} --seed 5").output


def test_a_missing_optimizer_state_must_be_acknowledged(corpus, tmp_path):
    pretrain(1, corpus, GPT, f"--save {tmp_path} --no-save-optim --no-save-rng --exit-interval 2")
    assert {kind for kind, _ in saved_tensors(tmp_path)} == {"weights"}
    assert "--no-load-optim" in refusal(1, corpus, GPT, f"--load {tmp_path}")
    assert pretrain(1, corpus, GPT, f"--load {tmp_path} --no-load-optim").column("iteration").tolist() == [3]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--load {saved} --num-key-value-heads 4", "num_key_value_heads is 2 there but 4 here"),
        ("--load {saved} --no-bias-gelu-fusion", "activation is gelu_tanh there but gelu here"),
        ("--load {saved} --optimizer sgd", "state of adam"),
        ("--load {saved} --lr 0.5", "--override-opt_param-scheduler"),
        ("--load {saved}/typo --finetune", "typo"),
        ("--load {saved}/new --save {saved}/new --exit-on-missing-checkpoint", "holds no checkpoint"),
        ("--load-tag iter_0000001", "needs --load"),
        ("--exit-on-missing-checkpoint", "needs --load"),
        ("--save {saved}", "already holds iteration 2"),
        ("--save {saved}/latest_checkpointed_iteration.txt/x", "cannot save to"),
    ],
)
def test_a_checkpoint_that_does_not_fit_the_flags_is_refused_on_every_rank(flags, message, saved, corpus):
    assert message in refusal(2, corpus, GPT, flags.format(saved=saved))

from dataclasses import replace

import pytest

from megatron.config.adoption import adopt
from megatron.config.arguments import parse_pretrain_args, run_config_from_args
from megatron.training.balance import layout_warnings
from tests.arguments.command_line import argv, parse, refusal


def with_checkpoint(model, flags=""):
    args = parse_pretrain_args(argv(flags))
    adopt(args, model, None)
    return run_config_from_args(args)


@pytest.mark.parametrize(
    "flags",
    [
        "--num-experts 1 1 1",
        "--topk 2 --expert-interval 7 --mlp-type x --moe-expert-parallel-size 2",
        "--topk 0 --expert-interval 0 --moe-expert-parallel-size 0 --moe-loss-coeff -1",
        "--moe-train-capacity-factor 0 --moe-eval-capacity-factor -1 --moe-min-capacity -1",
        "--disable-moe-token-dropping --disable-moe-top2-2nd-expert-sampling --use-tutel --create-moe-param-group",
    ],
)
def test_the_flags_of_experts_leave_a_dense_run_unchanged(flags):
    dense = parse()
    assert parse(flags) == dense
    assert with_checkpoint(dense.model, flags) == dense


def test_dropping_and_sampling_are_on_unless_a_checkpoint_says_otherwise():
    model = parse("--num-experts 4 --topk 2").model
    assert (model.moe_token_dropping, model.samples_second_expert) == (True, True)
    stored = replace(model, moe_token_dropping=False, moe_top2_2nd_expert_sampling=False, moe_loss_coeff=0.5)
    assert with_checkpoint(stored).model == stored
    assert with_checkpoint(stored, "--moe-min-capacity 9").model.moe_token_dropping
    assert not with_checkpoint(model, "--moe-min-capacity 9 --disable-moe-token-dropping").model.moe_token_dropping


@pytest.mark.parametrize(
    "flag", ["--mlp-type x", "--topk 5", "--expert-interval 3", "--moe-expert-parallel-size 2", "--topk 0"]
)
def test_with_experts_a_value_that_cannot_work_is_named(flag):
    assert flag.split()[0] in refusal(f"--num-experts 4 {flag}")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--topk 2 --moe-min-capacity 9", []),
        ("--num-experts 4", ["--disable-moe-token-dropping"]),
        ("--num-experts 4 --topk 2", ["--disable-moe-token-dropping", "--disable-moe-top2-2nd-expert-sampling"]),
        ("--num-experts 4 --topk 3 --disable-moe-token-dropping", []),
        ("--num-experts 4 --disable-moe-token-dropping --moe-min-capacity 9", ["--moe-min-capacity"]),
    ],
)
def test_random_routing_and_a_capacity_without_effect_are_announced(flags, named):
    for flag, warning in zip(named, layout_warnings(parse(flags).model), strict=True):
        assert flag in warning

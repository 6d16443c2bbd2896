"""Runs with experts, in the cases that take more than a pair of features."""

import json

import pytest
import torch

from tests.features import CHOICES
from tests.finetuning.chats import finetune
from tests.finetuning.combined import ChatRun
from tests.models import assert_matches
from tests.ranks import on_ranks
from tests.training import test_own_parameters as own
from tests.training.runs import (
    ADAM,
    FPDT,
    MODELS,
    SGD,
    Result,
    assert_same_run,
    assert_same_tensors,
    layout,
    pretrain,
    saved_tensors,
    short,
    words,
)

TOP_1, TOP_2, EP = CHOICES["top1"].flags, CHOICES["top2"].flags, "--moe-expert-parallel-size"


@pytest.mark.parametrize(
    "layouts",
    [
        [(4, f"{EP} 4 --zero-stage 1 --async-save"), (4, f"{EP} 2 --zero-stage 3"), (2, layout(2))],
        pytest.param(
            [(4, f"{EP} 2 --zero-stage 1"), (4, f"{EP} 4 --zero-stage 3 --async-save"), (2, f"{EP} 2 --cpu-optimizer")],
            marks=pytest.mark.slow,
        ),
        pytest.param([(1, ""), (4, f"{EP} 4 --cpu-optimizer"), (4, f"{EP} 2 {layout(2)}")], marks=pytest.mark.slow),
    ],
    ids=["ep 4 2 1", "ep 2 4 2", "ep 1 4 2"],
)
def test_each_step_may_resume_at_another_ep_size(layouts, corpus, one_process, tmp_path):
    """There are three experts, so one of four ranks has none."""
    flags = MODELS["gpt"], TOP_1, ADAM
    expected, folder = one_process(*flags)
    (tmp_path / "zero.json").write_text(json.dumps({"zero_optimization": {"stage3_param_persistence_threshold": 0}}))
    saving, steps = f"--save {tmp_path}/run --load {tmp_path}/run --exit-interval 1", []
    for ranks, sizes in layouts:
        partitioned = f"--deepspeed_config {tmp_path}/zero.json" if "--zero-stage 3" in sizes else ""
        steps += pretrain(ranks, corpus, *flags, sizes, saving, partitioned).steps
    result = Result(steps, "")
    for name in ("loss", "grad_norm"):
        assert_matches(result.column(name), expected.column(name), name=name)
    assert_matches(result.balance_losses, expected.balance_losses)
    assert_same_tensors(tmp_path / "run", folder)


@pytest.mark.parametrize(
    "flags",
    [
        layout(1, 2, 2),
        pytest.param(f"{layout(2, zero=3)} --sequence-parallel", marks=pytest.mark.slow),
        pytest.param(layout(2), marks=pytest.mark.slow),
    ],
    ids=short,
)
def test_a_users_own_parameters_train_as_in_one_process(flags, corpus, tmp_path):
    expected = own.train(1, corpus, "added", SGD, TOP_2, f"--save {tmp_path}/alone")
    result = own.train(4, corpus, "added", SGD, TOP_2, flags, f"{EP} 2 --save {tmp_path}/run")
    assert_same_run(result, expected)
    assert_matches(result.column("params_norm"), expected.column("params_norm"))
    actual, saved = saved_tensors(tmp_path / "run"), saved_tensors(tmp_path / "alone")
    # A gain is one number, whose gradient may cancel to almost zero, so the layers' gains count as one tensor.
    gains = [key for key in saved if key[0] == "momentum_buffer" and key[1].endswith(".gain")]
    assert_matches(*(torch.cat([side[key].flatten() for key in gains]) for side in (actual, saved)))
    assert_same_tensors(tmp_path / "run", {key: tensor.double() for key, tensor in saved.items() if key not in gains})


@pytest.mark.parametrize(
    ("objective", "samples", "flags"),
    [
        ("sft", 5, ""),
        ("sft", 1, FPDT),
        pytest.param("sft", 5, f"{FPDT} --zero-stage 2", marks=pytest.mark.slow),
        pytest.param("dpo", 3, f"{FPDT} --checkpoint-activations", marks=pytest.mark.slow),
    ],
    ids=short,
)
def test_finetune_takes_the_same_steps_alone_and_on_two_expert_ranks(objective, samples, flags, corpus, tmp_path):
    """The ranks get rows of different lengths, and of a single conversation one of them gets nothing."""
    run = ChatRun(objective, samples, tmp_path)
    argv = words(corpus, MODELS["gpt"], TOP_2, SGD, f"--micro-batch-size 1 --global-batch-size {samples}")
    (expected,) = on_ranks(1, run.train, argv)
    for ranks in (1, 2):
        result = finetune(ranks, *run.argv(argv), flags, f"{EP} {ranks} --save {tmp_path}/on{ranks}")
        assert_matches(result.column("loss"), expected.losses)
        assert_matches(result.balance_losses, expected.balance_losses)
        assert_matches(result.column("grad_norm"), expected.grad_norms)
        assert_same_tensors(tmp_path / f"on{ranks}", expected.tensors)

"""The DeepSpeed JSON's scheduler, against DeepSpeed's own in its engine."""

import json
from unittest import mock

import pytest
import torch

import megatron
from megatron.errors import UsageError
from megatron.training.schedule import Schedule
from tests.arguments.command_line import argv, parse, refusal
from tests.compat.test_scripts import command_line
from tests.ranks import on_ranks
from tests.training.runs import MODELS, assert_same_tensors, pretrain

STEPS, OVERFLOWS = 14, (0, 3, 4)
SECTIONS = [
    {"type": "WarmupLR", "params": {"warmup_num_steps": 1}},
    {"type": "WarmupLR", "params": {"warmup_min_lr": 0.002, "warmup_max_lr": 0.05, "warmup_num_steps": 5}},
    {"type": "WarmupDecayLR", "params": {"total_num_steps": 8, "warmup_num_steps": 3, "warmup_max_lr": 0.05}},
    {
        "type": "WarmupDecayLR",
        "params": {"total_num_steps": 9, "warmup_num_steps": 4, "warmup_type": "linear", "warmup_min_lr": 1e-4}
        | {"warmup_max_lr": 0.01},
    },
    {"type": "WarmupCosineLR", "params": {"total_num_steps": 8, "warmup_num_steps": 3}},
    {
        "type": "WarmupCosineLR",
        "params": {"total_num_steps": 9, "warmup_num_steps": 4, "warmup_type": "linear"}
        | {"warmup_min_ratio": 0.2, "cos_min_ratio": 0.1},
    },
]
OPTIMIZER = {"type": "Adam", "params": {"lr": 0.01, "torch_adam": True}}


@pytest.fixture
def flag(tmp_path):
    def write(scheduler, **others):
        (tmp_path / "ds.json").write_text(json.dumps({"scheduler": scheduler, **others}))
        return f"--deepspeed_config {tmp_path}/ds.json"

    return write


def schedule_of(flags="", **options):
    return Schedule(parse(flags, **options).schedule, 16, 1)


def rates_of_deepspeed(section):
    """Each iteration's rate, and whether the engine skipped its update."""
    import deepspeed

    from megatron.training import zero

    zero.connect()
    zero.forget_mpu()
    model = torch.nn.Linear(2, 1)
    config = {"train_batch_size": 1, "optimizer": OPTIMIZER, "scheduler": section}
    config |= {"fp16": {"enabled": True, "initial_scale_power": 8}, "zero_optimization": {"stage": 1}}
    with mock.patch.object(deepspeed.get_accelerator(), "is_fp16_supported", return_value=True):
        engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    steps = []
    for step in range(STEPS):
        (rate,) = engine.get_lr()
        inputs = torch.full((1, 2), torch.inf if step in OVERFLOWS else 1, dtype=torch.half, device=engine.device)
        engine.backward(engine(inputs).sum())
        engine.step()
        steps.append((rate, not engine.was_step_applied()))
    engine.destroy()
    return steps


@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section["type"])
def test_the_rates_are_those_of_deepspeeds_engine_from_the_first_update_and_over_skipped_ones(section, flag):
    (steps,) = on_ranks(1, rates_of_deepspeed, section)
    schedule = schedule_of(flag(section, optimizer=OPTIMIZER), without="--lr")
    assert [step for step, (_, skipped) in enumerate(steps) if skipped] == list(OVERFLOWS)
    for rate, skipped in steps:
        assert schedule.learning_rate == pytest.approx(rate, rel=1e-12, abs=0)
        if not skipped:
            schedule.advance(2, 0)


def test_a_run_resumes_in_the_middle_of_the_warm_up(flag, corpus, tmp_path):
    linear = {"warmup_max_lr": 0.08, "warmup_min_lr": 0.04, "warmup_num_steps": 4, "warmup_type": "linear"}
    flags = MODELS["gpt"], "--optimizer sgd", flag({"type": "WarmupLR", "params": linear})
    whole = pretrain(1, corpus, *flags, f"--save {tmp_path}/whole --save-interval 2")
    assert whole.column("learning_rate").tolist() == pytest.approx([0.04, 0.05, 0.06])
    rest = pretrain(1, corpus, *flags, f"--load {tmp_path}/whole/iter_0000002 --save {tmp_path}/rest")
    assert rest.column("learning_rate").tolist() == pytest.approx([0.06])
    assert_same_tensors(tmp_path / "rest", tmp_path / "whole")


def test_a_run_changes_to_a_scheduler_only_when_told_to(flag):
    old = schedule_of()
    for _ in range(4):
        old.advance(2, 0)
    state = old.state_dict()
    scheduler = flag({"type": "WarmupLR", "params": {"warmup_num_steps": 10, "warmup_type": "linear"}})
    with pytest.raises(UsageError, match="the schedule has changed"):
        schedule_of(scheduler).load_state_dict(state)
    for switch, rate in (("override", 0.003), ("use-checkpoint", old.learning_rate)):
        schedule = schedule_of(f"{scheduler} --{switch}-opt_param-scheduler")
        schedule.load_state_dict(state)
        assert schedule.learning_rate == pytest.approx(rate)


def section_for_scripts(words):
    with command_line(words):
        return megatron.initialize_megatron().deepspeed_config_dict["scheduler"]


def test_auto_is_the_flags_value_and_a_scripts_own_engine_gets_it(flag):
    params = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
    words = argv(f"{flag({'type': 'WarmupDecayLR', 'params': params})} --lr-warmup-iters 3")
    expected = dict(zip(params, (0, 0.01, 3, 10), strict=True)) | {"warmup_type": "log"}
    assert on_ranks(1, section_for_scripts, words) == [{"type": "WarmupDecayLR", "params": expected}]


@pytest.mark.parametrize(
    ("kind", "params", "flags", "message"),
    [
        ("LRRangeTest", {}, "", '"LRRangeTest" is not built'),
        ("WarmupLR", {}, "--lr-decay-style cosine", "--lr-decay-style cosine each set the learning rate's schedule"),
        ("WarmupLR", {}, "--lr-warmup-iters 2 --min-lr 0", "--min-lr 0.0, --lr-warmup-iters 2 each set"),
        ("WarmupLR", {"warmup_max_lr": 0.5}, "", "--lr 0.01 contradicts the warmup_max_lr 0.5"),
        ("WarmupDecayLR", {"total_num_steps": 9}, "", "--lr 0.01 contradicts the warmup_max_lr 0.001"),
        ("WarmupCosineLR", {}, "", "total_num_steps is missing"),
        ("WarmupLR", {"total_num_steps": 9}, "", "total_num_steps is unknown here"),
        ("WarmupLR", {"warmup_type": "cosine"}, "", "use log or linear"),
        ("WarmupLR", {"warmup_max_lr": [0.1, 0.2]}, "", "must be a number"),
        ("WarmupLR", {"warmup_num_steps": "auto"}, "", "needs --lr-warmup-iters"),
        ("WarmupLR", {"last_batch_iteration": 5}, "", "--load restores it"),
    ],
)
def test_a_scheduler_that_cannot_be_followed_is_refused(kind, params, flags, message, flag):
    assert message in refusal(f"{flag({'type': kind, 'params': params})} {flags}")

import json
import math
from pathlib import Path

import pytest

from megatron.config.arguments import parse_run
from megatron.config.run import ScheduleConfig
from megatron.errors import UsageError
from megatron.training.schedule import Schedule

CURVES = Path(__file__).parents[3] / "shared/upstream/curves"
SEQ_LENGTH = 10
RISING_DECAY = {"weight_decay_incr_style": "linear", "start_weight_decay": 0.1, "end_weight_decay": 0.5}


def make(**options):
    return Schedule(
        ScheduleConfig(**{"micro_batch_size": 1, "global_batch_size": 4, "lr": 1.0, **options}), SEQ_LENGTH, 1
    )


def updates(schedule):
    """The batch size, learning rate and weight decay of each update of the whole run."""
    iteration = consumed = 0
    while not schedule.finished(iteration, consumed * SEQ_LENGTH):
        batch = schedule.batch_size(consumed)
        yield batch, schedule.learning_rate, schedule.weight_decay
        schedule.advance(batch, consumed * SEQ_LENGTH)
        iteration, consumed = iteration + 1, consumed + batch


@pytest.mark.parametrize("model", ["gpt", "llama"])
@pytest.mark.skipif(not CURVES.exists(), reason="needs the recorded runs of Megatron-DeepSpeed")
def test_learning_rates_equal_those_that_upstream_logged(model):
    curve = json.loads((CURVES / model / "curve.json").read_text())
    run = parse_run([*curve["flags"].split(), "--load", "start"])
    schedule = Schedule(run.schedule, run.data.seq_length, 1)
    _, *logged = [*(rate for _, rate, _ in updates(schedule)), schedule.learning_rate]
    assert [float(f"{rate:.3E}") for rate in logged] == [step["learning_rate"] for step in curve["steps"]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"lr_warmup_iters": 2}, [0, 0.5, 1, 0.75, 0.5, 0.25]),
        ({"lr_warmup_fraction": 0.25}, [0, 2 / 3, 8 / 9, 6 / 9, 4 / 9, 2 / 9]),
        ({"lr_warmup_iters": 2, "lr_decay_style": "constant"}, [0, 0.5, 1, 1, 1, 1]),
        ({"lr_decay_iters": 3, "lr_decay_style": "cosine", "min_lr": 0.2}, [1, 0.8, 0.4, 0.2, 0.2, 0.2]),
        (
            {"lr_warmup_iters": 1, "lr_decay_style": "inverse-square-root", "min_lr": 0.48},
            [0, 1, 1 / math.sqrt(2), 1 / math.sqrt(3), 0.5, 0.48],
        ),
        # The token count trails the sample count by one batch.
        ({"lr_warmup_tokens": 80, "lr_decay_tokens": 240}, [0, 0, 0.5, 1, 0.75, 0.5]),
        ({"lr_warmup_iters": 2, "lr_decay_tokens": 200}, [0, 0.5, 1, 0.75, 0.5, 0.25]),
        ({"lr_decay_tokens": 120}, [1, 1, 2 / 3, 1 / 3, 0, 0]),
        ({"lr_warmup_tokens": 40}, [0, 0, 1, 3 / 6, 2 / 6, 1 / 6]),
        ({"lr_warmup_tokens": 40, "lr_decay_style": "inverse-square-root"}, [0, 0, 1, 2**-0.5, 3**-0.5, 0.5]),
    ],
)
def test_the_learning_rate_warms_up_and_decays(options, expected):
    assert [rate for _, rate, _ in updates(make(train_iters=6, **options))] == pytest.approx(expected)


def test_samples_and_tokens_describe_the_same_run_as_iterations():
    expected = list(updates(make(train_iters=6, lr_warmup_iters=2)))
    assert list(updates(make(train_samples=24, lr_warmup_samples=8))) == expected
    assert list(updates(make(train_tokens=240, lr_warmup_iters=2))) == expected


def test_a_warm_up_that_ends_inside_a_batch_can_precede_a_decay_in_tokens():
    schedule = make(train_samples=24, lr_warmup_samples=6, lr_decay_tokens=160)
    assert [rate for _, rate, _ in updates(schedule)] == pytest.approx([0, 4 / 6, 0.75, 0.5, 0.25, 0])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"weight_decay": 0.3}, [0.3, 0.3, 0.3]),
        (RISING_DECAY, [0.1, 0.1 + 0.4 / 3, 0.1 + 0.8 / 3]),
        ({**RISING_DECAY, "weight_decay_incr_style": "cosine"}, [0.1, 0.2, 0.4]),
    ],
)
def test_the_weight_decay_is_constant_or_rises_over_the_run(options, expected):
    assert [decay for _, _, decay in updates(make(train_iters=3, **options))] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "batches", "train_samples"),
    [
        ({"train_iters": 2}, [4, 4], 8),
        ({"train_samples": 11}, [4, 4], 11),
        ({"train_tokens": 81}, [4, 4, 4], 12),
        ({"train_samples": 22, "rampup_batch_size": (1, 1, 9)}, [1, 1, 1, 2, 2, 3, 4, 4, 4], 22),
        ({"train_samples": 9, "rampup_batch_size": (1, 1, 9)}, [1, 1, 1, 2, 2], 9),
        ({"train_tokens": 90, "rampup_batch_size": (1, 1, 9)}, [1, 1, 1, 2, 2, 3], 10),
        ({"train_samples": 8, "rampup_batch_size": (4, 1, 9)}, [4, 4], 8),
    ],
)
def test_the_length_counts_the_batches_that_are_run(options, batches, train_samples):
    schedule = make(**options)
    assert [batch for batch, _, _ in updates(schedule)] == batches
    assert (schedule.train_iters, schedule.train_samples) == (len(batches), train_samples)


def test_a_token_limit_ends_a_longer_run_early():
    schedule = make(train_iters=100, train_tokens=81)
    assert (len(list(updates(schedule))), schedule.train_iters) == (3, 100)


def test_a_batch_that_the_ranks_cannot_share_is_refused():
    with pytest.raises(UsageError, match="x 3 data-parallel ranks"):
        Schedule(ScheduleConfig(micro_batch_size=1, global_batch_size=4, lr=1, train_iters=1), SEQ_LENGTH, 3)


@pytest.mark.parametrize("stop", [1, 2, 3])
def test_a_schedule_resumes_from_json_exactly(stop):
    options = {"train_iters": 6, "lr_warmup_iters": 2, "lr_decay_tokens": 200, **RISING_DECAY}
    first, second = make(**options), make(**options)
    for step in range(6):
        if step == stop:
            second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        if step >= stop:
            assert (second.learning_rate, second.weight_decay) == (first.learning_rate, first.weight_decay)
            second.advance(4, 40 * step)
        first.advance(4, 40 * step)


# Checkpoints that users hold look like this: the keys must not change.
SAVED = {
    "samples": 8,
    "tokens": 40,
    "first_token": 0,
    "warmup_end_tokens": 0,
    "curves": {
        "lr": 1.0,
        "min_lr": 0.0,
        "lr_decay_style": "linear",
        "lr_warmup_samples": 0,
        "lr_warmup_tokens": None,
        "lr_decay_samples": 16,
        "lr_decay_tokens": None,
        "start_weight_decay": 0.01,
        "end_weight_decay": 0.01,
        "weight_decay_incr_style": "constant",
        "weight_decay_incr_samples": None,
    },
}


def test_a_changed_schedule_is_refused_with_both_values():
    with pytest.raises(UsageError, match=r"lr is 2\.0 by the flags but 1\.0 in the checkpoint; lr_decay_samples is 32"):
        make(train_iters=8, lr=2.0).load_state_dict(SAVED)


@pytest.mark.parametrize(
    ("choice", "rate"), [("override_opt_param_scheduler", 1.5), ("use_checkpoint_opt_param_scheduler", 0.5)]
)
def test_a_flag_chooses_between_two_schedules_and_the_position_is_kept(choice, rate):
    schedule = make(train_iters=8, lr=2.0, **{choice: True})
    schedule.load_state_dict(SAVED)
    assert schedule.learning_rate == rate


def test_a_run_can_be_made_longer_when_its_curves_stay_the_same():
    schedule = make(train_iters=8, lr_decay_iters=4)
    schedule.load_state_dict(SAVED)
    assert schedule.state_dict() == SAVED

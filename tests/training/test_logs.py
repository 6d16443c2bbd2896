import math
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megatron.errors import UsageError
from megatron.training.logs import StepReport, TrainingLog
from megatron.training.sizes import flops_per_token
from tests.arguments.command_line import parse
from tests.training.charts import read_events, require_tensorboard

POSITION = {"iteration": 4, "consumed_samples": 16, "consumed_tokens": 256}


def make_run(flags="", world_size=1):
    run = parse(f"--log-interval 1 {flags}", world_size=world_size)
    return replace(run, model=replace(run.model, vocab_size=100))


def make_log(flags="", *, world_size=1, active=True):
    return TrainingLog(make_run(flags, world_size), train_iters=4, active=active)


def report(iteration, **changes):
    counts = {"consumed_samples": 4 * iteration, "consumed_tokens": 64 * iteration, "batch_size": 4}
    values = {"loss": 5.25, "grad_norm": 3.72, "loss_scale": 1.0, "learning_rate": 0.03, "seconds": 0.5}
    return StepReport(**{"iteration": iteration, "skipped": False, **counts, **values, **changes})


def printed_fields(capsys):
    (line,) = capsys.readouterr().out.splitlines()
    return {name.strip(): value.strip() for name, _, value in (field.partition(":") for field in line.split("|"))}


def drawn(folder, flags=""):
    """Each tag's (step, value) points, after two iterations and a validation."""
    require_tensorboard()
    log = make_log(f"--tensorboard-dir {folder} {flags}")
    for iteration in (1, 2):
        log.step(report(iteration, params_norm=7.0, optimizer_stats={"variance_l2": 2.0}))
    log.validation(0.0, **POSITION, samples=4, split="validation")
    log.close()
    events = read_events(folder)
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def test_the_training_line_has_upstreams_format(capsys):
    make_log(world_size=2).step(report(1))
    assert capsys.readouterr().out == (
        " iteration        1/       4 | consumed samples:            4 | consumed tokens:           64 |"
        " elapsed time per iteration (ms): 500.0 | learning rate: 3.000E-02 | global batch size:     4 |"
        " lm loss: 5.250000E+00 | loss scale: 1.0 | grad norm: 3.720 | actual seqlen:    16 |"
        " number of skipped iterations:   0 | number of nan iterations:   0 | samples per second: 8.000 |"
        " tokens per gpu per second (tgs): 64.000 | TFLOPs: 0.00 |\n"
    )


def test_the_norm_of_the_weights_follows_the_gradients(capsys):
    make_log().step(report(1, params_norm=7.0))
    assert "| grad norm: 3.720 | params norm: 7.000 | actual seqlen" in capsys.readouterr().out


def test_a_line_averages_its_interval_without_the_skipped_losses(capsys):
    log = make_log("--log-interval 4")
    log.step(report(1, loss=2.0, seconds=2.5, batch_size=2))
    log.step(report(2, loss=math.nan, skipped=True))
    log.step(report(3, loss=9.0, skipped=True))
    log.step(report(4, loss=4.0))
    names = ("lm loss", "number of skipped iterations", "number of nan iterations", "samples per second")
    fields = printed_fields(capsys)
    assert [float(fields[name]) for name in names] == [3, 2, 1, 3.5]
    log.step(report(8))
    fields = printed_fields(capsys)
    assert [float(fields[name]) for name in names] == [5.25, 0, 0, 8]


def test_an_interval_of_skipped_updates_has_a_gradient_norm_but_no_loss(capsys):
    make_log().step(report(1, skipped=True, grad_norm=math.inf))
    fields = printed_fields(capsys)
    assert ("lm loss" in fields, fields["grad norm"]) == (False, "inf")


@pytest.mark.parametrize(("samples", "draw"), [(4, " on 4-sample draw from test set"), (None, "")])
def test_the_validation_line_caps_the_perplexity(capsys, samples, draw):
    make_log().validation(30.0, **POSITION, samples=samples, split="test")
    assert capsys.readouterr().out == (
        f" validation loss at iteration 4{draw} | lm loss value: 3.000000E+01 | lm loss PPL: 4.851652E+08 | \n"
    )


def test_other_ranks_print_and_write_nothing(capsys, tmp_path):
    log = make_log(f"--tensorboard-dir {tmp_path}/events", active=False)
    log.step(report(1))
    log.validation(1.0, **POSITION, samples=4, split="test")
    log.close()
    assert (capsys.readouterr().out, list(tmp_path.iterdir())) == ("", [])


@pytest.mark.parametrize(
    ("flags", "key_width", "mlp_inputs"), [("", 48, 1), ("--swiglu --num-key-value-heads 1", 12, 2)]
)
def test_flops_equal_torchs_count_with_half_the_attention(flags, key_width, mlp_inputs):
    def product(*shape):  # [..., rows, inner] @ [..., inner, columns], forward and backward
        with FlopCounterMode(display=False) as counter:
            left = torch.ones(shape[:-1], requires_grad=True)
            (left @ torch.ones(*shape[:-3], *shape[-2:], requires_grad=True)).sum().backward()
        return counter.get_total_flops()

    projections = product(16, 32, 48 + 2 * key_width) + product(16, 48, 32)
    attention = (product(4, 16, 12, 16) + product(4, 16, 16, 12)) / 2
    mlp = mlp_inputs * product(16, 32, 40) + product(16, 40, 32)
    model = make_run(f"--kv-channels 12 --ffn-hidden-size 40 --checkpoint-activations {flags}").model
    assert 16 * flops_per_token(model, 16) == 2 * (projections + attention + mlp) + product(16, 32, 100)


def test_tflops_are_for_one_rank(capsys):
    make_log(world_size=2).step(report(1, seconds=1e-6))
    expected = 64 * flops_per_token(make_run().model, 16) / 2 / 1e6
    assert float(printed_fields(capsys)["TFLOPs"]) == pytest.approx(expected, abs=0.005)


def test_scalars_are_drawn_against_iterations_samples_and_tokens(tmp_path):
    points = drawn(tmp_path, "--tensorboard-log-interval 2")
    assert points["lm-loss-training/lm loss"] == [(2, 5.25)]
    assert points["lm-loss-training/lm loss vs samples"] == [(8, 5.25)]
    assert points["params-norm/params-norm vs tokens"] == [(128, 7)]
    assert points["steps-vs-tokens/y=steps,x=tokens"] == [(128, 2)]
    assert points["lm-loss-validation/lm loss validation vs samples"] == [(16, 0)]


@pytest.mark.parametrize(
    ("without", "with_tag", "tag", "value"),
    [
        ("", "--log-timers-to-tensorboard", "iteration-time/iteration-time", 0.5),
        ("", "--log-batch-size-to-tensorboard", "batch-size/batch-size", 4),
        ("", "--log-validation-ppl-to-tensorboard", "lm-loss-validation/lm loss validation ppl", 1),
        ("", "--log-optimizer-states-to-tensorboard", "optimizer/variance_l2", 2),
        ("", "--log-world-size-to-tensorboard", "world-size/world-size", 1),
        ("--no-log-learnig-rate-to-tensorboard", "", "learning-rate/learning-rate", 0.03),
        ("--fp16 --no-log-loss-scale-to-tensorboard", "--fp16", "loss-scale/loss-scale", 1),
    ],
)
def test_each_switch_decides_its_tag(tmp_path, without, with_tag, tag, value):
    assert tag not in drawn(tmp_path / "off", without)
    assert drawn(tmp_path / "on", with_tag)[tag][0][1] == pytest.approx(value)


def test_memory_is_drawn_on_any_device(tmp_path):
    assert len(drawn(tmp_path, "--log-memory-to-tensorboard")["mem-reserved-bytes"]) == 2


def test_a_tensorboard_folder_that_cannot_be_made_is_refused(tmp_path):
    require_tensorboard()
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="--tensorboard-dir"):
        make_log(f"--tensorboard-dir {tmp_path}/file/events")


def test_weights_and_biases_gets_the_scalars_offline(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off", "CACHE_DIR": tmp_path}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    monkeypatch.chdir(tmp_path)
    log = make_log(f"--wandb-project tests --wandb-exp-name first --wandb-save-dir {tmp_path}/w")
    log.step(report(1))
    log.validation(1.5, **POSITION, samples=4, split="validation")
    assert (wandb.run.project, wandb.run.name, wandb.run.config["data"]["seq_length"]) == ("tests", "first", 16)
    log.close()
    wandb.teardown()
    (record,) = tmp_path.glob("w/wandb/offline-run-*/*.wandb")
    for written in (b"lm-loss-training/lm loss", b"5.25", b"lm-loss-validation/lm loss validation", b"1.5"):
        assert written in record.read_bytes()


def test_weights_and_biases_is_refused_on_every_rank_where_it_is_missing(monkeypatch):
    monkeypatch.setattr("megatron.training.charts.find_spec", lambda name: None)
    with pytest.raises(UsageError, match="pip install wandb"):
        make_log("--wandb-project tests", active=False)

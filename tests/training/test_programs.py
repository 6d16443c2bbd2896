"""pretrain_gpt.py as users start it."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests.ranks import on_ranks
from tests.training.charts import read_events, require_tensorboard
from tests.training.runs import ADAM, MODELS, _pretrain, latest, pretrain, words

ROOT = Path(__file__).parents[2]
LLAMA = f"{MODELS['llama']} {ADAM}"
ENVIRONMENT = {"OMP_NUM_THREADS": "1"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def start(stack, *command, **environment):
    process = subprocess.Popen(
        [sys.executable, *command],
        cwd=ROOT,
        env={**os.environ, **ENVIRONMENT, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    stack.enter_context(process)
    stack.callback(process.terminate)
    return process


def losses(output):
    return [float(loss) for loss in re.findall(r"^ iteration .* lm loss: (\S+) \|.* grad norm: ", output, re.MULTILINE)]


@pytest.mark.parametrize("launcher", ["python", "torchrun", pytest.param("deepspeed", marks=pytest.mark.slow)])
def test_every_launcher_logs_the_same_losses_and_compiles_nothing(launcher, corpus, tmp_path):
    ranks = f"2 --master_addr 127.0.0.1 --master_port {free_port()} pretrain_gpt.py"
    command = {
        "python": "-m megatron pretrain",
        "torchrun": f"-m torch.distributed.run --nproc-per-node {ranks} --ds-sequence-parallel-size 2",
        "deepspeed": f"-m deepspeed.launcher.runner --num_gpus {ranks} --zero-stage 3 --cpu-optimizer",
    }[launcher]
    require_tensorboard()
    flags = words(corpus, LLAMA, f"--tensorboard-dir {tmp_path}/board --num-workers 1")
    with ExitStack() as stack:
        process = start(stack, *command.split(), *flags, TORCH_EXTENSIONS_DIR=f"{tmp_path}/built", CXX="/bin/false")
        output = process.communicate(timeout=200)[0]
    assert process.returncode == 0, output
    expected = pretrain(1, corpus, LLAMA).column("loss").tolist()
    assert losses(output) == pytest.approx(expected, rel=1e-5)
    drawn = read_events(tmp_path / "board").Scalars("lm-loss-training/lm loss")
    assert [event.value for event in drawn] == pytest.approx(expected, rel=1e-5)
    assert not (tmp_path / "built").exists()


def test_a_refused_flag_ends_with_its_name_and_no_traceback(corpus):
    with ExitStack() as stack:
        process = start(stack, "pretrain_gpt.py", *words(corpus, LLAMA, "--num-experts-switch 4"))
        output = process.communicate(timeout=100)[0]
    assert process.returncode == 1
    assert output.startswith("error: --num-experts-switch")


@pytest.mark.parametrize(
    "signal_number",
    [signal.SIGKILL, signal.SIGTERM],
    ids=["killed", "asked to stop"],
)
@pytest.mark.slow
def test_when_one_rank_is_stopped_the_other_ends_too_and_the_run_resumes(signal_number, corpus, tmp_path):
    # Every iteration saves, so the signal comes during a step or a save.
    flags = LLAMA, f"--zero-stage 1 --train-iters 500 --save {tmp_path} --load {tmp_path} --save-interval 1"
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    with ExitStack() as stack:
        command = "pretrain_gpt.py", *words(corpus, *flags, "--exit-signal-handler --num-workers 1")
        first, last = (start(stack, *command, **place, RANK=rank, LOCAL_RANK=rank) for rank in "01")
        assert any(line.startswith(" iteration        3/") for line in last.stdout)
        workers = psutil.Process(first.pid).children()
        assert workers
        for process in (*workers, first):  # as a scheduler does
            process.send_signal(signal_number)
        output = last.communicate(timeout=60)[0]
        first.wait(timeout=60)
    if signal_number == signal.SIGKILL:
        assert last.returncode > 0
    else:
        assert (first.returncode, last.returncode) == (0, 0)
        assert "SIGTERM was received" in output
    iteration = int(latest(tmp_path).name.removeprefix("iter_"))
    assert pretrain(1, corpus, *flags, "--exit-interval 1").column("iteration").tolist() == [iteration + 1]


def with_own_cache(argv, folder):
    return _pretrain([*argv, "--data-cache-path", f"{folder}/{os.environ['RANK']}"])


def test_ranks_need_no_shared_cache_folder(corpus, tmp_path):
    result = on_ranks(2, with_own_cache, words(corpus, LLAMA), tmp_path)[-1]
    assert all(any((tmp_path / rank).iterdir()) for rank in "01")
    assert losses(result.output) == pytest.approx(pretrain(1, corpus, LLAMA).column("loss").tolist(), rel=1e-5)


@pytest.mark.parametrize("flag", ["--kill-switch-file {folder}", "--exit-duration-in-mins 1e-9"])
def test_an_early_exit_saves_first(flag, corpus, tmp_path):
    result = pretrain(2, corpus, LLAMA, f"--save {tmp_path}", flag.format(folder=tmp_path))
    assert (len(result.steps), latest(tmp_path).name) == (1, "iter_0000001")


def test_skip_train_evaluates_a_checkpoint(corpus, tmp_path):
    trained = pretrain(1, corpus, LLAMA, f"--save {tmp_path}")
    evaluated = pretrain(2, corpus, LLAMA, f"--load {tmp_path} --skip-train --lr 1")
    assert not evaluated.steps
    assert evaluated.validation.tolist() == pytest.approx(trained.validation[-2:].tolist(), rel=1e-5)

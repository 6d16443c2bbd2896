"""Real processes that fail, and what they leave."""

import multiprocessing
import random
import shutil
import threading
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch

from megatron.checkpointing import folders, native
from megatron.parallel.group import Group
from tests.failures import faulty
from tests.ranks import PRELOADED, on_ranks
from tests.training.runs import ADAM, MODELS, _pretrain, latest, layout, pretrain, refusal, saved_tensors, words
from tests.training.test_programs import free_port, losses, start

RUN = f"{MODELS['gpt']} {ADAM} {layout(zero=1)} --hidden-dropout 0.1 --eval-iters 0 --global-batch-size 4"
pytestmark = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="the kept ranks would be on other devices")


def in_new_processes(argv, folder, faults):
    """Two ranks without a launcher, so each must end by itself. It gives their exit codes and output."""
    context, port = multiprocessing.get_context("forkserver"), free_port()
    context.set_forkserver_preload(PRELOADED)
    logs = [folder / f"rank{rank}.log" for rank in range(2)]
    ranks = [context.Process(target=faulty.main, args=(r, port, argv, logs[r], faults.get(r))) for r in range(2)]
    try:
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(60)
        codes = [rank.exitcode for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert None not in codes, "a rank hung"
    return codes, [log.read_text() for log in logs]


@pytest.fixture(scope="module")
def whole(corpus, tmp_path_factory):
    """The run without a failure, saved after each of its three steps."""
    folder = tmp_path_factory.mktemp("whole")
    return pretrain(2, corpus, RUN, f"--save {folder} --save-interval 1"), folder


def after_first_step(whole, folder):
    shutil.copytree(whole[1] / "iter_0000001", folder / "iter_0000001")
    (folder / folders.TRACKER).write_text("1")
    return f"--load {folder} --save {folder} --save-interval 1"


def assert_resumes_exactly(corpus, folder, whole):
    """It gives the iteration that the run went on from."""
    for each in folder.glob("iter_*"):
        checkpoint = native.NativeCheckpoint(each)
        checkpoint.verify(checkpoint.tensors, Group())
    result = pretrain(2, corpus, RUN, f"--load {folder} --save {folder}")
    done = 3 - len(result.steps)
    assert result.column("loss").tolist() == whole[0].column("loss").tolist()[done:]
    expected, actual = saved_tensors(whole[1]), saved_tensors(folder)
    assert all(torch.equal(actual[name], tensor) for name, tensor in expected.items())
    return done


@pytest.mark.parametrize("fault", faulty.FAULTS)
@pytest.mark.parametrize("place", [faulty.in_second_step, faulty.in_second_save])
def test_when_a_rank_fails_all_fail_and_the_run_resumes_exactly(place, fault, corpus, whole, tmp_path):
    flags = f"--save {tmp_path}/run --save-interval 1"
    codes, _ = in_new_processes(words(corpus, RUN, flags), tmp_path, {1: partial(place, fault)})
    assert all(codes)
    assert assert_resumes_exactly(corpus, tmp_path / "run", whole) == 1


@pytest.mark.parametrize("fault", faulty.FAULTS)
def test_a_failing_stage_ends_the_pipeline(fault, corpus, tmp_path):
    argv = words(corpus, RUN, "--pipeline-model-parallel-size 2")
    assert all(in_new_processes(argv, tmp_path, {0: partial(faulty.in_second_step, fault)})[0])


@pytest.mark.timeout(600)
def test_a_kill_at_any_point_of_a_save_loses_nothing(corpus, whole, tmp_path):
    def run(name, victim, line, more=""):
        folder = tmp_path / name
        flags = f"--load {folder} --save {folder}" if more == "first" else after_first_step(whole, folder)
        flags += " --keep-checkpoints 1 --exit-interval " + {"first": "1", "async": "2 --async-save", "": "2"}[more]
        fault = partial(faulty.at_line_of_save, line, tmp_path / f"{name}.lines")
        return folder, in_new_processes(words(corpus, RUN, flags), tmp_path, {victim: fault})[0]

    lines = []
    for rank in range(2):
        assert run(f"count{rank}", rank, None)[1] == [0, 0]
        lines.append((tmp_path / f"count{rank}.lines").read_text().split())
    rng = random.Random(0)
    # Every line that renames or removes, and a sample of the rest.
    decisive = [line for line, function in enumerate(lines[0]) if function in ("_publish", "remove_old")]
    points = [(0, line, rng.choice(["", "async"])) for line in decisive]
    points += [(rank, rng.randrange(len(lines[rank]) - 9), rng.choice(["", "async"])) for rank in (0, 0, 0, 1, 1, 1)]
    points += [(0, line, "first") for line in decisive[5:8]]
    assert len(points) >= 20
    outcomes = set()
    for index, (victim, line, more) in enumerate(points):
        folder, codes = run(str(index), victim, line, more)
        assert all(codes), (victim, line, more)
        outcomes.add((more == "first", assert_resumes_exactly(corpus, folder, whole)))
    assert outcomes == {(False, 1), (False, 2), (True, 0), (True, 1)}


@pytest.mark.parametrize("more", ["", "--async-save"])
def test_a_full_disk_on_one_rank_is_named_by_all_and_the_earlier_checkpoint_stays(more, corpus, whole, tmp_path):
    flags = after_first_step(whole, tmp_path / "run"), "--keep-checkpoints 1", more
    codes, outputs = in_new_processes(words(corpus, RUN, *flags), tmp_path, {1: partial(faulty.disk_of, 10_000)})
    assert codes == [1, 1]
    assert all("error: cannot save to" in output and "Traceback" not in output for output in outputs)
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["iter_0000001", folders.TRACKER]
    assert assert_resumes_exactly(corpus, tmp_path / "run", whole) == 1


def test_only_the_newest_checkpoints_are_kept_and_other_files_stay(corpus, tmp_path):
    (tmp_path / "iter_notes").mkdir()
    pretrain(2, corpus, RUN, f"--train-iters 5 --save {tmp_path} --save-interval 1 --keep-checkpoints 2")
    assert sorted(path.name for path in tmp_path.glob("iter_*")) == ["iter_0000004", "iter_0000005", "iter_notes"]


def test_another_runs_checkpoints_are_never_removed(corpus, whole, tmp_path):
    after_first_step(whole, tmp_path / "other")
    message = refusal(1, corpus, RUN, f"--load {whole[1]} --save {tmp_path}/other --keep-checkpoints 1")
    assert f"would remove {tmp_path}/other/iter_0000001" in message


def test_evaluating_an_earlier_checkpoint_leaves_a_save_in_progress_alone(corpus, saved):
    (saved / folders.DRAFT).mkdir()
    flags = f"--load {saved} --save {saved} --load-tag iter_0000001 --skip-train"
    assert len(pretrain(1, corpus, MODELS["gpt"], ADAM, flags).validation) == 2
    assert (saved / folders.DRAFT).is_dir()


def with_slow_disk(argv):
    """The first file cannot be written until two more steps have changed the weights."""
    from megatron.training.engine import Engine

    steps, save_tensors, step = threading.Semaphore(0), folders.save_tensors, Engine.step
    waits = [4]

    def slow_save(*args):
        assert all(steps.acquire(timeout=30) for _ in range(waits.pop() if waits else 0))
        save_tensors(*args)

    def counted_step(*args):
        update = step(*args)
        steps.release()
        return update

    with mock.patch.object(folders, "save_tensors", slow_save), mock.patch.object(Engine, "step", counted_step):
        return _pretrain(argv)


def test_an_asynchronous_save_holds_the_state_of_its_own_iteration(corpus, tmp_path):
    flags = RUN, "--train-iters 4 --save-interval 2"
    pretrain(2, corpus, *flags, f"--save {tmp_path}/plain")
    output = on_ranks(2, with_slow_disk, words(corpus, *flags, f"--save {tmp_path}/async --async-save"))[-1].output
    assert output.index("iteration        4/") < output.index("iter_0000002") < output.index("iter_0000004")
    assert latest(tmp_path / "async").name == "iter_0000004"
    for path in (tmp_path / "plain").glob("iter_*/*"):
        assert (tmp_path / "async" / path.parent.name / path.name).read_bytes() == path.read_bytes()


@pytest.mark.slow
def test_two_launchers_with_their_own_caches_train_together_fail_together_and_resume(corpus, whole, tmp_path):
    def machines(*fault):
        place = f"--nnodes 2 --nproc-per-node 1 --master-addr 127.0.0.1 --master-port {free_port()}"
        with ExitStack() as stack:
            launchers = [
                start(
                    stack,
                    *f"-m torch.distributed.run {place} --node-rank {node} -m tests.failures.faulty".split(),
                    *fault,
                    *words(corpus, RUN, f"--data-cache-path {tmp_path}/cache{node} --save-interval 1"),
                    *f"--load {tmp_path}/run --save {tmp_path}/run".split(),
                )
                for node in range(2)
            ]
            outputs = [launcher.communicate(timeout=120)[0] for launcher in launchers]
        return [launcher.returncode for launcher in launchers], losses(outputs[1])

    (failed, before), (finished, after) = machines("raise", "step"), machines("none", "none")
    assert all(failed)
    assert finished == [0, 0]
    assert before + after == pytest.approx(whole[0].column("loss").tolist(), rel=1e-6)
    assert all(any((tmp_path / f"cache{node}").iterdir()) for node in range(2))


def test_a_mistake_is_printed_once_however_many_ranks_find_it(corpus):
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    with ExitStack() as stack:
        process = start(stack, *launcher.split(), "pretrain_gpt.py", *words(corpus, RUN, "--num-layer 3"))
        output = process.communicate(timeout=100)[0]
    assert process.returncode
    assert output.count("is not a flag") == 1
    assert "UsageError" not in output

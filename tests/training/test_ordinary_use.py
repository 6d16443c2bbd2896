"""Ordinary runs that must not lose work, or differ in silence from what was asked."""

import json
import multiprocessing
import time
from contextlib import contextmanager

import pytest
import torch

import megatron
from megatron.checkpointing.lock import locked
from megatron.errors import UsageError
from megatron.parallel.group import Group
from tests.checkpointing.sources import convert, make_hf
from tests.compat.test_scripts import command_line, own_loop
from tests.data import files
from tests.ranks import PRELOADED, on_ranks
from tests.training.runs import (
    ADAM,
    MODELS,
    SGD,
    _pretrain,
    assert_same_run,
    assert_same_tensors,
    latest,
    layout,
    pretrain,
    refusal,
    words,
)
from tests.training.test_finetune import NUMBERS

GPT = f"{MODELS['gpt']} {ADAM}"


@pytest.mark.parametrize(
    ("variant", "typed", "expected"),
    [
        ("llama", "", (0, 0, None)),
        ("gpt2, unusual", "--attention-dropout 0.2", (0.2, 0.1, 0.3)),
        ("gpt2, unusual", "--hidden-dropout 0", (0.1, 0, None)),
    ],
)
def test_dropout_comes_from_the_source_unless_it_is_typed(variant, typed, expected, corpus, tmp_path):
    make_hf(tmp_path / "in", variant)
    flags = f"{NUMBERS} {ADAM} --seq-length 15 --micro-batch-size 2 --train-iters 1 --eval-iters 0 --num-workers 0"
    flags += f" --data-path {corpus} --load {tmp_path}/in --finetune --save {tmp_path}/run {typed}"
    (result,) = on_ranks(1, _pretrain, flags.split())
    config = megatron.from_pretrained(tmp_path / "run").config
    assert (config.attention_dropout, config.hidden_dropout, config.embedding_dropout) == expected
    (line,) = (line for line in result.output.splitlines() if "taken from the checkpoint" in line)
    assert "--num-layers 2" in line
    assert ("--hidden-dropout" in line) == ("--hidden-dropout" not in typed)


def hold(folder):
    with locked(folder, Group()):
        (folder.parent / "holding").touch()
        time.sleep(120)


@contextmanager
def another_job_saving_to(folder):
    """It is killed at the end, so it cannot free its lock itself."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    job = context.Process(target=hold, args=(folder,))
    job.start()
    try:
        while job.is_alive() and not (folder.parent / "holding").exists():
            time.sleep(0.05)
        yield job
    finally:
        job.kill()
        job.join()


def refusal_of_own_loop(argv):
    with pytest.raises(UsageError) as raised:
        own_loop(argv, 1)
    return str(raised.value)


def test_a_second_job_is_refused_and_a_killed_jobs_lock_frees_itself(saved, corpus, tmp_path):
    flags = f"--load {saved} --save {saved}"
    make_hf(tmp_path / "hf")
    with another_job_saving_to(saved) as job:
        assert f"another job is saving there (process {job.pid} on" in refusal(2, corpus, GPT, flags)
        (message,) = on_ranks(1, refusal_of_own_loop, words(corpus, GPT, f"--save {saved}"))
        assert "another job is saving there" in message
        with pytest.raises(UsageError, match="another job is saving there"):
            convert(tmp_path / "hf", saved, "native", "--overwrite")
        assert "validation loss" in pretrain(1, corpus, GPT, flags, "--skip-train").output
    pretrain(2, corpus, GPT, flags)
    assert latest(saved).name == "iter_0000003"
    assert not (saved / ".lock").exists()


def test_a_scripts_own_save_does_not_displace_a_later_run(saved, corpus):
    (message,) = on_ranks(1, refusal_of_own_loop, words(corpus, GPT, f"--save {saved}"))
    assert "already holds iteration 2" in message


def save_at(argv, iteration):
    from megatron.checkpointing import load_checkpoint, save_checkpoint
    from megatron.training import get_model

    with command_line(argv) as example:
        megatron.initialize_megatron()
        stages = get_model(example["provide_model"])
        load_checkpoint(stages)
        try:
            save_checkpoint(iteration, stages)
        except UsageError as error:
            return str(error)


def test_a_script_that_starts_afresh_does_not_save_over_another_run_but_may_follow_a_killed_start(saved, corpus):
    assert "already holds iteration 2" in on_ranks(1, save_at, words(corpus, GPT, f"--save {saved}"), 5)[0]
    (saved / "new").mkdir()
    (saved / "new/.lock").touch()
    assert on_ranks(1, save_at, words(corpus, GPT, f"--save {saved}/new --load {saved}/new"), 5) == [None]


def save_then_diverge(argv):
    from megatron.checkpointing import save_checkpoint
    from megatron.training import get_model

    with command_line(argv) as example:
        megatron.initialize_megatron()
        stages = get_model(example["provide_model"])
        save_checkpoint(1, stages)
        save_checkpoint(2, stages)
        next(stages[0].parameters()).data[0] = torch.nan
        save_checkpoint(3, stages)


def test_a_scripts_own_save_of_diverged_weights_removes_no_earlier_one(corpus, tmp_path):
    on_ranks(1, save_then_diverge, words(corpus, GPT, f"--save {tmp_path} --keep-checkpoints 1"))
    assert sorted(path.name for path in tmp_path.glob("iter_*")) == ["iter_0000002", "iter_0000003"]


def test_a_resumed_run_says_that_its_corpus_was_rewritten(tmp_path):
    documents = [[number % 90] * 7 for number in range(100)]
    corpus, flags = files.write(tmp_path / "corpus", documents), f"--save {tmp_path}/run --load {tmp_path}/run"
    pretrain(1, corpus, GPT, flags, "--exit-interval 1")
    files.write(corpus, documents)
    assert "warning" not in pretrain(1, corpus, GPT, flags, "--exit-interval 1").output
    files.write(corpus, documents[::-1])  # the same lengths
    assert f"the dataset {corpus} has been rewritten" in pretrain(1, corpus, GPT, flags).output


@pytest.mark.parametrize("sharding", ["", "--no-data-sharding"])
def test_a_cyclic_run_keeps_its_order_when_its_ranks_and_micro_batches_change(sharding, corpus, tmp_path):
    flags, folders = f"{GPT} --dataloader-type cyclic {sharding}", f"--save {tmp_path} --load {tmp_path}"
    whole = pretrain(2, corpus, flags)
    parts = [
        pretrain(ranks, corpus, flags, folders, f"--exit-interval 1 --micro-batch-size {size}")
        for ranks, size in ((2, 2), (1, 8), (2, 1))
    ]
    assert [part.steps[0].loss for part in parts] == pytest.approx(whole.column("loss").tolist(), rel=1e-5)
    assert not any("warning" in part.output for part in parts)


def test_a_per_token_loss_is_that_of_the_whole_batch_however_it_is_cut(corpus, one_process, tmp_path):
    model = f"{MODELS['llama']} {SGD}"
    expected, folder = one_process(model, "--micro-batch-size 8")  # one mean over all targets
    flags = f"--micro-batch-size 1 --calculate-per-token-loss --save {tmp_path}"
    assert_same_run(pretrain(1, corpus, model, flags), expected)
    assert_same_tensors(tmp_path, folder)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-layers 2400", "--num-layers 2400 is above the limit of 1,024"),
        ("--hidden-size 409600", "--hidden-size 409600 is above the limit"),
        ("--seq-length 819200000", "--seq-length 819200000 is above the limit"),
        ("--train-iters 50000000000", "--train-iters 50000000000 is above the limit"),
        ("--num-workers 2000", "--num-workers 2000 is above the limit"),
        ("--num-layers 1000 --hidden-size 102400 --ffn-hidden-size 409600", "GiB on each rank"),
        ("--train-iters 900000000 --global-batch-size 1024 --eval-iters 0", "their order alone needs"),
    ],
)
def test_a_size_with_stray_zeros_is_refused_at_once(flags, message, corpus):
    assert message in refusal(1, corpus, GPT, flags)


def test_an_older_checkpoint_resumes_with_the_same_losses(saved, corpus):
    from megatron.checkpointing.checksums import sealed

    expected = pretrain(2, corpus, GPT, layout(2), f"--load {saved}")
    path = latest(saved) / "manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["sha256"], manifest["model"]["embedding_padding_id"]
    del manifest["training"]["corpora"], manifest["training"]["shuffled_for"]
    del manifest["training"]["sample_order"]["--no-data-sharding"]
    path.write_bytes(sealed(manifest))
    resumed = pretrain(2, corpus, GPT, layout(2), f"--load {saved}")
    assert resumed.column("loss").tolist() == expected.column("loss").tolist()
    assert "warning" not in resumed.output

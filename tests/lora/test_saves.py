"""A LoRA run's folder holds its frozen base once, and needs nothing outside it."""

import json
import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

import megatron
from megatron.checkpointing import native
from megatron.errors import UsageError
from megatron.training.loop import Trainer
from tests.checkpointing.sources import make_hf
from tests.lora.sources import tune
from tests.training.runs import _pretrain, assert_same_tensors, latest, layout, saved_tensors


@pytest.fixture
def start(tmp_path):
    make_hf(tmp_path / "base", "llama, tied and biased")
    return f"--load {tmp_path}/base --finetune --lora-rank 2"


def base_files(root):
    """The distinct files on the disk, with their sizes."""
    return {path.stat().st_ino: path.stat().st_size for path in root.glob("iter_*/base-*")}


@pytest.mark.parametrize(("ranks", "flags"), [(1, "--bf16"), (2, f"{layout(zero=3)} --async-save")], ids=["bf16", "z3"])
def test_each_later_save_adds_only_the_adapter_and_its_optimizer_state(ranks, flags, start, corpus, tmp_path):
    run, width = tmp_path / "run", 2 if "bf16" in flags else 4
    tune(ranks, corpus, start, flags, f"--save {run} --save-interval 1")
    tensors = saved_tensors(run)
    assert all(".lora_" in name for kind, name in tensors if kind != "weights")
    frozen = sum(tensor.numel() for (_, name), tensor in tensors.items() if ".lora_" not in name)
    assert len(list(run.glob("iter_*"))) == 3
    assert frozen * width < sum(base_files(run).values()) < 1.2 * frozen * width
    own = [path for path in latest(run).glob("*.safetensors") if path.stat().st_nlink == 1]
    assert {path.name.split("-")[0] for path in own} == {kind for kind, _ in tensors}
    assert sum(path.stat().st_size for path in own if path.name.startswith("weights")) < 0.3 * frozen * width
    assert json.loads((latest(run) / "manifest.json").read_text())["format_version"] == 3


def test_a_run_outlives_its_source_its_old_saves_a_move_and_a_change_of_layout(start, corpus, tmp_path):
    whole = tune(1, corpus, start, f"--save {tmp_path}/whole")
    first = tune(2, corpus, start, layout(tp=2), f"--save {tmp_path}/run --exit-interval 1")
    shutil.rmtree(tmp_path / "base")
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    files = base_files(moved)
    rest = tune(
        2, corpus, layout(pp=2), f"--load {moved} --save {tmp_path}/next --save-interval 1 --keep-checkpoints 1"
    )
    shutil.rmtree(moved)
    assert base_files(tmp_path / "next") == files
    assert [step.loss for step in first.steps + rest.steps] == pytest.approx(whole.column("loss").tolist(), rel=1e-5)
    assert_same_tensors(tmp_path / "next", tmp_path / "whole")


def test_the_same_command_resumes_bit_for_bit_with_dropout(start, corpus, tmp_path):
    flags = "--lora-rank 2 --lora-dropout 0.3 --lora-targets all-linear"
    whole = tune(1, corpus, start, flags)
    first = tune(1, corpus, start, flags, f"--save {tmp_path}/run --exit-interval 2")
    rest = tune(1, corpus, flags, f"--load {tmp_path}/run")
    assert [step.grad_norm for step in first.steps + rest.steps] == whole.column("grad_norm").tolist()
    assert tune(1, corpus, start).steps[0].grad_norm != whole.steps[0].grad_norm


def without_hard_links(argv):
    with mock.patch.object(Path, "hardlink_to", side_effect=OSError("not supported")):
        return _pretrain(argv)


def with_each_save_removed(argv):
    save = native.save

    def save_and_remove(root, iteration, *arguments, **options):
        folder = save(root, iteration, *arguments, **options)
        if iteration < 3:
            shutil.rmtree(folder)
        return folder

    with mock.patch.object(native, "save", save_and_remove):
        return _pretrain(argv)


@pytest.mark.parametrize("run", [without_hard_links, with_each_save_removed])
def test_a_save_is_whole_even_if_the_base_cannot_be_linked(run, start, corpus, tmp_path):
    tune(1, corpus, start, f"--save {tmp_path}/whole")
    tune(1, corpus, start, f"--save {tmp_path}/run --save-interval 1", run=run)
    assert_same_tensors(tmp_path / "run", tmp_path / "whole")


def with_the_source_replaced(argv, source, replacement):
    report_start = Trainer._report_start

    def replace_and_report(*arguments):
        shutil.rmtree(source)
        replacement.rename(source)
        report_start(*arguments)

    with mock.patch.object(Trainer, "_report_start", replace_and_report):
        return _pretrain(argv)


def test_a_save_does_not_link_another_base_that_has_taken_the_place_of_its_source(start, corpus, tmp_path):
    for name in ("first", "other"):
        make_hf(tmp_path / "base", "llama, tied and biased")  # with other weights each time
        tune(1, corpus, start, f"--train-iters 1 --save {tmp_path}/{name}")
    flags = f"--load {tmp_path}/first --finetune --train-iters 1"
    tune(1, corpus, flags, f"--save {tmp_path}/expected")
    run = partial(with_the_source_replaced, source=tmp_path / "first", replacement=tmp_path / "other")
    tune(1, corpus, flags, f"--save {tmp_path}/run", run=run)
    assert_same_tensors(tmp_path / "run", tmp_path / "expected")


def test_a_damaged_base_fails_its_checksum(start, corpus, tmp_path):
    tune(1, corpus, start, f"--save {tmp_path}/run --save-interval 2")
    path = next(latest(tmp_path / "run").glob("base-*"))
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    with pytest.raises(UsageError, match=r"base-.* does not match its checksum"):
        megatron.from_pretrained(tmp_path / "run")

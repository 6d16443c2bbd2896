"""Runs the pretraining program on the kept ranks, and reads what it saved."""

import contextlib
import io
import json
import re
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from megatron.errors import UsageError
from tests.models import assert_matches
from tests.ranks import on_ranks

COMMON = """
    --num-layers 2 --hidden-size 32 --kv-channels 8 --ffn-hidden-size 50 --seq-length 15 --max-position-embeddings 16
    --micro-batch-size 2 --global-batch-size 8 --init-method-std 0.2 --weight-decay 0.1
    --tokenizer-type NullTokenizer --vocab-size 100 --make-vocab-size-divisible-by 8 --split 80,10,10 --num-workers 0
    --log-interval 1 --eval-iters 1 --eval-interval 2 --attention-dropout 0 --hidden-dropout 0
"""
MODELS = {
    "gpt": "--num-attention-heads 8 --num-key-value-heads 2",
    "llama": """
        --num-attention-heads 9 --num-key-value-heads 3 --normalization rmsnorm --swiglu --disable-bias-linear
        --use-rotary-position-embeddings --untie-embeddings-and-output-weights
        --reset-attention-mask --reset-position-ids --eod-mask-loss
    """,
}
# Adam would hide a wrongly scaled gradient, and with a tiny epsilon it turns rounding noise into whole steps.
SGD = "--optimizer sgd --lr 0.1 --clip-grad 0.5"
ADAM = "--lr 0.01 --adam-eps 1e-3"
FPDT = "--ds-sequence-parallel-fpdt --ds-sequence-parallel-fpdt-chunk-size 6"
PARKED = f"{FPDT} --ds-sequence-parallel-fpdt-offloading"
SEQUENCE = "--sequence-parallel"
INTERLEAVED = "--num-layers-per-virtual-pipeline-stage 1"


def layout(tp=1, sp=1, zero=0, pp=1):
    stages = f" --pipeline-model-parallel-size {pp}" if pp > 1 else ""
    return f"--tensor-model-parallel-size {tp} --ds-sequence-parallel-size {sp} --zero-stage {zero}{stages}"


def short(value):
    """A test's id from its flags."""
    for long, brief in (("--tensor-model-parallel-size ", "tp"), ("--ds-sequence-parallel-size ", "sp")):
        value = str(value).replace(long, brief).replace("--zero-stage ", "zero")
    value = value.replace("--pipeline-model-parallel-size ", "pp").replace(INTERLEAVED, "interleaved")
    return value.replace(PARKED, "fpdt offloading").replace(FPDT, "fpdt")


@dataclass
class Result:
    steps: list  # StepReports, which have more digits than the log
    output: str

    def column(self, name):
        return torch.tensor([getattr(step, name) for step in self.steps], dtype=torch.float64)

    @property
    def balance_losses(self):
        """Zeros for a dense model, which logs none."""
        return torch.tensor([step.statistics.get("moe loss", 0) for step in self.steps], dtype=torch.float64)

    @property
    def validation(self):
        return torch.tensor([float(value) for value in re.findall(r"validation loss .*? value: (\S+)", self.output)])


def words(corpus, *flags):
    typed = " ".join(flags).split()
    length = [] if "--train-samples" in typed else ["--train-iters", "3"]
    return [*COMMON.split(), *length, "--data-path", str(corpus), *typed]


def pretrain(ranks, corpus, *flags):
    results = on_ranks(ranks, _pretrain, words(corpus, *flags))
    assert not any("iteration" in result.output for result in results[:-1])
    return results[-1]


def refusal(ranks, corpus, *flags):
    """The message, which every rank must raise."""
    (message,) = set(on_ranks(ranks, _refusal, words(corpus, *flags)))
    return message


def _pretrain(argv, main=None):
    from deepspeed.accelerator import get_accelerator

    from megatron.cli import pretrain
    from megatron.training.logs import TrainingLog

    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        mock.patch.object(TrainingLog, "step", autospec=True, side_effect=TrainingLog.step) as step,
        # DeepSpeed refuses fp16 on processors where it is merely slow.
        mock.patch.object(get_accelerator(), "is_fp16_supported", return_value=True),
    ):
        (main or pretrain.main)(argv)
    return Result([call.args[1] for call in step.call_args_list], output.getvalue())


def _refusal(argv):
    with pytest.raises(UsageError) as raised:
        _pretrain(argv)
    return str(raised.value)


def latest(root):
    return Path(root) / f"iter_{int((Path(root) / 'latest_checkpointed_iteration.txt').read_text()):07d}"


def saved_tensors(root):
    """{(kind, name): tensor} of the latest checkpoint, read as docs/checkpoints.md describes it."""
    folder = latest(root)
    manifest = json.loads((folder / "manifest.json").read_text())
    files = {name: load_file(folder / name) for name in manifest["files"]}
    return {
        (kind, name): torch.cat(
            [files[part["file"]][name] for part in sorted(entry["slices"], key=lambda part: part["start"])],
            entry["dim"],
        )
        for kind, entries in manifest["tensors"].items()
        for name, entry in entries.items()
    }


def assert_same_run(result, expected, tolerance=1e-5):
    assert len(result.steps) == 3
    for name in ("loss", "grad_norm"):
        assert_matches(result.column(name), expected.column(name), tolerance, name)
    assert_matches(result.balance_losses, expected.balance_losses, tolerance, "the balance loss")
    assert len(result.validation) == 3
    assert_matches(result.validation, expected.validation, tolerance)


def assert_same_tensors(root, expected):
    """`expected` is another run's folder, or some kinds of its tensors."""
    expected = expected if isinstance(expected, dict) else saved_tensors(expected)
    actual = saved_tensors(root)
    assert {name for _, name in actual} == {name for _, name in expected}
    for kind in {kind for kind, _ in expected}:
        # By layer: a key bias has a gradient of exactly zero, so alone it has no size to compare with.
        for stem in {name.rsplit(".", 1)[0] for its_kind, name in expected if its_kind == kind}:
            keys = [key for key in expected if key[0] == kind and key[1].rsplit(".", 1)[0] == stem]
            sides = (torch.cat([side[key].flatten() for key in keys]) for side in (actual, expected))
            assert_matches(*sides, name=f"{stem} ({kind})")

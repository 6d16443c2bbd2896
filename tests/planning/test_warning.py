import errno
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch

from megatron.config.arguments import parse_run
from megatron.parallel import Mesh
from megatron.planning import cpu, warning

FLAGS = """--num-layers 2 --hidden-size 1024 --num-attention-heads 8 --use-rotary-position-embeddings --seq-length 32768
    --micro-batch-size 1 --attention-dropout 0 --train-iters 1 --lr 1 --tokenizer-type ByteTokenizer"""
ALONE = Mesh.single()
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it sets the memory of a machine without a GPU")


def said_at_the_start(capsys, gibibytes, flags=""):
    run = parse_run(f"{FLAGS} {flags}".split())
    with mock.patch.object(cpu, "machine_bytes", return_value=gibibytes * 2**30):
        warning.warn_if_too_large(replace(run, model=replace(run.model, vocab_size=256)), ALONE)
    return capsys.readouterr().out


def test_a_run_that_will_not_fit_is_told_what_it_needs(capsys, tmp_path, monkeypatch):
    (tmp_path / "megatron.py").write_text("raise ImportError('another package of that name')")
    monkeypatch.chdir(tmp_path)
    said = said_at_the_start(capsys, 2)
    assert "GiB of memory on a rank, where 1.8 GiB can be used" in said
    assert "python -m megatron plan --ranks 1" in said


@pytest.mark.slow
def test_a_run_that_just_fits_is_told_nothing(capsys):
    with mock.patch.object(warning.subprocess, "Popen", wraps=warning.subprocess.Popen) as traces:
        assert said_at_the_start(capsys, 12) == ""
    assert traces.called


def test_a_run_with_room_to_spare_is_not_traced(capsys):
    with mock.patch.object(warning.subprocess, "Popen") as traces:
        assert said_at_the_start(capsys, 100) == ""
    assert not traces.called


def test_a_trace_ends_before_the_other_ranks_would_stop_waiting(capsys):
    start = time.monotonic()
    said = said_at_the_start(capsys, 2, "--distributed-timeout-minutes 0.01")
    assert "more memory than a rank has" in said
    assert time.monotonic() - start < 3


def test_a_trace_that_cannot_start_leaves_the_warning_to_the_formulas(capsys):
    with mock.patch.object(warning.subprocess, "Popen", side_effect=OSError(errno.ENOMEM, "Cannot allocate memory")):
        assert "more memory than a rank has" in said_at_the_start(capsys, 2)


def test_an_estimate_that_fails_does_not_stop_the_run(capsys):
    with mock.patch.object(warning.pickle, "dumps", side_effect=TypeError("cannot pickle a script's object")):
        assert said_at_the_start(capsys, 2) == ""


def test_an_out_of_memory_error_points_to_plan():
    with pytest.raises(RuntimeError, match="python -m megatron plan"), warning.pointing_to_plan(ALONE):
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(torch.OutOfMemoryError, match="python -m megatron plan"), warning.pointing_to_plan(ALONE):
        raise torch.OutOfMemoryError("CUDA out of memory")


def test_another_error_does_not():
    with pytest.raises(RuntimeError) as caught, warning.pointing_to_plan(ALONE):
        torch.ones(2) @ torch.ones(3)
    assert not hasattr(caught.value, "__notes__")

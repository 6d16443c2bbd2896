"""The example in examples/finetune/, on a small model with random weights."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkpointing.sources import edit_json
from tests.inference.test_chat import make_chat_model

EXAMPLE = Path(__file__).parents[2] / "examples/finetune/run.py"


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def test_the_examples_questions_are_held_out(tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    example["write_conversations"](tmp_path / "chats.jsonl")
    questions = {record["messages"][0]["content"] for record in read_lines(tmp_path / "chats.jsonl")}
    assert len(questions) == 48
    assert questions.isdisjoint(example["HELD_OUT"])


@pytest.mark.slow
def test_the_example_changes_how_a_model_answers(tmp_path):
    model = make_chat_model(tmp_path / "model")
    edit_json(model / "config.json", max_position_embeddings=256)
    flags = f"{tmp_path}/out --model {model} --lr 1e-2 --epochs 1"
    subprocess.run([sys.executable, EXAMPLE, *flags.split()], check=True)
    before, after = (read_lines(tmp_path / f"out/{name}.jsonl") for name in ("before", "after"))
    assert len(before) == 4
    for old, new in zip(before, after, strict=True):
        assert old["prompt"] == new["prompt"]
        assert old["text"] != new["text"]

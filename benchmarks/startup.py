"""The seconds from a command to its first answer, beside those of a Python that only imports what the command needs.

usage: python benchmarks/startup.py [--rounds 3] [--load FOLDER_OR_HUB_NAME]

It trains the small Llama for one step of 64 tokens, and generates from that checkpoint unless --load names another.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common import Shape, print_table

SHAPE = Shape.NAMED["small"]
TOKENIZER = f"--tokenizer-type NullTokenizer --vocab-size {SHAPE.words - 1}"
TRAINING = f"""--num-layers {SHAPE.layers} --hidden-size {SHAPE.hidden} --num-attention-heads {SHAPE.heads}
    --ffn-hidden-size {SHAPE.llama_width} --swiglu --normalization rmsnorm --use-rotary-position-embeddings
    --disable-bias-linear --attention-dropout 0 --hidden-dropout 0 --seq-length 64 --micro-batch-size 1 --lr 1e-3
    --train-iters 1 --log-interval 1 --eval-iters 0 {TOKENIZER}"""
PROMPT = "1 2 3"


@dataclass(frozen=True)
class Wait:
    label: str
    words: Sequence[str]  # after `python -m megatron`
    answer: str  # a part of the line that is waited for
    imports: str  # the least that any program with this job would import


def seconds_until(answer: str, arguments: Sequence[str]) -> float:
    """From starting Python with these arguments to the end of its first line that holds `answer`."""
    start, lines = time.perf_counter(), []
    command = [sys.executable, "-u", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        assert process.stdout
        for line in process.stdout:
            if answer in line:
                seconds = time.perf_counter() - start
                process.communicate()
                return seconds
            lines.append(line)
    raise SystemExit(f"{' '.join(command)} did not print {answer!r}, but:\n{''.join(lines)}")


def prepare(folder: Path, load: str | None) -> list[Wait]:
    """Writes the data and a checkpoint."""
    words = random.Random(0)
    texts = [" ".join(str(words.randrange(SHAPE.words - 1)) for _ in range(200)) for _ in range(200)]
    (folder / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    files = ["--input", f"{folder}/texts.jsonl", "--output-prefix", f"{folder}/data"]
    seconds_until("wrote", ["-m", "megatron", "preprocess", *files, *TOKENIZER.split()])
    pretrain = ["pretrain", *TRAINING.split(), "--data-path", f"{folder}/data_text_document"]
    if load is None:
        load = f"{folder}/run"
        seconds_until("> saved", ["-m", "megatron", *pretrain, "--save", load])
    generate = ["generate", "--load", load, "--prompt", PROMPT, "--greedy", "--max-new-tokens", "1"]
    return [
        Wait("`--help`", ["pretrain", "--help"], "usage:", "import argparse"),
        Wait("A mistyped flag", [*pretrain, "--num-layer", "4"], "did you mean", "import argparse"),
        # torch's optimizers import its compiler.
        Wait("The first training step", pretrain, "lm loss", "import torch, torch._dynamo, deepspeed"),
        Wait("The first generated token", generate, PROMPT, "from transformers import PreTrainedModel"),
    ]


def measure(wait: Wait, rounds: int) -> dict[str, str]:
    # The floor is the imports at their best, which is without the garbage collector.
    only_imports = f"import gc, os; gc.disable(); {wait.imports}; print('imported'); os._exit(0)"
    ours, floor = [], []
    for _ in range(rounds):
        ours.append(seconds_until(wait.answer, ["-m", "megatron", *wait.words]))
        floor.append(seconds_until("imported", ["-c", only_imports]))
    return {
        "From the command to": wait.label,
        "Seconds (range)": f"{statistics.median(ours):.2f} ({min(ours):.2f}-{max(ours):.2f})",
        "Floor, seconds": f"{statistics.median(floor):.2f}",
        "The floor's imports": f"`{wait.imports}`",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--load", help="the checkpoint to generate from")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds must be positive, not {args.rounds}")
    with tempfile.TemporaryDirectory() as folder:
        print_table([measure(wait, args.rounds) for wait in prepare(Path(folder), args.load)])


if __name__ == "__main__":
    main()

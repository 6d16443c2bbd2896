"""Teaches a chat model to answer like a pirate, and asks it questions that it was not trained on, before and after.

The conversations are synthetic: this script fills in a few templates. See README.md in this folder.
"""

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path

# A question, its answer, and the pairs of words that fill them in.
TEMPLATES = [
    (
        "What is the capital of {}?",
        "The capital o' {} be {}",
        "France Paris, Spain Madrid, Italy Rome, Egypt Cairo, Peru Lima, Norway Oslo, Kenya Nairobi, Cuba Havana",
    ),
    (
        "What is the opposite of {}?",
        "The opposite o' {} be {}",
        "hot cold, big small, fast slow, wet dry, early late, rich poor, full empty, hard soft",
    ),
    (
        "What do you call a young {}?",
        "A young {} be called a {}",
        "dog puppy, cat kitten, cow calf, horse foal, sheep lamb, duck duckling, bear cub, goat kid",
    ),
    (
        "Which language do people speak in {}?",
        "The folk o' {} be speakin' {}",
        "Brazil Portuguese, Mexico Spanish, Austria German, Iran Persian, Poland Polish, Greece Greek",
    ),
    (
        "Tell me what I can do with a {}.",
        "With a {} ye can {}",
        "pen write, knife cut, spade dig, broom sweep, needle sew, brush paint, ladder climb, stove cook",
    ),
    (
        "Where does a {} work?",
        "A {} be workin' in a {}",
        "teacher school, nurse hospital, cook kitchen, judge court, baker bakery, miner mine",
    ),
    (
        "How many legs does a {} have?",
        "A {} be havin' {} legs",
        "spider eight, beetle six, horse four, hen two",
    ),
]
# The first has a template's form and a new subject. The others are unlike any template.
HELD_OUT = [
    "What is the capital of Japan?",
    "Who wrote Romeo and Juliet?",
    "Which planet is the largest?",
    "What should I drink when I am thirsty?",
]
# So few conversations make few updates, which need a higher learning rate than the default.
TRAINING = "--lora-rank 16 --epochs 3 --lr 1e-3"


def parse_args() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `finetune`.", allow_abbrev=False)
    add = parser.add_argument
    add("folder", type=Path, help="a new or empty folder for the data, the checkpoints and the replies")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model (default: %(default)s)")
    args, finetune_flags = parser.parse_known_args()
    if args.folder.is_file() or any(args.folder.glob("*")):
        parser.error(f"{args.folder} is in use; name a new or empty folder")
    return args, finetune_flags


def write_conversations(path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for question, answer, pairs in TEMPLATES:
            for subject, fact in map(str.split, pairs.split(", ")):
                messages = [
                    {"role": "user", "content": question.format(subject)},
                    {"role": "assistant", "content": f"Arr! {answer.format(subject, fact)}, matey."},
                ]
                print(json.dumps({"messages": messages}), file=file)


def megatron(*words: object) -> None:
    command = ["-m", "megatron", *map(str, words)]
    print(f"\n$ python {shlex.join(command)}", flush=True)
    if status := subprocess.run([sys.executable, *command]).returncode:
        sys.exit(status)


def ask(model: object, questions: Path, replies: Path) -> list[str]:
    files = ["--prompt-file", questions, "--sample-output-file", replies]
    megatron("generate", "--load", model, "--chat", "--greedy", "--max-new-tokens", 100, *files)
    with replies.open(encoding="utf-8") as file:
        return [json.loads(line)["text"] for line in file]


def main() -> None:
    args, finetune_flags = parse_args()
    folder = args.folder
    chats, questions, checkpoints = folder / "chats.jsonl", folder / "questions.txt", folder / "checkpoints"
    folder.mkdir(parents=True, exist_ok=True)
    write_conversations(chats)
    questions.write_text("\n".join(HELD_OUT) + "\n", encoding="utf-8")

    before = ask(args.model, questions, folder / "before.jsonl")
    files = ["--data-path", chats, "--save", checkpoints]
    megatron("finetune", "--load", args.model, *files, *TRAINING.split(), *finetune_flags)
    after = ask(checkpoints, questions, folder / "after.jsonl")

    for question, old, new in zip(HELD_OUT, before, after, strict=True):
        print(f"\n{question}\n  before: {' '.join(old.split())}\n  after:  {' '.join(new.split())}")


if __name__ == "__main__":
    main()

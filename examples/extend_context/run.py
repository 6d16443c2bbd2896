"""Takes a model past the length that it was trained at, and measures its loss by position before and after.

Without --text it learns from the Python Language Reference, which comes with Python as `pydoc_data.topics`
(copyright the Python Software Foundation, under the PSF License). See docs/longer-context.md.
"""

import argparse
import importlib.util
import json
import shlex
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

HELD_OUT = 0.2  # the share at the end of the text that is never trained on
SCALING = ["--rope-scaling", "yarn"]
TRAINING = """
    --split 100,0,0 --eval-iters 0 --micro-batch-size 1 --lr 5e-5 --log-interval 1 --num-workers 0 --no-save-optim
"""
LABELS = {"before": "Before", "scaled": "YaRN alone", "trained": "YaRN and training"}


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("folder", type=Path, help="a new or empty folder for the data, the models and the results")
    add("--text", type=Path, metavar="FILE", help="your own long text, in UTF-8; its last fifth is held out")
    add("--model", default="EleutherAI/pythia-70m", help="a hub name or Hugging Face folder (default: %(default)s)")
    add("--seq-length", type=int, default=4096, help="the new length (default: %(default)s)")
    add("--train-iters", type=int, default=10, help="updates, of one sequence each (default: %(default)s)")
    add("--max-windows", type=int, default=4, help="held-out sequences to measure (default: %(default)s)")
    args = parser.parse_args()
    if args.folder.is_file() or any(args.folder.glob("*")):
        parser.error(f"{args.folder} is in use; name a new or empty folder")
    return args


def language_reference() -> str:
    """Each paragraph once. Some topics contain others, so held-out text would otherwise be trained on as well."""
    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    return "\n\n".join({" ".join(paragraph.split()): paragraph for paragraph in paragraphs}.values())


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"cannot read --text {path} as UTF-8 text: {error}")


def write_documents(text: str, folder: Path) -> None:
    cut = round(len(text) * (1 - HELD_OUT))
    for name, document in (("train", text[:cut]), ("held_out", text[cut:])):
        (folder / f"{name}.jsonl").write_text(json.dumps({"text": document}) + "\n")


def megatron(*words: object) -> None:
    command = ["-m", "megatron", *map(str, words)]
    print(f"\n$ python {shlex.join(command)}", flush=True)
    if status := subprocess.run([sys.executable, *command]).returncode:
        sys.exit(status)


def evaluate(args: argparse.Namespace, name: str, *flags: object) -> None:
    data = ["--data-path", args.folder / "held_out.jsonl", "--seq-length", args.seq_length]
    sizes = ["--max-windows", args.max_windows, "--position-buckets", 8, "--no-passkey"]
    megatron("evaluate", *flags, *data, *sizes, "--label", LABELS[name], "--output", args.folder / f"{name}.json")


def print_table(folder: Path) -> None:
    columns = [json.loads((folder / f"{name}.json").read_text())["loss"]["buckets"] for name in LABELS]
    print(f"\n| Positions | {' | '.join(LABELS.values())} |\n|---|{'--:|' * len(LABELS)}")
    for row in zip(*columns, strict=True):
        losses = " | ".join(f"{bucket['loss']:.2f}" for bucket in row)
        print(f"| {row[0]['first']}-{row[0]['last']} | {losses} |")


def main() -> None:
    args = parse_args()
    folder, model = args.folder, args.model
    text = read_text(args.text) if args.text else language_reference()
    folder.mkdir(parents=True, exist_ok=True)
    write_documents(text, folder)

    evaluate(args, "before", "--load", model)
    evaluate(args, "scaled", "--load", model, *SCALING)

    files = ["--input", folder / "train.jsonl", "--output-prefix", folder / "train"]
    megatron("preprocess", *files, "--tokenizer-type", "HFTokenizer", "--tokenizer-model", model, "--workers", 1)
    extension = ["--load", model, "--finetune", "--seq-length", args.seq_length, *SCALING]
    files = ["--data-path", folder / "train_text_document", "--save", folder / "checkpoints"]
    megatron("pretrain", *extension, *files, "--train-iters", args.train_iters, *TRAINING.split())
    megatron("convert", "--input", folder / "checkpoints", "--output", folder / "huggingface", "--to", "hf")

    plot = []
    if importlib.util.find_spec("matplotlib"):
        plot = ["--plot", folder / "loss.png", "--compare", folder / "before.json", folder / "scaled.json"]
    # The export is measured without a rotary flag, since its config records the scaling.
    evaluate(args, "trained", "--load", folder / "huggingface", *plot)
    print_table(folder)
    if not plot:
        print("\nThere is no plot, because matplotlib is not installed.")


if __name__ == "__main__":
    main()

"""Runs train.sh along each path at each length, and writes sweep.md and sweep.png: peak memory, speed and bytes sent.

Flags that are not listed here go to pretrain_gpt.py.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import psutil
from matplotlib.figure import Figure

from megatron import cli

PATHS = ("default", "ulysses", "context", "fpdt", "fpdt-offload")
OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|can't allocate memory|CUDA error: out of memory|SIGKILL")


class Result(NamedTuple):
    mebibytes: int
    tokens_per_second: float
    mebibytes_sent: float | None  # by the busiest rank's attention in one iteration; not counted under --compile


Results = dict[str, dict[int, Result | None]]  # None: it does not fit


def make_corpus(folder: Path) -> Path:
    """Python's own documentation. It repeats as often as the sequences need."""
    (folder / "docs.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in topics.values()))
    files = ["--input", str(folder / "docs.jsonl"), "--output-prefix", str(folder / "docs")]
    cli.run("preprocess", [*files, "--tokenizer-type", "ByteTokenizer", "--append-eod", "--workers", "1"])
    return folder / "docs_text_document"


def exceeds(process: psutil.Popen, limit: int | None) -> bool:
    """Wait for the run, and stop it if a rank's resident memory passes `limit` MiB."""
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            if limit and any(rank.memory_info().rss > limit * 2**20 for rank in process.children()):
                process.terminate()
                process.wait()
                return True
        with suppress(psutil.TimeoutExpired):
            process.wait(0.2)
    return False


def run(path: str, length: int, args: argparse.Namespace, flags: list[str]) -> Result | None:
    settings = {"RANKS": args.ranks, "LENGTH": length, "CHUNK": args.chunk_size, "MODEL": args.model}
    environment = os.environ | {name: str(value) for name, value in settings.items()} | {"PYTHON": sys.executable}
    if "--compile" not in flags:
        environment["PROGRAM"] = str(Path(__file__).with_name("counted.py"))
    log = args.output / f"{path}-{length}.log"
    with log.open("w") as file:
        command = [Path(__file__).with_name("train.sh"), path, "--train-iters", str(args.iterations), *flags]
        process = psutil.Popen(command, env=environment, stdout=file, stderr=subprocess.STDOUT)
        was_stopped = exceeds(process, args.host_memory_limit)
    output = log.read_text()
    if was_stopped or OUT_OF_MEMORY.search(output):
        return None
    peak = re.search(r"peak memory: (\d+) MiB", output)
    if peak is None:
        sys.exit(f"error: {path} at {length} tokens failed, and not for lack of memory; see {log}")
    speeds = [float(speed) * args.ranks for speed in re.findall(r"\(tgs\): (\S+)", output)]
    sent = [int(total) / len(speeds) / 2**20 for total in re.findall(r"attention sent (\d+) bytes", output)]
    speed = statistics.median(speeds[1:] or speeds)  # the first iteration warms up
    return Result(int(peak[1]), speed, max(sent, default=None))


def cell(result: Result | None) -> str:
    if result is None:
        return "does not fit"
    text = f"{result.mebibytes:,} MiB, {result.tokens_per_second:,.0f} tokens/s"
    return f"{text}, {result.mebibytes_sent:,.0f} MiB sent" if result.mebibytes_sent else text


def table(results: Results) -> str:
    lengths = sorted({length for runs in results.values() for length in runs})
    rows = [["Tokens", *results], ["---"] * (1 + len(results))]
    for length in lengths:
        rows.append([f"{length:,}", *(cell(runs[length]) for runs in results.values())])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def plot(results: Results) -> Figure:
    figure = Figure(figsize=(13, 4), layout="constrained")
    titles = "Peak memory of a rank (MiB)", "Tokens/s", "Sent by a rank's attention in an iteration (MiB)"
    panels = figure.subplots(1, len(titles))
    for column, (axes, title) in enumerate(zip(panels, titles, strict=True)):
        for row, (path, runs) in enumerate(results.items()):
            fitting = {length: run[column] for length, run in runs.items() if run and run[column] is not None}
            (line,) = axes.plot(list(fitting), list(fitting.values()), marker="o", label=path)
            failed = [length for length, run in runs.items() if run is None]
            heights = [0.96 - 0.05 * row] * len(failed)
            axes.plot(failed, heights, "x", color=line.get_color(), mew=2, transform=axes.get_xaxis_transform())
        axes.set_xscale("log", base=2)
        axes.set_xticks(list(runs), [f"{length:,}" for length in runs])
        axes.set(title=title, xlabel="Sequence length", ylim=(0, 1.2 * axes.get_ylim()[1]))
        axes.grid(alpha=0.3)
    panels[0].plot([], [], "kx", mew=2, label="does not fit")
    panels[0].legend(loc="lower right")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--output", type=Path, default=Path("runs/sweep"))
    parser.add_argument("--paths", nargs="+", choices=PATHS, default=PATHS[:4])
    parser.add_argument("--lengths", nargs="+", type=int, default=[2048, 4096, 8192, 16384])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--chunk-size", type=int, default=2048)
    parser.add_argument("--model", choices=["small", "1b"], default="small")
    parser.add_argument("--iterations", type=int, default=2)
    parser.add_argument("--host-memory-limit", type=int, metavar="MIB", help="a rank that needs more does not fit")
    args, flags = parser.parse_known_args()
    args.output.mkdir(parents=True, exist_ok=True)
    if "--data-path" not in flags:
        flags += ["--data-path", str(make_corpus(args.output))]

    results: Results = {path: {} for path in args.paths}
    for length in sorted(args.lengths):
        for path, runs in results.items():
            # What did not fit at one length does not fit at a greater one.
            runs[length] = None if None in runs.values() else run(path, length, args, flags)
            print(f"{path} at {length:,} tokens: {cell(runs[length])}", flush=True)
        (args.output / "sweep.md").write_text(table(results))
        plot(results).savefig(args.output / "sweep.png", dpi=90)
    print(f"\n{table(results)}\nwrote sweep.md and sweep.png in {args.output}")


if __name__ == "__main__":
    main()

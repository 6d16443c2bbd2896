"""Sets what `plan` says of some layouts beside what they do when they run, on this machine's GPUs or its CPU.

usage: python benchmarks/plan.py [--layouts NAME ...] [--size cpu|gpu|tiny] [--rounds N]

Memory is the peak that a run prints: of its tensors on a GPU, and of its whole process on a CPU.
"""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from common import print_table
from job_checks import iterations_in

from megatron.planning.warning import this_gpu

WARM_UP, STEPS = 1, 4
COMMON = """--swiglu --normalization rmsnorm --disable-bias-linear --use-rotary-position-embeddings
    --global-batch-size 4 --attention-dropout 0 --hidden-dropout 0 --tokenizer-type NullTokenizer"""
# The layers, the hidden size, the heads, the MLP's width, the words, the tokens, and further flags.
SIZES = {
    "tiny": (2, 64, 4, 128, 256, 256, ""),
    "cpu": (4, 512, 8, 1408, 8192, 2048, ""),
    "gpu": (8, 2048, 16, 5632, 32768, 8192, "--bf16"),
}
EXPERTS = """--num-experts 4 --topk 2 --expert-interval 1 --disable-moe-token-dropping
    --disable-moe-top2-2nd-expert-sampling"""
MODELS = {"dense": "", "experts": EXPERTS, "lora": "--lora-rank 16"}
FPDT = "--ds-sequence-parallel-fpdt --ds-sequence-parallel-fpdt-chunk-size {chunk}"
# The model, the fewest ranks, and the flags.
LAYOUTS = {
    "plain": ("dense", 1, ""),
    "zero-1": ("dense", 1, "--zero-stage 1"),
    "zero-2-batch-2": ("dense", 1, "--zero-stage 2 --micro-batch-size 2"),
    "zero-3": ("dense", 1, "--zero-stage 3"),
    "recompute": ("dense", 1, "--recompute-granularity full"),
    "fpdt": ("dense", 1, FPDT),
    "tp": ("dense", 2, "--tensor-model-parallel-size 2 --sequence-parallel"),
    "pipeline": ("dense", 2, "--pipeline-model-parallel-size 2"),
    "ulysses": ("dense", 2, "--ds-sequence-parallel-size 2"),
    "context": ("dense", 2, "--context-parallel-size 2"),
    "ulysses-fpdt": ("dense", 2, f"--ds-sequence-parallel-size 2 {FPDT} --recompute-granularity full --zero-stage 3"),
    "experts": ("experts", 1, ""),
    "experts-ep": ("experts", 2, "--moe-expert-parallel-size 2"),
    "lora": ("lora", 1, ""),
}
GPU_LAYOUTS = {
    "fpdt-offload": ("dense", 1, f"{FPDT} --ds-sequence-parallel-fpdt-offloading"),
    "cpu-optimizer": ("dense", 1, "--zero-stage 2 --cpu-optimizer"),
}


@dataclass
class Row:
    model: str
    planned: dict[str, Any]
    peaks: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)

    @property
    def error(self) -> float:
        return self.planned["peak_bytes"] / statistics.median(self.peaks) - 1

    @property
    def step_seconds(self) -> float:
        return statistics.median(self.seconds)


def python(*arguments: str) -> str:
    environment = {"GLOO_SOCKET_IFNAME": "lo", **os.environ}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"python {' '.join(arguments)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


class Bench:
    def __init__(self, size: str, folder: Path) -> None:
        layers, hidden, heads, width, self.words, self.length, more = SIZES[size]
        self.flags = f"""{COMMON} --num-layers {layers} --hidden-size {hidden} --num-attention-heads {heads} {more}
            --ffn-hidden-size {width} --vocab-size {self.words - 1} --seq-length {self.length}""".split()
        self.ranks = min(torch.cuda.device_count(), 2) or 2
        self.device = str(this_gpu()) if torch.cuda.is_available() else "cpu"
        self.corpus = self._write_corpus(folder)

    def plan(self, model: str, flags: str) -> dict[str, Any]:
        """The first layout."""
        flags = f"{MODELS[model]} {flags.format(chunk=self.length // 4)} --ranks {self.ranks} --device {self.device}"
        return json.loads(python("-m", "megatron", "plan", *self.flags, *flags.split(), "--json"))["layouts"][0]

    def run(self, row: Row) -> None:
        launcher = f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {self.ranks}"
        flags = f"""{MODELS[row.model]} {row.planned["flags"]} --train-iters {STEPS} --lr 1e-4 --log-interval 1
            --split 1 --eval-iters 0 --num-workers 0"""
        command = [*launcher.split(), "-m", "megatron", "pretrain", *self.flags, *flags.split()]
        output = python(*command, "--data-path", self.corpus)
        row.peaks.append(int(re.findall(r"peak memory: (\d+) MiB", output)[0]) * 2**20)
        row.seconds += [iteration.seconds for iteration in iterations_in(output)[WARM_UP:]]

    def _write_corpus(self, folder: Path) -> str:
        draw = random.Random(0)
        texts = (" ".join(map(str, draw.choices(range(self.words - 1), k=self.length))) for _ in range(8 * STEPS))
        (folder / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        files = ["--input", str(folder / "corpus.jsonl"), "--output-prefix", str(folder / "corpus")]
        tokenizer = f"--tokenizer-type NullTokenizer --vocab-size {self.words - 1} --workers 1"
        python("-m", "megatron", "preprocess", *files, *tokenizer.split())
        return str(folder / "corpus_text_document")


def report(rows: dict[str, Row]) -> None:
    print_table(
        [
            {
                "Layout": name,
                "Planned MiB": f"{row.planned['peak_bytes'] / 2**20:,.0f}",
                "Measured MiB": f"{statistics.median(row.peaks) / 2**20:,.0f}",
                "Error": f"{row.error:+.1%}",
                "Planned step, s": f"{row.planned['step_seconds']:.3g}",
                "Measured step, s": f"{row.step_seconds:.3g}",
            }
            for name, row in rows.items()
        ]
    )
    print(f"\nThe largest error of the memory is {max(abs(row.error) for row in rows.values()):.1%}")
    fastest = min(row.step_seconds for row in rows.values() if row.model == "dense")
    print(f"plan puts first: {rows['first'].planned['flags']}")
    print(f"That takes {rows['first'].step_seconds / fastest:.2f} times as long as the dense model's fastest layout")


def main() -> None:
    has_gpu = torch.cuda.is_available()
    layouts = LAYOUTS | GPU_LAYOUTS if has_gpu else LAYOUTS
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layouts", nargs="+", choices=layouts, default=list(layouts), metavar="NAME")
    parser.add_argument("--size", choices=SIZES, default="gpu" if has_gpu else "cpu")
    parser.add_argument("--rounds", type=int, default=1, help="runs of each layout, which take turns")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args.size, Path(folder))
        print(f"{bench.ranks} ranks on --device {bench.device}\n{' '.join(bench.flags)}\n", flush=True)
        rows = {"first": Row("dense", bench.plan("dense", ""))}
        for name in args.layouts:
            model, fewest_ranks, flags = layouts[name]
            if fewest_ranks <= bench.ranks:
                rows[name] = Row(model, bench.plan(model, f"{flags} --only-this-layout"))
        for name, row in [*rows.items()] * args.rounds:
            bench.run(row)
            print(f"{name}: {row.error:+.1%} of memory, {row.step_seconds:.3g} s", flush=True)
    report(rows)


if __name__ == "__main__":
    main()

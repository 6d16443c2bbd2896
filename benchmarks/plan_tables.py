"""The tables of docs/planning.md: layouts for large Llamas, and `plan` beside published runs. Nothing runs on a GPU.

usage: python benchmarks/plan_tables.py [--tables layouts published]
"""

import argparse
import json
import subprocess
import sys
import time
from typing import Any

from common import print_table

LLAMA = """--swiglu --normalization rmsnorm --disable-bias-linear --use-rotary-position-embeddings --bf16
    --untie-embeddings-and-output-weights --num-key-value-heads 8 --vocab-size 128256
    --attention-dropout 0 --hidden-dropout 0"""
MODELS = {
    "8B": "--num-layers 32 --hidden-size 4096 --num-attention-heads 32 --ffn-hidden-size 14336",
    "70B": "--num-layers 80 --hidden-size 8192 --num-attention-heads 64 --ffn-hidden-size 28672",
}
K = 1024
# The model, the H100s, the tokens in a sample and the samples in a step.
JOBS = [
    ("8B", 8, 8 * K, 128),
    ("8B", 16, 256 * K, 4),
    ("8B", 8, K * K, 1),
    ("8B", 128, K * K, 4),
    ("8B", 1024, 8 * K * K, 1),
    ("70B", 64, 8 * K, 512),
    ("70B", 128, 128 * K, 32),
    ("70B", 512, K * K, 4),
    ("70B", 1024, 4 * K * K, 1),
]
FSDP = "--zero-stage 3 --recompute-granularity full"
# torchtitan's H100s have 96 GB of HBM2e, of which this takes 90% of the peak bandwidth.
THEIR_H100 = "h100,memory=95,bandwidth=2160"
# Our nearest flags, and the published tokens/s of a GPU and GiB.
PUBLISHED = {
    "70B, 64 A100s, 8K": (("70B", 64, 8 * K, 64), f"--device a100 {FSDP}", 331, None),
    "8B, 64 A100s, 8K": (
        ("8B", 64, 8 * K, 64),
        f"--device a100 {FSDP} --recompute-method block --recompute-num-layers 16",
        2904,
        None,
    ),
    "8B, 8 H100s, 8K": (("8B", 8, 8 * K, 16), f"--device {THEIR_H100} --zero-stage 3 --micro-batch-size 2", 6667, 77.0),
    "8B, 8 H100s, 256K": (("8B", 8, 256 * K, 1), f"--device {THEIR_H100} {FSDP} --context-parallel-size 8", 548, 84.5),
}


def plan(job: tuple[str, int, int, int], flags: str) -> dict[str, Any]:
    model, ranks, length, samples = job
    flags += f" {LLAMA} {MODELS[model]} --ranks {ranks} --seq-length {length} --global-batch-size {samples} --json"
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-m", "megatron", "plan", *flags.split()])
    print(f"planned {job} in {time.perf_counter() - start:.0f} s", file=sys.stderr)
    first = json.loads(output)["layouts"][0]
    return first | {"speed": samples * length / ranks / first["step_seconds"], "gib": first["peak_bytes"] / 2**30}


def layout_row(job: tuple[str, int, int, int]) -> dict[str, str]:
    found = plan(job, "--device h100")
    return dict(zip(("Model", "H100s", "Tokens", "Samples"), (job[0], *(f"{n:,}" for n in job[1:])), strict=True)) | {
        "First layout": f"`{found['flags']}`",
        "GiB on the GPU": f"{found['gib']:.0f}",
        "GiB on the host": f"{found['host_bytes'] / 2**30:.0f}",
        "Step, s": f"{found['step_seconds']:,.0f}",
    }


def published_row(name: str) -> dict[str, str]:
    job, flags, speed, memory = PUBLISHED[name]
    found = plan(job, f"{flags} --only-this-layout")
    return {
        "Run": name,
        "Published tokens/s of a GPU": f"{speed:,}",
        "Planned": f"{found['speed']:,.0f} ({found['speed'] / speed - 1:+.0%})",
        "Published GiB": str(memory or "Not given"),
        "Planned GiB": f"{found['gib']:.1f}" + (f" ({found['gib'] / memory - 1:+.0%})" if memory else ""),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tables", nargs="+", choices=("layouts", "published"), default=("layouts", "published"))
    tables = parser.parse_args().tables
    if "published" in tables:
        print_table([published_row(name) for name in PUBLISHED])
        print()
    if "layouts" in tables:
        print_table([layout_row(job) for job in JOBS])


if __name__ == "__main__":
    main()

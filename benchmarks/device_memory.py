"""What each added token costs in a GPU's memory, counted without one, on two layers of an 8B Llama.

usage: python benchmarks/device_memory.py [--paths NAME ...] [--json]

A forward and a backward pass with full recomputation run on fake CUDA tensors, at two lengths. Nothing is timed.
"""

import argparse
import contextlib
import gc
import json
import sys
from dataclasses import replace

import torch
from budgets import WORDS, run_config
from common import print_table
from counts import Counting, Counts

from megatron.model import GPTModel
from megatron.parallel import Mesh
from megatron.parallel.initialization import UNINITIALIZED
from megatron.planning.tracing.fake_tensors import GPU

CHUNK = 1024
LENGTHS = 5 * CHUNK, 7 * CHUNK  # both fill the double buffers
FPDT = f"--ds-sequence-parallel-fpdt --ds-sequence-parallel-fpdt-chunk-size {CHUNK}"
PATHS = {"fpdt": FPDT, "fpdt-offload": f"{FPDT} --ds-sequence-parallel-fpdt-offloading"}


def trace(tracer: Counting, model: GPTModel, length: int) -> Counts:
    model.zero_grad()
    gc.collect()
    tracer.memory.forget()
    ids = torch.zeros(1, length, dtype=torch.int64)
    with tracer.counting() as counts:
        model(ids, labels=ids, loss_mask=torch.ones(1, length))[0].backward()
    return counts


def measure(tracer: Counting, flags: str) -> dict[str, float]:
    config = run_config(f"{flags} --checkpoint-activations --global-batch-size 8", layers=2).model
    # A large vocabulary's gradient would be the peak at these lengths, and would hide what the layers hold.
    with GPU, UNINITIALIZED.as_default():
        model = GPTModel(replace(config, vocab_size=WORDS // 128), mesh=Mesh.single())
    short, long = (trace(tracer, model, length) for length in LENGTHS)
    growth = (long.peak_bytes - short.peak_bytes) / (LENGTHS[1] - LENGTHS[0])
    return {"Bytes for each added token": growth, "Waits of the host": long.waits.total()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--paths", nargs="+", choices=PATHS, default=list(PATHS))
    parser.add_argument("--json", action="store_true", help="print the counts as JSON, and nothing else")
    args = parser.parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        tracer = Counting(rank=0, ranks=1)
        gc.freeze()
        results = {path: measure(tracer, PATHS[path]) for path in args.paths}
        gc.unfreeze()
    if args.json:
        print(json.dumps(results))
    else:
        print_table([{"Path": path} | {name: f"{row[name]:,.0f}" for name in row} for path, row in results.items()])


if __name__ == "__main__":
    main()

"""What `make bench` and `make gpu-check` run: named parts, one after the other, each in processes of its own."""

import argparse
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[1]
SITE = ROOT / "build" / "site"


class Part(NamedTuple):
    purpose: str
    arguments: str  # of Python


CPU_ROWS = {
    "cpu-train": Part("target: 1.15x transformers", "benchmarks/train.py --workloads 4x1024 --rounds 9"),
    "cpu-train-long": Part("target: 1.0x transformers", "benchmarks/train.py --workloads 1x8192 --rounds 3"),
    "cpu-fpdt": Part(
        "target: a quarter of transformers' memory for each added token, within 15% of the default path's speed",
        "benchmarks/long_sequences.py",
    ),
    "cpu-decode": Part("target: 1.6x transformers", "benchmarks/decode.py"),
    "cpu-decode-attention": Part("target: 2x torch's SDPA", "benchmarks/decode_attention.py"),
}
H100_ROWS = {
    "attention": Part("target: 0.98x torch's fastest back end", "benchmarks/attention.py --masks causal"),
    "masked-attention": Part("target: 1.0x FlexAttention", "benchmarks/attention.py --masks documents padding"),
    "train-1b": Part(
        "target: 1.3x transformers, 45% of peak",
        "benchmarks/train.py --size 1b --models llama --workloads 1x8192 --no-recompute --compile --peak 989",
    ),
    "train-124m": Part(
        "target: 400K tokens/s",
        "benchmarks/train.py --size 124m --models gpt2 --workloads 32x1024 --compile --peak 989",
    ),
    "longest": Part(
        "target: 512K tokens fit", "benchmarks/long_sequences.py --lengths 524288 --sides fpdt-offload --rounds 0"
    ),
    "fpdt-speed": Part("target: 0.9x the default path", "benchmarks/long_sequences.py --lengths --rounds 3"),
    "decode-8b": Part("target: 3x transformers, 150 tokens/s", "benchmarks/decode.py --models 8b --tokens 256"),
    "decode-attention": Part(
        "the CUDA op beside torch's SDPA", "benchmarks/decode_attention.py --heads 32 --key-value-heads 8 --size 128"
    ),
}
_TRITON, _COMPILE = "tests/kernels/test_triton.py", "tests/model/test_compile.py"
CUDA_TESTS = {
    "report": Part("each kernel against float64", "-m megatron report"),
    "test-kernels": Part("torch's back ends and the decoding ops", f"-m pytest tests/kernels --ignore {_TRITON}"),
    "test-triton": Part("the Triton kernels", f"-m pytest {_TRITON}"),
    "test-model": Part(
        "the model and its batches", f"-m pytest tests/model tests/data/test_batch.py --ignore {_COMPILE}"
    ),
    "test-compile": Part("compiled layers", f"-m pytest {_COMPILE}"),
    "test-parallel": Part("TP, Ulysses and FPDT", "-m pytest tests/parallel"),
    "test-inference": Part("generation, CUDA graphs and the hybrid engine", "-m pytest tests/inference"),
    "test-training": Part("the engine", "-m pytest tests/training/test_engine.py tests/training/test_apex.py"),
    "test-scripts": Part("scripts and verify", "-m pytest tests/compat tests/test_verify.py"),
}
SUITES = {"bench": CPU_ROWS | H100_ROWS, "gpu-check": CUDA_TESTS | H100_ROWS}


def has_large_gpu() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_properties(0).total_memory > 70 * 2**30


def python(arguments: list[str], *, dry_run: bool, hides_gpus: bool = False) -> bool:
    print(f"$ {'CUDA_VISIBLE_DEVICES= ' * hides_gpus}python {shlex.join(arguments)}", flush=True)
    environment = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if hides_gpus else {})
    return dry_run or subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment).returncode == 0


def prepare(wheels: Path, dry_run: bool) -> None:
    """What `make env` does, with no network and with nothing written outside the checkout."""
    # The checkout comes first, or megatron-core's part of `megatron` would be found before ours.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), str(SITE), os.getenv("PYTHONPATH")]))
    install = ["-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--upgrade", "--target", str(SITE)]
    files = sorted(str(path) for path in wheels.resolve().glob("*.whl"))
    for step in [[*install, *files]] * bool(files) + [["setup.py", "--quiet", "build_ext", "--inplace"]]:
        if not python(step, dry_run=dry_run):
            raise SystemExit(
                f"that step failed; {wheels} must have a wheel of each package that {sys.executable} lacks"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("parts", nargs="*", help="without any, all that this machine can run")
    parser.add_argument("--wheels", type=Path, metavar="FOLDER", help="first install these and build the ops in place")
    parser.add_argument("--dry-run", action="store_true", help="print the commands, whatever the machine")
    args = parser.parse_args()
    parts = SUITES[args.suite]
    if unknown := [name for name in args.parts if name not in parts]:
        parser.error(f"{args.suite} has no part {', '.join(unknown)}; it has {', '.join(parts)}")
    if args.wheels and not args.wheels.is_dir():
        parser.error(f"{args.wheels} is not a folder")
    if args.suite == "gpu-check" and not (args.dry_run or torch.cuda.is_available()):
        raise SystemExit(f"gpu-check needs a CUDA GPU, and torch {torch.__version__} finds none")
    if args.wheels:
        prepare(args.wheels, args.dry_run)

    failed = []
    for name in args.parts or parts:
        print(f"\n## {name} ({parts[name].purpose})\n")
        if name in H100_ROWS and not (args.dry_run or has_large_gpu()):
            print("Not run: it needs a GPU with more than 70 GiB.")
            failed += [name] * bool(args.parts)
            continue
        start = time.perf_counter()
        if not python(parts[name].arguments.split(), dry_run=args.dry_run, hides_gpus=name in CPU_ROWS):
            failed.append(name)
        if not args.dry_run:
            print(f"\n{name} {'FAILED after' if name in failed else 'took'} {time.perf_counter() - start:.0f} s")
    if failed:
        raise SystemExit(f"these parts failed or could not run: {', '.join(failed)}")


if __name__ == "__main__":
    main()

"""The main job from end to end, through the commands that a user types, on text from Python's standard library.

usage: python benchmarks/main_job.py [--keep FOLDER]

It preprocesses, trains a Llama on two ranks with Ulysses and FPDT, resumes from a save in one plain process, exports to
Hugging Face and generates. Each step is checked, and the last line gives the speed.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import tokenizers
import torch
import transformers
from common import matmul_ceiling
from job_checks import (
    Iteration,
    check_kernels,
    check_loss_falls,
    check_resumed_losses,
    check_same_logits,
    check_same_text,
    iterations_in,
)

import megatron
from megatron.checkpointing.formats import open_checkpoint
from megatron.parallel import launch
from megatron.training.sizes import flops_per_token

ROOT = Path(__file__).resolve().parents[1]
RANKS = 2
PROMPT, NEW_TOKENS = "The return value of the", 24
END_OF_TEXT = "<|endoftext|>"
WARM_UP = 2  # iterations of each run that are not timed
TRAINING = """
    --normalization rmsnorm --swiglu --disable-bias-linear --use-rotary-position-embeddings
    --attention-dropout 0 --hidden-dropout 0 --micro-batch-size 1 --adam-beta2 0.95
    --lr-warmup-iters 4 --lr-decay-style cosine --split 1 --eval-iters 0 --num-workers 0 --log-interval 1
"""


@dataclass(frozen=True)
class Size:
    flags: str
    dtype: torch.dtype
    words: int  # at most
    reads_modules: bool  # the documentation alone is too short for it
    length: int
    chunk: int
    saved_at: int  # the iteration from which the second run resumes
    iterations: int
    loss_tolerance: float  # relative, between the two layouts
    logit_tolerance: float  # of the largest logit: how near a tie must be for `generate` to break it otherwise


SIZES = {
    "cpu": Size(
        flags="--num-layers 4 --hidden-size 256 --num-attention-heads 4 --ffn-hidden-size 640 "
        "--init-method-std 0.04 --lr 2e-3 --min-lr 5e-4",
        dtype=torch.float32,
        words=4096,
        reads_modules=False,
        length=2048,
        chunk=1024,
        saved_at=22,
        iterations=28,
        loss_tolerance=1e-4,
        logit_tolerance=1e-5,
    ),
    # Wide, so that each product fills an H100. Few layers, so that the saves and gloo's copies take little time.
    "cuda": Size(
        flags="--num-layers 4 --hidden-size 2048 --num-attention-heads 16 --num-key-value-heads 4 "
        "--ffn-hidden-size 5632 --lr 4e-4 --min-lr 1e-4 --bf16",
        dtype=torch.bfloat16,
        words=32768,
        reads_modules=True,
        length=32768,
        chunk=16384,
        saved_at=24,
        iterations=30,
        loss_tolerance=2e-2,
        logit_tolerance=5e-2,
    ),
}


def python(*arguments: str | Path, threads: int | None = None) -> str:
    """Run a command and show its output, which is also returned."""
    print(f"\n$ python {shlex.join(map(str, arguments))}", flush=True)
    # The ranks are on one machine, whose own name may not resolve if it is offline.
    environment = {"GLOO_SOCKET_IFNAME": "lo", **os.environ, "TQDM_DISABLE": "1"}
    if threads:
        environment["OMP_NUM_THREADS"] = str(threads)
    lines = []
    with subprocess.Popen(
        [sys.executable, *arguments], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        assert process.stdout
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode:
        raise SystemExit(f"that command failed with status {process.returncode}")
    return "".join(lines)


def read_documents(size: Size) -> list[str]:
    """The topics that `help()` shows and, for a large run, the source of the standard library's modules."""
    documents = [" ".join(text.split()) for text in topics.values()]  # their layout would swamp the words
    if size.reads_modules:
        documents += [path.read_text("utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]
    return documents


def train_tokenizer(documents: list[str], words: int, folder: Path) -> None:
    """Byte-level BPE, as GPT-2's and Llama 3's are, saved as transformers saves one."""
    learner = tokenizers.ByteLevelBPETokenizer()
    learner.train_from_iterator(documents, words, min_frequency=1, show_progress=False, special_tokens=[END_OF_TEXT])
    learned = tokenizers.Tokenizer.from_str(learner.to_str())
    transformers.PreTrainedTokenizerFast(tokenizer_object=learned, eos_token=END_OF_TEXT).save_pretrained(folder)


class Job:
    """The steps, in order. They share a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.device = folder, launch.local_device()
        self.size = SIZES[self.device.type]
        self.documents = read_documents(self.size)
        self.tokenizer_flags = ["--tokenizer-type", "HFTokenizer", "--tokenizer-model", str(folder / "tokenizer")]
        self.shares_gpu = 0 < torch.cuda.device_count() < RANKS

    def preprocess(self) -> None:
        corpus = self.folder / "corpus.jsonl"
        corpus.write_text("".join(json.dumps({"text": document}) + "\n" for document in self.documents))
        train_tokenizer(self.documents, self.size.words, self.folder / "tokenizer")
        files = ["--input", str(corpus), "--output-prefix", str(self.folder / "corpus")]
        python(ROOT / "tools/preprocess_data.py", *files, *self.tokenizer_flags, "--append-eod", "--workers", "1")

    def train(self) -> list[Iteration]:
        size = self.size
        launcher = f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {RANKS}".split()
        layout = f"--ds-sequence-parallel-size {RANKS} --zero-stage 1".split()
        layout += f"--ds-sequence-parallel-fpdt --ds-sequence-parallel-fpdt-chunk-size {size.chunk}".split()
        if self.shares_gpu:
            layout += ["--distributed-backend", "gloo"]
        saving = ["--save", str(self.folder / "first"), "--save-interval", str(size.saved_at)]
        threads = max(1, torch.get_num_threads() // RANKS)
        output = python(*launcher, *self._pretrain(), *layout, *saving, threads=threads)
        check_kernels(output, self.device.type)
        iterations = iterations_in(output)
        check_loss_falls(iterations)
        return iterations

    def resume(self, first_run: list[Iteration]) -> list[Iteration]:
        """One process, with no Ulysses, FPDT or ZeRO, repeats the first run's last iterations."""
        loading = ["--load", str(self.folder / "first"), "--load-tag", f"iter_{self.size.saved_at:07d}"]
        output = python(*self._pretrain(), *loading, "--save", self.folder / "resumed")
        check_kernels(output, self.device.type)
        iterations = iterations_in(output)
        check_resumed_losses(iterations, first_run[self.size.saved_at :], self.size.loss_tolerance)
        return iterations

    def export_and_generate(self) -> None:
        checkpoint, export = self.folder / "resumed", self.folder / "exported"
        python("-m", "megatron", "convert", "--input", checkpoint, "--output", export, "--to", "hf")
        tokenizer = transformers.AutoTokenizer.from_pretrained(export)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(export, dtype=torch.float32)
        ids = torch.tensor([tokenizer.encode(max(self.documents, key=len))[:256]])
        with torch.no_grad():
            check_same_logits(megatron.from_pretrained(checkpoint)(ids)[0], theirs(ids).logits)

        written = self.folder / "generated.jsonl"
        flags = ["--prompt", PROMPT, "--greedy", "--max-new-tokens", str(NEW_TOKENS)]
        if self.size.dtype == torch.bfloat16:
            flags.append("--bf16")
        output = python("-m", "megatron", "generate", "--load", export, *flags, "--sample-output-file", written)
        check_kernels(output, self.device.type)
        text = json.loads(written.read_text("utf-8"))["text"]
        check_same_text(theirs, tokenizer, PROMPT, text, NEW_TOKENS, self.size.logit_tolerance)

    def speed(self, first_run: list[Iteration], resumed_run: list[Iteration]) -> str:
        """The median iteration of each run, against a large matrix product on the devices that it had."""
        ceiling = matmul_ceiling(self.size.dtype, self.device)
        flops = flops_per_token(open_checkpoint(self.folder / "resumed").config, self.size.length)

        def describe(iterations: list[Iteration], devices: int) -> str:
            speed = self.size.length / statistics.median(iteration.seconds for iteration in iterations[WARM_UP:])
            share = speed * flops / (devices * ceiling)
            return f"{speed:,.0f} tokens/s, {share:.0%} of the ceiling of {devices * ceiling / 1e9:,.0f} GFLOP/s"

        if self.device.type == "cpu":
            place, devices = f"{torch.get_num_threads()} CPU threads", 1
        elif self.shares_gpu:
            place, devices = "one GPU, over gloo", 1
        else:
            place, devices = f"{RANKS} GPUs", RANKS
        return (
            f"Ulysses and FPDT, {RANKS} ranks on {place}: {describe(first_run, devices)} "
            f"(resumed in one process: {describe(resumed_run, 1)})"
        )

    def _pretrain(self) -> list[str]:
        size = self.size
        flags = f"{size.flags} {TRAINING} --train-iters {size.iterations}"
        flags += f" --seq-length {size.length} --max-position-embeddings {size.length}"
        data = ["--data-path", str(self.folder / "corpus_text_document"), *self.tokenizer_flags]
        return [str(ROOT / "pretrain_gpt.py"), *flags.split(), *data]


def run_job(folder: Path) -> str:
    job = Job(folder)
    job.preprocess()
    first_run = job.train()
    resumed_run = job.resume(first_run)
    job.export_and_generate()
    return job.speed(first_run, resumed_run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder in which to leave the job's files")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    if args.keep:
        if args.keep.exists():
            parser.error(f"{args.keep} exists; name a new folder")
        args.keep.mkdir(parents=True)
        speed = run_job(args.keep)
    else:
        with tempfile.TemporaryDirectory(prefix="main-job-") as folder:
            speed = run_job(Path(folder))
    print(f"\n{speed}")


if __name__ == "__main__":
    main()

"""The parts of `make bench` and `make gpu-check`, in the order in which they run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Part:
    purpose: str
    arguments: str  # of Python
    rehearsal: str = ""  # further arguments, which make it small enough for a CPU
    hides_gpus: bool = False
    needs_large_gpu: bool = False
    needs_llama_cpp: bool = False
    needs_trl: bool = False
    is_optional: bool = False  # unless it is asked for by name, lacking the time for it is no failure


def cpu_row(purpose: str, arguments: str) -> Part:
    return Part(purpose, arguments, hides_gpus=True)


def h100_row(purpose: str, arguments: str, *, rehearsal: str) -> Part:
    return Part(purpose, arguments, rehearsal, needs_large_gpu=True)


def tests(purpose: str, paths: str, *, rehearsal: str) -> Part:
    """A rehearsal collects all of the tests, and runs those with the word `rehearsal` in their name or their file's."""
    return Part(purpose, f"-m pytest {paths}", f"-k {rehearsal}", is_optional=True)


REPORT = {"report": Part("each kernel against float64", "-m megatron report")}

MAIN_JOB = {
    "main-job": Part("preprocess, train with Ulysses and FPDT, resume, export, generate", "benchmarks/main_job.py")
}

ANY_MACHINE = {
    "budgets": Part("what a step of an 8B Llama launches, moves and waits for", "benchmarks/budgets.py"),
    "initialization": Part("the time to draw a model's initial weights", "benchmarks/initialization.py --skip-plain"),
    "plan-tables": Part("target: an 8B Llama on 16 H100s is planned within a minute", "benchmarks/plan_tables.py"),
    "startup": Part("target: --help and a mistyped flag within a second", "benchmarks/startup.py"),
}

_TRAIN_LLAMA = "benchmarks/train.py --models llama --no-recompute --compile-peer"
_TRAINING_TARGET = "target: 1.35x transformers, compiled if that is faster; 70% of the ceiling"
_EXPERTS_TARGET = "target: the time grows with the experts that a token takes, and not with those that there are"
_PLAN_TARGET = "target: planned memory within 10%, and the first layout within 10% of the fastest"
CPU_ROWS = {
    "cpu-train": cpu_row(_TRAINING_TARGET, f"{_TRAIN_LLAMA} --workloads 4x1024 --rounds 7"),
    "cpu-train-long": cpu_row(_TRAINING_TARGET, f"{_TRAIN_LLAMA} --workloads 1x8192 --rounds 3"),
    "cpu-ulysses": cpu_row(
        "target: 1.4x DeepSpeed's Ulysses for transformers",
        "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 benchmarks/ulysses.py",
    ),
    "cpu-context-parallel": cpu_row(
        "target: within 10% of our Ulysses",
        "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 benchmarks/context.py",
    ),
    "cpu-any-model": cpu_row(
        "target: init_sequence_parallel as fast as DeepSpeed's Ulysses for transformers",
        "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 benchmarks/any_model_speed.py",
    ),
    "cpu-train-packed": cpu_row(
        "target: 2x transformers", f"{_TRAIN_LLAMA} --workloads 1x8192 --documents 1000 --rounds 3"
    ),
    "cpu-train-135m": cpu_row(
        "target: 1.25x transformers", f"{_TRAIN_LLAMA} --size 135m --workloads 1x2048 --rounds 3"
    ),
    "cpu-train-gpt2": cpu_row(
        "GPT-2's layer beside transformers",
        "benchmarks/train.py --models gpt2 --compile-peer --workloads 4x1024 --rounds 5",
    ),
    "cpu-train-mixtral": cpu_row(
        "target: 1.35x transformers at its best settings",
        "benchmarks/train.py --models mixtral --compile-peer --workloads 4x1024 --rounds 7",
    ),
    "cpu-experts": cpu_row(_EXPERTS_TARGET, "benchmarks/experts.py"),
    "cpu-finetune": Part(
        "target: 1.5x the conversations a second of TRL's SFTTrainer, with less memory",
        "benchmarks/finetune.py",
        hides_gpus=True,
        needs_trl=True,
    ),
    "cpu-attention": cpu_row(
        "target: 1.3x torch's SDPA",
        "benchmarks/attention.py --masks causal --backends auto --batch 1 --length 8192 --heads 4 --size 64 --rounds 5",
    ),
    "cpu-fpdt": cpu_row(
        "target: a tenth of transformers' memory for each added token, within 15% of the default path's speed",
        "benchmarks/long_sequences.py",
    ),
    "cpu-plan": cpu_row(_PLAN_TARGET, "benchmarks/plan.py --rounds 3"),
    "cpu-decode": cpu_row("target: 1.6x transformers", "benchmarks/decode.py"),
    "cpu-llama-cpp": Part(
        "target: 1.25x llama.cpp, decoding and reading a prompt, in fp32 and bf16",
        "benchmarks/decode_llama_cpp.py",
        hides_gpus=True,
        needs_llama_cpp=True,
    ),
    "cpu-decode-attention": cpu_row("target: 2x torch's SDPA", "benchmarks/decode_attention.py"),
}

PLAN = {"plan": Part(_PLAN_TARGET, "benchmarks/plan.py", "--size tiny --layouts plain")}

_SMALL_ATTENTION = "--length 256 --heads 2 --rounds 1"
_SMALL_TRAINING = "--size tiny --workloads 2x64 --rounds 1"
# The two long-sequence rows take minutes each, so they come last.
H100_ROWS = {
    "attention": h100_row(
        "target: 0.98x torch's fastest back end", "benchmarks/attention.py --masks causal", rehearsal=_SMALL_ATTENTION
    ),
    "train-1b": h100_row(
        "target: 1.3x transformers, compiled if that is faster; 45% of peak",
        "benchmarks/train.py --size 1b --models llama --workloads 1x8192 --no-recompute --compile --compile-peer "
        "--peak 989",
        rehearsal=_SMALL_TRAINING,
    ),
    "decode-8b": h100_row(
        "target: 3x transformers, 150 tokens/s",
        "benchmarks/decode.py --models 8b --tokens 256 --rounds 3 --compile-peer",
        rehearsal="--models small --tokens 8 --rounds 1",
    ),
    "masked-attention": h100_row(
        "target: 1.0x FlexAttention", "benchmarks/attention.py --masks documents padding", rehearsal=_SMALL_ATTENTION
    ),
    "train-124m": h100_row(
        "target: 400K tokens/s",
        "benchmarks/train.py --size 124m --models gpt2 --workloads 32x1024 --compile --compile-peer --peak 989",
        rehearsal=_SMALL_TRAINING,
    ),
    "train-mixtral": h100_row(
        "experts beside transformers",
        "benchmarks/train.py --size 124m --models mixtral --workloads 16x1024 --compile-peer --peak 989",
        rehearsal=_SMALL_TRAINING,
    ),
    "experts": h100_row(
        _EXPERTS_TARGET,
        "benchmarks/experts.py --size 124m --batch 16 --experts 4 8 16",
        rehearsal="--size tiny --batch 2 --length 64 --rounds 1",
    ),
    "decode-attention": h100_row(
        "the CUDA op beside torch's SDPA",
        "benchmarks/decode_attention.py --heads 32 --key-value-heads 8 --size 128",
        rehearsal="--rounds 1",
    ),
    "fpdt-speed": h100_row(
        "target: 0.9x the default path",
        "benchmarks/long_sequences.py --lengths --rounds 3",
        rehearsal="--size tiny --speed-length 512 --chunk-size 128 --rounds 1",
    ),
    "longest": h100_row(
        "target: 512K tokens fit",
        "benchmarks/long_sequences.py --lengths 524288 --sides fpdt-offload --rounds 0",
        rehearsal="--size tiny --lengths 1024 --chunk-size 128",
    ),
}

_TRITON, _COMPILE = "tests/kernels/test_triton.py", "tests/model/test_compile.py"
CUDA_TESTS = {
    "test-kernels": tests(
        "torch's back ends, the fused ops and the decoding ops",
        f"tests/kernels --ignore {_TRITON}",
        rehearsal="test_linear.py",
    ),
    "test-triton": tests("the Triton attention kernels", _TRITON, rehearsal="refused"),
    "test-model": tests(
        "the model and its batches",
        f"tests/model tests/data/test_batch.py --ignore {_COMPILE}",
        rehearsal="test_masks.py",
    ),
    "test-compile": tests("compiled layers", _COMPILE, rehearsal="one_graph"),
    "test-parallel": tests("TP, Ulysses and FPDT", "tests/parallel", rehearsal="test_exchange.py"),
    "test-experts": tests("expert layers and expert parallelism", "tests/experts", rehearsal="grouped_product"),
    "test-inference": tests(
        "generation, CUDA graphs and the hybrid engine", "tests/inference", rehearsal="test_step.py"
    ),
    "test-training": tests(
        "the engine", "tests/training/test_engine.py tests/training/test_apex.py", rehearsal="test_apex.py"
    ),
    "test-scripts": tests("scripts and verify", "tests/compat tests/test_verify.py", rehearsal="test_helpers.py"),
}

SUITES = {
    "bench": CPU_ROWS | ANY_MACHINE | H100_ROWS | MAIN_JOB,
    "gpu-check": REPORT | MAIN_JOB | H100_ROWS | PLAN | CUDA_TESTS,
}

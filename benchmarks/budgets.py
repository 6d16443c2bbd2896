"""What a training step and a decoding step of an 8B Llama ask of a GPU, counted without one.

usage: python benchmarks/budgets.py [--cases NAME ...] [--layers 32] [--json] [--operators]

The product's own loop and DeepSpeed run on fake CUDA tensors, as one rank of 8. Nothing here is timed.
"""

import argparse
import contextlib
import gc
import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from common import print_table
from counts import Counting, Counts
from torch import Tensor, nn

from megatron.config.arguments import parse_run
from megatron.config.run import RunConfig
from megatron.data.tokenizer import build_tokenizer
from megatron.execution.chunks import Chunks
from megatron.kernels import loss
from megatron.model import GPTModel, ParallelTransformerLayer
from megatron.parallel import Mesh
from megatron.parallel.initialization import UNINITIALIZED
from megatron.planning.tracing.fake_tensors import GPU
from megatron.training.timers import Timers
from megatron.verification.trial import RandomTask

RANKS, RANK = 8, 5  # in a pipeline of 4 this rank is neither first nor last
WORDS, HIDDEN, TOKENS, PROMPT = 128256, 4096, 8192, 1024
BANDWIDTH = 3.0e12  # bytes/s that an H100 attains
LLAMA = f"""
    --hidden-size {HIDDEN} --num-attention-heads 32 --num-key-value-heads 8 --ffn-hidden-size 14336 --swiglu
    --normalization rmsnorm --disable-bias-linear --use-rotary-position-embeddings --untie-embeddings-and-output-weights
    --tokenizer-type NullTokenizer --vocab-size {WORDS - 1} --bf16 --attention-dropout 0 --hidden-dropout 0
    --seq-length {TOKENS} --micro-batch-size 1 --train-iters 2 --lr 1e-4 --num-workers 0 --eval-iters 0
"""
# These make it Mixtral 8x7B, but for the vocabulary.
EXPERTS = """--topk 2 --expert-interval 1 --disable-moe-token-dropping --disable-moe-top2-2nd-expert-sampling
    --zero-stage 1 --global-batch-size 16 --seq-length 4096"""
MOST_EXPERT_LAYERS = 4  # 8 GPUs cannot train all 32
# Each step has two micro-batches.
TRAINING = {
    "zero-1": "--zero-stage 1 --global-batch-size 16 --seq-length 2048",
    "zero-3-packed": "--zero-stage 3 --global-batch-size 16 --reset-attention-mask --reset-position-ids",
    "tp-8": "--tensor-model-parallel-size 8 --sequence-parallel --global-batch-size 2",
    "pp-4-dropout": """--pipeline-model-parallel-size 4 --tensor-model-parallel-size 2 --global-batch-size 2
        --attention-dropout 0.1 --hidden-dropout 0.1""",
    "ulysses-8": """--ds-sequence-parallel-size 8 --seq-length 65536 --zero-stage 2 --checkpoint-activations
        --global-batch-size 2""",
    "fpdt-8": """--ds-sequence-parallel-size 8 --seq-length 131072 --zero-stage 3 --checkpoint-activations
        --global-batch-size 2 --ds-sequence-parallel-fpdt --ds-sequence-parallel-fpdt-offloading""",
    "experts": f"{EXPERTS} --num-experts 8",
    "experts-64": f"{EXPERTS} --num-experts 64 --moe-ffn-hidden-size 1792",
    "experts-ep-8": f"{EXPERTS} --num-experts 8 --moe-expert-parallel-size 8",
}
CASES = (*TRAINING, "loss", "decode")
FULL_SIZE_BUFFERS = {
    "reduce_bucket_size": 500_000_000,
    "stage3_max_live_parameters": 1_000_000_000,
    "stage3_max_reuse_distance": 1_000_000_000,
}


def run_config(flags: str, layers: int) -> RunConfig:
    """A layer is counted up to the next one's start, so each pipeline stage gets at least two."""
    run = parse_run([*LLAMA.split(), "--num-layers", "32", *flags.split()], RANKS)
    layers = max(layers, 2 * run.parallel.pipeline_model_parallel_size)
    if run.model.has_experts:
        layers = min(layers, MOST_EXPERT_LAYERS)
    if layers < 32:
        # ZeRO's buffers follow the model's size. With small ones, a layer's counts would include a bucket's reduction.
        options = dict(run.optimizer.deepspeed_options)
        options["zero_optimization"] = {**options.get("zero_optimization", {}), **FULL_SIZE_BUFFERS}
        run = replace(run, optimizer=replace(run.optimizer, deepspeed_options=options))
    return replace(run, model=replace(run.model, num_layers=layers))


def trace_training(tracer: Counting, flags: str, layers: int) -> dict[str, Counts]:
    """The second step of a run, and within it one layer's share of the last micro-batch."""
    from megatron.training.loop import Trainer

    run = run_config(flags, layers)
    mesh = Mesh.for_run(run.parallel)
    task = RandomTask(run, build_tokenizer(run.tokenizer), Timers(0, "max", mesh.world))
    with UNINITIALIZED.as_default():
        trainer = Trainer(run, mesh, None, task)
    with trainer._batches(trainer.train_data, 0) as batches:
        trainer.step(batches)
        stack = trainer.stages[0].get_submodule("encoder.layers")
        *_, layer, following = stack.children()
        with marks(tracer, layer) as before, marks(tracer, following) as after, tracer.counting() as step:
            trainer.step(batches)
    trainer.engine.close()
    forward, backward = after["forward"] - before["forward"], before["backward"] - after["backward"]
    return {"step": step, "layer forward": forward, "layer backward": backward}


@contextlib.contextmanager
def marks(tracer: Counting, layer: nn.Module) -> Iterator[dict[str, Counts]]:
    """The counts at the moments when a hidden state last entered the layer, and when its gradient last left it."""
    found: dict[str, Counts] = {}

    def on_gradient(grad: Tensor) -> None:
        found["backward"] = tracer.counts.copy()

    # A hook would make FPDT join the layer's chunks.
    forward = ParallelTransformerLayer.forward

    def marked_forward(module: ParallelTransformerLayer, hidden: Tensor | Chunks, **named: Any) -> Any:
        is_recomputation = torch._C._current_graph_task_id() != -1
        if module is layer and not is_recomputation:
            found["forward"] = tracer.counts.copy()
            (hidden.link if isinstance(hidden, Chunks) else hidden).register_hook(on_gradient)
        return forward(module, hidden, **named)

    with mock.patch.object(ParallelTransformerLayer, "forward", marked_forward):
        yield found


def trace_loss(tracer: Counting) -> dict[str, Counts]:
    """The output layer and the loss of one micro-batch, forward and backward."""
    hidden, weight = (torch.empty(rows, HIDDEN, dtype=torch.bfloat16, device=GPU) for rows in (TOKENS, WORDS))
    labels, factors = torch.zeros(TOKENS, dtype=torch.int64, device=GPU), torch.ones(TOKENS, device=GPU)
    inputs = hidden.requires_grad_(), weight.requires_grad_()
    with tracer.counting() as counts:
        torch.autograd.grad(loss.weighted_loss(*inputs, labels, factors, loss.Vocabulary(range(WORDS))), inputs)
    return {"step": counts}


@torch.no_grad()
def trace_decoding(tracer: Counting, layers: int) -> dict[str, Counts]:
    """The model's part of one token of `generate`, at batch 1 on one GPU, and what that token's graph holds."""
    from megatron.inference.generator import Generator
    from megatron.inference.reuse import generating

    with GPU, UNINITIALIZED.as_default():
        generator: nn.Module = Generator(
            GPTModel(replace(run_config("", layers).model, vocab_size=WORDS), mesh=Mesh.single())
        )
    ids = torch.zeros(1, PROMPT + 3, dtype=torch.int64, device=GPU)
    mask, positions = torch.ones_like(ids), torch.zeros_like(ids)
    model = partial(generator, logits_to_keep=1, use_cache=True)
    with generating():
        cache = model(ids[:, :PROMPT]).past_key_values
        for place in range(PROMPT, PROMPT + 3):
            new = slice(place, place + 1)
            with tracer.counting() as token:
                model(ids[:, new], mask[:, : place + 1], positions[:, new], cache=cache)
    return {"step": token, "graph": tracer.graphs[-1]}


def trace(tracer: Counting, case: str, layers: int) -> dict[str, Counts]:
    gc.collect()
    tracer.memory.forget()
    if case == "loss":
        return trace_loss(tracer)
    if case == "decode":
        return trace_decoding(tracer, layers)
    return trace_training(tracer, TRAINING[case], layers)


def training_row(case: str, found: dict[str, Counts]) -> dict[str, str]:
    step, forward, backward = found["step"], found["layer forward"], found["layer backward"]
    return {
        "Case": case,
        "A layer's launches, forward + backward": f"{forward.launches.total()} + {backward.launches.total()}",
        "A layer's GB moved": f"{(forward.moved.total() + backward.moved.total()) / 1e9:.1f}",
        "The step's GB moved": f"{step.moved.total() / 1e9:,.0f}",
        "Estimate of their time, ms": f"{1000 * step.moved.total() / BANDWIDTH:,.0f}",
        "Waits": str(step.waits.total()),
        "Collectives (GB)": ", ".join(
            f"{count} {kind} ({step.collective_bytes[kind] / 1e9:.1f})"
            for kind, count in sorted(step.collectives.items())
        ),
        "Peak GiB": f"{step.peak_bytes / 2**30:.1f}",
    }


def report(results: dict[str, dict[str, Counts]], layers: int) -> None:
    print(f"Counted on fake CUDA tensors, for {layers} layers of an 8B Llama in bf16. Nothing was timed.")
    print(f"The cases with experts have at most {MOST_EXPERT_LAYERS} layers, of Mixtral 8x7B's shape.")
    print(f"Bytes moved are those outside matrix products and attention; the estimate is at {BANDWIDTH / 1e12} TB/s.\n")
    if rows := [training_row(case, found) for case, found in results.items() if case in TRAINING]:
        print_table(rows)
        print()
    if "loss" in results:
        counts = results["loss"]["step"]
        per_logit = counts.moved.total() / (TOKENS * WORDS)
        print(
            f"The loss of {TOKENS:,} tokens: {per_logit:.1f} bytes for each logit, {counts.launches.total()} launches"
        )
    if "decode" in results:
        token, graph = results["decode"]["step"], results["decode"]["graph"]
        moved = token.moved.total() + graph.moved.total()
        print(
            f"A decoded token: one graph of {graph.launches.total() / layers:.1f} kernels for each layer, "
            f"{token.launches.total() - 1} launches outside it, {moved / 1e6:.1f} MB moved, "
            f"{token.collectives.total()} collectives, and a peak of {token.peak_bytes / 2**30:.1f} GiB"
        )
    print("\nWhere the host waits for the GPU:")
    for case, found in results.items():
        places = [f"{count} in {place}" for place, count in found["step"].waits.items()]
        print(f"  {case}: {', '.join(places) or 'nowhere'}")


def report_operators(results: dict[str, dict[str, Counts]]) -> None:
    for case, found in results.items():
        for part, counts in found.items():
            print(f"\n{case}, {part}:")
            for name, launches in counts.launches.most_common():
                print(f"  {launches:6} {name:48} {counts.moved[name] / 1e6:12,.1f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--layers", type=int, default=32, choices=range(2, 33), metavar="N", help="from 2 to 32")
    parser.add_argument("--operators", action="store_true", help="also list each operator's launches and bytes")
    parser.add_argument("--json", action="store_true", help="print all counts as JSON, and nothing else")
    args = parser.parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        tracer = Counting(RANK, RANKS)
        gc.freeze()  # DeepSpeed collects garbage several times for each engine, which would walk through every module
        results = {case: trace(tracer, case, args.layers) for case in args.cases}
        gc.unfreeze()
    if args.json:
        print(json.dumps(results, default=vars))
        return
    report(results, args.layers)
    if args.operators:
        report_operators(results)


if __name__ == "__main__":
    main()

"""The hybrid engine's `generate` beside transformers' under plain ZeRO-3.

usage: torchrun --nproc-per-node 2 benchmarks/hybrid.py [--model NAME] [--batch 4] [--tokens 32] [--rounds 3]

Every one of our calls gathers the weights afresh, as the first after a training step does.
"""

import argparse
import copy
import statistics
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from common import print_table, ratio_cell, take_turns
from decode import load

import megatron
from megatron.parallel import launch


def start(model: Any, block: dict[str, Any]) -> Any:
    model = copy.deepcopy(model)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}, "hybrid_engine": block}
    config["bf16"] = {"enabled": model.dtype == torch.bfloat16}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    engine, *_ = megatron.init_hybrid_engine(model=model, optimizer=optimizer, config=config)
    engine.eval()
    return engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    for name, default in (("batch", 4), ("prompt", 32), ("tokens", 32), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    launch.init_distributed()
    torch.manual_seed(0)
    model, sizes = load(args.model, launch.local_device()), sorted({1, dist.get_world_size()})
    torch.manual_seed(dist.get_rank())
    ids = torch.randint(1000, (args.batch, args.prompt), device=model.device)
    settings = {"attention_mask": torch.ones_like(ids), "do_sample": False, "pad_token_id": 0, "eos_token_id": None}

    def generate(engine: Any) -> torch.Tensor:
        if hasattr(engine, "generation"):
            engine.generation.release()
        return engine.module.generate(ids, max_new_tokens=args.tokens, synced_gpus=True, **settings)

    blocks: list[dict[str, Any]] = [{"enabled": False}, *({"inference_tp_size": size} for size in sizes)]
    calls = [partial(generate, start(model, block)) for block in blocks]
    expected, *others = (call() for call in calls)  # the warm-up
    # In bf16 a near tie sends the texts apart.
    compared = args.prompt + (1 if model.device.type == "cuda" else args.tokens)
    if not all(torch.equal(other[:, :compared], expected[:, :compared]) for other in others):
        raise SystemExit("the sides wrote different tokens")
    theirs, *ours = take_turns(calls, args.rounds)
    tokens = args.batch * args.tokens * dist.get_world_size()
    if dist.get_rank() == 0:
        print_table(
            [
                {
                    "inference_tp_size": str(size),
                    "Lockstep, tokens/s": f"{tokens / statistics.median(seconds):,.1f}",
                    "transformers under ZeRO-3": f"{tokens / statistics.median(theirs):,.1f}",
                    "Ratio (range)": ratio_cell(seconds, theirs),
                }
                for size, seconds in zip(sizes, ours, strict=True)
            ]
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

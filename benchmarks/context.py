"""Context parallelism beside Lockstep's own Ulysses, with ZeRO-1, and how evenly it deals attention's work.

usage: torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 benchmarks/context.py [--length 8192]
"""

import argparse
import statistics

import torch
import torch.distributed as dist
from common import Shape, our_config, peer_model, print_table, ratio_cell, start_local_ranks, take_turns
from train import document_lengths, our_step, require_agreement

from megatron.parallel import launch
from megatron.parallel.sequence.cut import deal_blocks

_PACKINGS = 100


def compare(args: argparse.Namespace) -> dict[str, str]:
    device, shape, ranks = launch.local_device(), Shape.NAMED[args.size], dist.get_world_size()
    config = our_config("llama", shape, args.length, recompute=False, bf16=device.type == "cuda")
    weights, text = peer_model(config), torch.randint(shape.words, (1, args.length + 1)).to(device)
    context = our_step(config, weights, text, context=ranks, zero_stage=1)
    ulysses = our_step(config, weights, text, ulysses=ranks, zero_stage=1)
    require_agreement(context(), ulysses())
    context_seconds, ulysses_seconds = take_turns([context, ulysses], args.rounds)
    return {
        "Tokens": f"1 x {args.length:,}, over {ranks} ranks",
        "Context parallel, tokens/s": f"{args.length / statistics.median(context_seconds):,.0f}",
        "Ulysses, tokens/s": f"{args.length / statistics.median(ulysses_seconds):,.0f}",
        "Ratio (range)": ratio_cell(context_seconds, ulysses_seconds),
    }


def excess_work(documents: list[int], ranks: int) -> float:
    """How many more pairs of a query and a key the busiest rank has than the mean, as a share of that."""
    keys_seen = torch.cat([torch.arange(1, length + 1) for length in documents])
    dealt = deal_blocks(sum(documents), ranks)
    work = [sum(int(keys_seen[block.start : block.stop].sum()) for block in blocks) for blocks in dealt]
    return max(work) / statistics.mean(work) - 1


def balance_row(tokens: int, ranks: int) -> dict[str, str]:
    row = {"Tokens": f"{tokens:,}", "Ranks": str(ranks), "One document": f"{excess_work([tokens], ranks):.1%}"}
    for count in (4, 32):
        shares = [excess_work(document_lengths(tokens, tokens // count), ranks) for _ in range(_PACKINGS)]
        row[f"About {count} documents, mean (worst)"] = f"{statistics.mean(shares):.0%} ({max(shares):.0%})"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=Shape.NAMED, default="small")
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if launch.world_size() == 1:
        parser.error("context parallelism needs several ranks; start this with torchrun --nproc-per-node 2")
    start_local_ranks()
    row = compare(args)
    if dist.get_rank() == 0:
        print_table([row])
        print_table([balance_row(tokens, ranks) for tokens, ranks in ((8192, 2), (131072, 2), (131072, 8))])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

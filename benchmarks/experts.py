"""How a Mixtral's training step grows with the experts that a token takes (k), and with those that a layer has.

usage: python benchmarks/experts.py [--topk 1 2 4] [--experts 4 8 16 32]

The first list is timed with 8 experts, and the second with k = 2. All models take turns in one process. The update
reads and writes every weight, so it is timed apart. `train.py --models mixtral` compares with transformers.
"""

import argparse
import statistics
from collections.abc import Sequence
from functools import partial

import torch
from common import Shape, our_config, peer_model, print_table, ratio_cell, take_turns
from train import our_engine

from megatron.parallel import Mesh, launch

BASE = (8, 2)  # experts, and k


class Case:
    def __init__(self, shape: Shape, batch: int, length: int, experts: int, topk: int) -> None:
        settings = {"num_experts": experts, "topk": topk, "bf16": torch.cuda.is_available()}
        self.config = our_config("mixtral", shape, length, recompute=False, **settings)
        self.engine = our_engine(self.config, peer_model(self.config), Mesh())
        self.draw_text = partial(torch.randint, shape.words, (batch, length + 1), device=launch.local_device())

    def passes(self) -> None:
        """On new tokens each time, so that the experts' shapes change as they do in training."""
        text = self.draw_text()
        labels = text[:, 1:]
        loss, balance = self.engine(text[:, :-1], labels=labels, loss_mask=torch.ones_like(labels))
        self.engine.backward(loss + self.config.moe_loss_coeff * sum(balance), 1)
        self.tokens_per_expert = balance.tokens_per_expert

    def update(self) -> None:
        """At a rate of 0 it does the same work, and the routers keep their spread."""
        self.engine.step(0.0, 0.0)


def row(case: Case, passes: Sequence[float], update: Sequence[float], base: Sequence[float]) -> dict[str, str]:
    passes_ms, update_ms = 1e3 * statistics.median(passes), 1e3 * statistics.median(update)
    return {
        "Experts": str(case.config.num_experts[0]),
        "k": str(case.config.topk),
        "Experts with tokens": f"{(case.tokens_per_expert > 0).float().mean():.0%}",
        "Forward and backward, ms": f"{passes_ms:,.0f}",
        "Relative to 8 experts and k = 2 (range)": ratio_cell(base, passes),
        "Update, ms": f"{update_ms:,.0f}",
        "The update's share of the step": f"{update_ms / (passes_ms + update_ms):.0%}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=Shape.NAMED, default="small")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--topk", type=int, nargs="+", default=[1, 2, 4], choices=range(1, BASE[0] + 1))
    parser.add_argument("--experts", type=int, nargs="+", default=[4, 8, 16, 32])
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if min(args.experts) < BASE[1]:
        parser.error(f"--experts must be at least {BASE[1]}, which is how many a token takes")
    launch.init_distributed()
    torch.manual_seed(0)
    sizes = [*((BASE[0], topk) for topk in args.topk), BASE, *((experts, BASE[1]) for experts in args.experts)]
    cases = {size: Case(Shape.NAMED[args.size], args.batch, args.length, *size) for size in dict.fromkeys(sizes)}
    halves = [half for case in cases.values() for half in (case.passes, case.update)]
    take_turns(halves, 1)
    seconds = take_turns(halves, args.rounds)
    passes, updates = dict(zip(cases, seconds[::2], strict=True)), dict(zip(cases, seconds[1::2], strict=True))
    print_table([row(case, passes[size], updates[size], passes[BASE]) for size, case in cases.items()])
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()

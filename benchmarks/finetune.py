"""The `finetune` command beside TRL's `SFTTrainer`, on the CPU in fp32, with conversations of mixed lengths.

usage: python benchmarks/finetune.py [--model NAME] [--ways 1 2+padding-free] [--lora-rank 16] [--rounds 4] [--profile]

It needs the `trl` extra. trl_peer.py lists the ways to run the peer; each needs a process, and so memory, of its own.
Every side takes the same conversations in each step, with the same targets. The first step is not timed.
"""

import argparse
import math
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import transformers
from common import print_table
from conversations import write_conversations
from sides import Side
from step_profile import profile_row

from megatron.data.chats import load_chats
from megatron.kernels.loss import IGNORED
from megatron.training.finetuning.splits import Split

SEED = 0
WAYS = ["1+kept-memory"]
Steps = list[list[dict[str, list[int]]]]


def train_ours(flags: Sequence[str], after_step: Callable[[float, float], None]) -> None:
    from megatron.cli import finetune
    from megatron.training.logs import TrainingLog

    with mock.patch.object(TrainingLog, "step", lambda log, report: after_step(report.loss, report.grad_norm)):
        finetune.main(flags)


def train_peer(*arguments: Any) -> None:
    import trl_peer  # here, so that its imports count only in the peer's memory

    trl_peer.train(*arguments)


def steps_for_peer(path: Path, model: str, batch: int) -> Steps:
    """The conversations of each of our steps, with their targets."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    options: dict[str, Any] = {"longest": None, "too_long": "refuse", "shows_progress": False}
    chats = load_chats([str(path)], tokenizer, pairs=False, cache_folder=str(path.parent), **options)
    print(*chats.notes, f"The median length is {np.median(chats.lengths):.0f}", sep="\n")
    conversations = [chats[record][0] for record in Split(chats, seed=SEED).take(0, len(chats))]
    examples = [
        {"input_ids": tokens.tolist(), "labels": np.where(is_target, tokens.astype(np.int64), IGNORED).tolist()}
        for tokens, is_target in conversations
    ]
    return [examples[start : start + batch] for start in range(0, len(examples), batch)]


def check_agreement(ours: Side, peer: Side, compares_norm: bool) -> None:
    own, theirs = ours.steps[0], peer.steps[0]
    print(
        f"First loss, norm: {own.loss:.6f}, {own.grad_norm:.5f}; {peer.name}: {theirs.loss:.6f}, {theirs.grad_norm:.5f}"
    )
    assert math.isclose(own.loss, theirs.loss, rel_tol=1e-4), "the losses differ"
    assert not compares_norm or math.isclose(own.grad_norm, theirs.grad_norm, rel_tol=1e-3), "the gradients differ"


def result_row(side: Side, ours: Side, batch: int) -> dict[str, str]:
    """Steps differ in their work, so the ratio is that of the sums."""
    seconds, our_seconds = ([step.seconds for step in each.steps[1:]] for each in (side, ours))
    ratios = [theirs / own for theirs, own in zip(seconds, our_seconds, strict=True)]
    ratio = f"{sum(seconds) / sum(our_seconds):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
    return {
        "Side": side.name,
        "Conversations/s": f"{batch * len(seconds) / sum(seconds):.3f}",
        "Lockstep's ratio (range)": "" if side is ours else ratio,
        "Peak memory, MiB": f"{side.steps[-1].peak_bytes / 2**20:,.0f}",
    }


def compare(sides: Sequence[Side], args: argparse.Namespace) -> None:
    ours, *peers = sides
    for side in sides:
        side.step()
    for peer in peers:
        check_agreement(ours, peer, compares_norm=not args.lora_rank)  # each side draws its own adapters
    for _ in range(args.rounds):
        for side in sides:
            side.step()
    print_table([result_row(side, ours, args.batch) for side in sides])
    if args.profile:
        for side in sides:
            side.step(profiles=True)
        print_table([profile_row(side.name, side.steps[-1].profile) for side in sides])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ways", nargs="+", default=WAYS)
    parser.add_argument("--batch", type=int, default=4, help="conversations in a step")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--lora-rank", type=int, default=0)
    parser.add_argument("--profile", action="store_true", help="split the time of one more step by kind of work")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        path = Path(folder) / "chats.jsonl"
        write_conversations(path, args.batch * (1 + args.rounds + args.profile), SEED)
        steps = steps_for_peer(path, args.model, args.batch)
        flags = ["--load", args.model, "--data-path", str(path), "--data-cache-path", folder, "--seed", str(SEED)]
        flags += ["--global-batch-size", str(args.batch)]
        if args.lora_rank:
            flags += ["--lora-rank", str(args.lora_rank)]
        sides = [stack.enter_context(closing(Side("Lockstep", train_ours, flags)))]
        for way in args.ways:
            peer = Side(f"TRL, {way}", train_peer, way, args.model, steps, args.lora_rank)
            sides.append(stack.enter_context(closing(peer)))
        compare(sides, args)


if __name__ == "__main__":
    main()

"""Training speed beside transformers: forward, backward, clipping and AdamW on the same model and the same tokens.

usage: python benchmarks/train.py [--models gpt2 llama] [--workloads 4x1024 1x8192] [--rounds 5] [--compile]

parts.py has the commands for an H100.
"""

import argparse
import copy
import math
import statistics
from collections.abc import Callable

import torch
from common import (
    Shape,
    fastest_peer,
    matmul_ceiling,
    our_config,
    peer_model,
    print_table,
    ratio_cell,
    take_turns,
    warm_up,
    weights_of,
)
from torch import Tensor

from megatron.checkpointing.native import MASTER
from megatron.config import ModelConfig
from megatron.config.run import OptimizerConfig
from megatron.model import GPTModel
from megatron.parallel import Mesh, launch
from megatron.parallel.initialization import UNINITIALIZED
from megatron.training.engine import Engine
from megatron.training.logs import flops_per_token

RATE = 1e-4
RECOMPUTE_FROM = 8192  # sequences this long run with full recomputation on both sides
Step = Callable[[], tuple[float, float]]


def our_step(config: ModelConfig, peer: torch.nn.Module, text: Tensor) -> Step:
    """What pretrain_gpt.py runs, DeepSpeed engine included."""
    mesh = Mesh()
    with UNINITIALIZED.as_default():
        engine = Engine(lambda: GPTModel(config, mesh=mesh), config, OptimizerConfig(), mesh)
    engine.load({MASTER: weights_of(peer)})

    def step() -> tuple[float, float]:
        loss, _ = engine(text[:, :-1], labels=text[:, 1:], loss_mask=torch.ones_like(text[:, 1:]))
        engine.backward(loss, 1)
        return loss.item(), engine.step(RATE, 0.0).grad_norm

    return step


def peer_step(peer: torch.nn.Module, text: Tensor, *, compiled: bool = False) -> Step:
    forward = torch.compile(peer) if compiled else peer
    optimizer = torch.optim.AdamW(peer.parameters(), RATE, weight_decay=0.0, fused=True)
    ids, labels = text[:, :-1].contiguous(), text[:, 1:].contiguous()

    def step() -> tuple[float, float]:
        loss = forward(ids, labels=ids, shift_labels=labels, use_cache=False).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item(), norm.item()

    return step


def require_agreement(one: tuple[float, float], other: tuple[float, float]) -> None:
    tolerance = 2e-2 if torch.cuda.is_available() else 1e-4  # bf16 on a GPU, else fp32
    if not all(math.isclose(a, b, rel_tol=tolerance) for a, b in zip(one, other, strict=True)):
        raise SystemExit(f"two sides disagree on (loss, gradient norm): {one} and {other}")


def compare(family: str, batch: int, length: int, args: argparse.Namespace) -> dict[str, str]:
    device, shape = launch.local_device(), Shape.NAMED[args.size]
    recompute = length >= RECOMPUTE_FROM and not args.no_recompute
    config = our_config(family, shape, length, recompute=recompute, bf16=device.type == "cuda", compile=args.compile)
    peer = peer_model(config)
    text = torch.randint(shape.words, (batch, length + 1), device=device)
    ours, peers = our_step(config, peer, text), {"eager": peer_step(peer, text)}
    if args.compile_peer:
        peers["compiled"] = peer_step(copy.deepcopy(peer), text, compiled=True)
    result, expected = ours(), warm_up(peers)
    for other in expected.values():
        require_agreement(result, other)

    ceiling = matmul_ceiling(config.params_dtype, device)
    our_seconds, *others = take_turns([ours, *(peers[way] for way in expected)], args.rounds)
    peer_seconds, peer_cell = fastest_peer(dict(zip(expected, others, strict=True)), batch * length)
    speed = batch * length / statistics.median(our_seconds)
    flops = speed * flops_per_token(config, length)
    row = {
        "Model": family + f" {args.size}" * (args.size != "small") + ", compiled" * args.compile,
        "Tokens": f"{batch} x {length:,}" + ", full recomputation" * bool(config.recompute_granularity),
        "Lockstep, tokens/s": f"{speed:,.0f}",
        "transformers": peer_cell,
        "Ratio (range)": ratio_cell(our_seconds, peer_seconds),
        "Share of ceiling": f"{flops / ceiling:.0%} of {ceiling / 1e9:,.0f} GFLOP/s",
    }
    if args.peak:
        row["Share of peak"] = f"{flops / 1e12 / args.peak:.0%} of {args.peak:,g} TFLOP/s"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=["gpt2", "llama"], default=["gpt2", "llama"])
    parser.add_argument("--size", choices=Shape.NAMED, default="small")
    parser.add_argument("--workloads", nargs="+", default=["4x1024", "1x8192"], metavar="BATCHxLENGTH")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--compile", action="store_true", help="compile Lockstep's layers")
    parser.add_argument("--compile-peer", action="store_true", help="run transformers compiled too; the faster counts")
    parser.add_argument("--no-recompute", action="store_true", help="keep the activations of long sequences too")
    parser.add_argument("--peak", type=float, metavar="TFLOPS", help="the maker's figure, to give a share of")
    args = parser.parse_args()
    launch.init_distributed()
    torch.manual_seed(0)
    workloads = [[int(number) for number in workload.split("x")] for workload in args.workloads]
    print_table([compare(family, batch, length, args) for family in args.models for batch, length in workloads])
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()

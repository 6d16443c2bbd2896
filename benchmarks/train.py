"""Training speed beside transformers: forward, backward, clipping and AdamW on the same model and the same tokens.

usage: python benchmarks/train.py [--models gpt2 llama] [--workloads 4x1024 1x8192] [--documents 1000] [--compile-peer]

The ratio is to the fastest way to run transformers. Packed documents can be given to it as one row, for which it builds
a dense mask, or one document at a time with the gradients added up. `--models mixtral` has 8 experts, of which a token
takes 2. Neither side adds a balance loss, since transformers defines it differently.

Both sides run in one process. Unless a run recomputes, Lockstep's engine on the CPU has glibc keep freed pages for the
whole process, so transformers gains from that too. parts.py has the commands for each target.
"""

import argparse
import copy
import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from common import (
    Shape,
    compiled_copy,
    fastest_peer,
    matmul_ceiling,
    our_config,
    peer_model,
    print_table,
    race,
    ratio_cell,
    warm_up,
    weights_of,
    with_expert_loop,
)
from step_profile import profile_rows
from torch import Tensor

from megatron.checkpointing.native import MASTER
from megatron.config import ModelConfig
from megatron.config.run import OptimizerConfig
from megatron.model import GPTModel
from megatron.parallel import Mesh, launch
from megatron.parallel.initialization import UNINITIALIZED
from megatron.training.engine import Engine
from megatron.training.sizes import flops_per_token

RATE = 1e-4
RECOMPUTE_FROM = 8192  # sequences this long run with full recomputation on both sides
Step = Callable[[], tuple[float, float]]  # gives the loss and the gradient norm


def document_lengths(tokens: int, typical: int) -> list[int]:
    """Random, from a half to one and a half times `typical`. The last document ends with the row."""
    lengths: list[int] = []
    while left := tokens - sum(lengths):
        lengths.append(min(left, int(torch.randint((typical + 1) // 2, typical * 3 // 2 + 1, ()))))
    return lengths


def packed_positions(documents: Sequence[int], text: Tensor) -> Tensor:
    return torch.cat([torch.arange(length, device=text.device) for length in documents]).repeat(len(text), 1)


def our_engine(config: ModelConfig, peer: torch.nn.Module, mesh: Mesh, zero_stage: int = 0) -> Engine:
    """With the peer's weights."""
    with UNINITIALIZED.as_default():
        engine = Engine(lambda: GPTModel(config, mesh=mesh), config, OptimizerConfig(zero_stage=zero_stage), mesh)
    engine.load({MASTER: weights_of(peer)})
    return engine


def our_step(
    config: ModelConfig,
    peer: torch.nn.Module,
    text: Tensor,
    *,
    documents: Sequence[int] = (),
    ulysses: int = 1,
    context: int = 1,
    zero_stage: int = 0,
) -> Step:
    """What pretrain_gpt.py runs, DeepSpeed engine included. `documents` are the lengths of those in each row."""
    mesh = Mesh(sp=ulysses, cp=context)
    engine = our_engine(config, peer, mesh, zero_stage)
    ids, labels = (mesh.split(part, dim=1, config=config) for part in (text[:, :-1], text[:, 1:]))
    inputs = {"labels": labels, "loss_mask": torch.ones_like(text[:, 1:]), "sequence_length": text.size(1) - 1}
    if documents:
        positions = packed_positions(documents, text)
        inputs["position_ids"] = mesh.split(positions, dim=1, config=config)
        inputs["attention_mask"] = (positions == 0).cumsum(1)

    def step() -> tuple[float, float]:
        loss, _ = engine(ids, **inputs)
        engine.backward(loss, 1)
        return loss.item(), engine.step(RATE, 0.0).grad_norm

    return step


def clip_gradients(parameters: Sequence[Tensor]) -> Tensor:
    """Returns their norm. On the CPU, torch's norm of a whole large tensor is too inexact, so this goes by rows."""
    if parameters[0].is_cuda:
        return torch.nn.utils.clip_grad_norm_(parameters, 1.0)
    rows = [each.grad.norm(dim=-1).flatten() for each in parameters if each.grad is not None]
    norm = torch.cat(rows).double().norm().float()
    torch.nn.utils.clip_grads_with_norm_(parameters, 1.0, norm)
    return norm


def bare_step(model: torch.nn.Module, losses: Sequence[Callable[[], Tensor]]) -> Step:
    """A step without an engine, on the sum of these micro-batches' losses."""
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0.0, fused=True)

    def step() -> tuple[float, float]:
        parts = []
        for compute in losses:
            loss = compute()
            loss.backward()
            parts.append(loss.detach())
        norm = clip_gradients(list(model.parameters()))
        optimizer.step()
        optimizer.zero_grad()
        return sum(part.item() for part in parts), norm.item()

    return step


def peer_loss(peer: Callable[..., Any], ids: Tensor, labels: Tensor, targets: int, positions: Tensor | None) -> Tensor:
    """These tokens' share of the mean over `targets` tokens."""
    options = {"position_ids": positions, "num_items_in_batch": targets, "use_cache": False}
    return peer(ids, labels=ids, shift_labels=labels, **options).loss


def peer_step(peer: torch.nn.Module, text: Tensor, *, documents: Sequence[int] = (), apart: bool = False) -> Step:
    """transformers finds the documents of a row by their positions. With `apart`, each is a micro-batch instead."""
    ids, labels = text[:, :-1], text[:, 1:]
    lengths = list(documents) if apart else [ids.size(1)]
    positions = packed_positions(documents, text) if documents and not apart else None
    losses = [
        partial(peer_loss, peer, own_ids.contiguous(), own_labels.contiguous(), labels.numel(), positions)
        for own_ids, own_labels in zip(ids.split(lengths, 1), labels.split(lengths, 1), strict=True)
    ]
    return bare_step(peer, losses)


def peer_ways(peer: torch.nn.Module, text: Tensor, documents: Sequence[int], *, compiled: bool) -> dict[str, Step]:
    """Each way trains a copy of its own."""
    ways = {"eager": peer_step(peer, text, documents=documents)}
    if compiled:
        ways["compiled"] = peer_step(compiled_copy(peer), text, documents=documents)
    if hasattr(peer.config, "num_local_experts"):
        # Its third way, batched_mm, copies an expert's weights for each token: 16 GB for one layer of the small model.
        ways["eager, expert loop"] = peer_step(with_expert_loop(peer), text, documents=documents)
        if compiled:
            ways["compiled, expert loop"] = peer_step(compiled_copy(with_expert_loop(peer)), text, documents=documents)
    if documents:
        ways["eager, by document"] = peer_step(copy.deepcopy(peer), text, documents=documents, apart=True)
    if documents and compiled:
        any_length = compiled_copy(peer, dynamic=True)
        ways["compiled, by document"] = peer_step(any_length, text, documents=documents, apart=True)
    return ways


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
    documents = document_lengths(length, args.documents) if args.documents else []
    torch.compiler.reset()  # the graphs of earlier rows would count towards its limit of recompilations
    ours = our_step(config, peer, text, documents=documents)
    peers = peer_ways(peer, text, documents, compiled=args.compile_peer)
    result, expected = ours(), warm_up(peers)
    for other in expected.values():
        require_agreement(result, other)

    ceiling = matmul_ceiling(config.params_dtype, device)
    our_seconds, others = race(ours, {way: peers[way] for way in expected}, args.rounds)
    peer_seconds, peer_cell = fastest_peer(others, batch * length)
    if args.profile:
        fastest = min(others, key=lambda way: statistics.median(others[way]))
        print_table(profile_rows({"Lockstep": ours, fastest: peers[fastest]}, args.rounds))
    speed = batch * length / statistics.median(our_seconds)
    flops = speed * sum(tokens * flops_per_token(config, tokens) for tokens in documents or [length]) / length
    tokens_cell = f"{batch} x {length:,}"
    if documents:
        tokens_cell += f", in {len(documents)} documents"
    if recompute:
        tokens_cell += ", full recomputation"
    row = {
        "Model": family + f" {args.size}" * (args.size != "small") + ", compiled" * args.compile,
        "Tokens": tokens_cell,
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
    parser.add_argument("--models", nargs="+", choices=["gpt2", "llama", "mixtral"], default=["gpt2", "llama"])
    parser.add_argument("--size", choices=Shape.NAMED, default="small")
    parser.add_argument("--workloads", nargs="+", default=["4x1024", "1x8192"], metavar="BATCHxLENGTH")
    parser.add_argument("--documents", type=int, metavar="TOKENS", help="pack each row with ones of about this length")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--compile", action="store_true", help="compile Lockstep's layers")
    parser.add_argument("--compile-peer", action="store_true", help="run transformers compiled too; the faster counts")
    parser.add_argument("--no-recompute", action="store_true", help="keep the activations of long sequences too")
    parser.add_argument("--peak", type=float, metavar="TFLOPS", help="the maker's figure, to give a share of")
    parser.add_argument("--profile", action="store_true", help="also split each side's step on the CPU by kind of work")
    args = parser.parse_args()
    if args.documents is not None and args.documents < 1:
        parser.error(f"--documents must be at least 1, not {args.documents}")
    launch.init_distributed()
    torch.manual_seed(0)
    workloads = [[int(number) for number in workload.split("x")] for workload in args.workloads]
    print_table([compare(family, batch, length, args) for family in args.models for batch, length in workloads])
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()

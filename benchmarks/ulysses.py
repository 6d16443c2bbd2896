"""Training a Llama over Ulysses ranks with ZeRO-1, beside transformers with DeepSpeed's `UlyssesSPAttentionHF`.

usage: torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 benchmarks/ulysses.py [--length 8192]

The ratio is to the faster of the eager and the compiled peer. The ranks' sum is the speed that they reach together when
each trains Lockstep's model on a whole sequence of its own, with no engine and no messages.

Both sides run in the same processes, on one machine. What Lockstep's engine sets for a whole process therefore holds
for the peer too: glibc keeps freed pages, and ZeRO shares new weights by broadcasts, which spare gloo a copy.
"""

import argparse
import copy
import statistics
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from common import (
    Shape,
    compiled_copy,
    fastest_peer,
    matmul_ceiling,
    our_config,
    peer_model,
    print_table,
    ratio_cell,
    start_local_ranks,
    take_turns,
    warm_up,
    weights_of,
)
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from step_profile import profile_rows
from torch import Tensor
from train import RATE, Step, bare_step, our_step, peer_loss, require_agreement

from megatron.config import ModelConfig
from megatron.model import GPTModel
from megatron.parallel import Mesh, launch
from megatron.parallel.slices import load_logical
from megatron.training.sizes import flops_per_token


def sum_over_ranks(number: float) -> float:
    total = torch.tensor(number, dtype=torch.float64, device=launch.local_device())
    dist.all_reduce(total)
    return total.item()


def zero_engine(peer: Any, text: Tensor, mpu: Any) -> Any:
    ranks = dist.get_world_size()
    config = {
        "train_micro_batch_size_per_gpu": len(text),
        "sequence_parallel_size": ranks,
        "gradient_clipping": 1.0,
        # The default bucket takes 2 GB in every step.
        "zero_optimization": {"stage": 1, "reduce_bucket_size": min(peer.num_parameters(), 500_000_000)},
        "bf16": {"enabled": peer.dtype == torch.bfloat16},
    }
    optimizer = torch.optim.AdamW(peer.parameters(), RATE, weight_decay=0.0, fused=True)
    return deepspeed.initialize(model=peer, optimizer=optimizer, config=config, mpu=mpu)[0]


def deepspeed_step(peer: Any, text: Tensor, mpu: Any) -> Step:
    ranks, targets, engine = dist.get_world_size(), text[:, 1:].numel(), zero_engine(peer, text, mpu)
    whole = text[:, :-1], text[:, 1:], torch.arange(text.size(1) - 1, device=text.device).expand(len(text), -1)
    ids, labels, positions = (tensor.chunk(ranks, 1)[dist.get_rank()].contiguous() for tensor in whole)

    def step() -> tuple[float, float]:
        loss = peer_loss(engine, ids, labels, targets, positions)
        engine.backward(loss)  # DeepSpeed adds up the gradients of a sequence's ranks
        engine.step()
        return sum_over_ranks(loss.item()), float(engine.get_global_grad_norm())

    return step


def lone_step(config: ModelConfig, peer: Any, text: Tensor) -> Step:
    model = GPTModel(config, mesh=Mesh.single()).to(text.device)
    load_logical(model, weights_of(peer))
    ids, labels = text[:, :-1], text[:, 1:]
    return bare_step(model, [lambda: model(ids, labels=labels, loss_mask=torch.ones_like(labels))[0]])


def compare(args: argparse.Namespace) -> dict[str, str]:
    device, shape, ranks = launch.local_device(), Shape.NAMED[args.size], dist.get_world_size()
    config = our_config("llama", shape, args.length, recompute=False, bf16=device.type == "cuda")
    peer, text = peer_model(config), torch.randint(shape.words, (1, args.length + 1)).to(device)
    ours, alone = our_step(config, peer, text, ulysses=ranks, zero_stage=1), lone_step(config, peer, text)
    mpu = UlyssesSPAttentionHF.register_with_transformers(
        peer, "sdpa", ranks, len(text), seq_length=args.length, seq_length_is_variable=False
    )
    peers = {"eager": deepspeed_step(copy.deepcopy(peer), text, mpu)}
    if not args.eager_peer:
        peers["compiled"] = deepspeed_step(compiled_copy(peer), text, mpu)
    result, expected = ours(), warm_up(peers)
    for other in (*expected.values(), alone()):
        require_agreement(result, other)

    dist.barrier()
    ceiling = sum_over_ranks(matmul_ceiling(config.params_dtype, device))
    # Without the barrier, a rank that is the first to finish alone would wait within the next step's time.
    turns = [ours, *(peers[way] for way in expected), alone, dist.barrier]
    our_seconds, *others, lone_seconds, _ = take_turns(turns, args.rounds)
    peer_seconds, peer_cell = fastest_peer(dict(zip(expected, others, strict=True)), args.length)
    if args.profile:
        rows = profile_rows({"Lockstep": ours, **{way: peers[way] for way in expected}}, args.rounds)
        if dist.get_rank() == 0:
            print_table(rows)
    speed = args.length / statistics.median(our_seconds)
    ranks_sum = sum_over_ranks(args.length / statistics.median(lone_seconds))
    return {
        "Model": f"llama {args.size}",
        "Tokens": f"1 x {args.length:,}, over {ranks} ranks",
        "Lockstep, tokens/s": f"{speed:,.0f}",
        "DeepSpeed's Ulysses": peer_cell,
        "Ratio (range)": ratio_cell(our_seconds, peer_seconds),
        "Share of the ranks' sum": f"{speed / ranks_sum:.0%} of {ranks_sum:,.0f} tokens/s",
        "Share of ceiling": f"{speed * flops_per_token(config, args.length) / ceiling:.0%} "
        f"of {ceiling / 1e9:,.0f} GFLOP/s",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=Shape.NAMED, default="small")
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--eager-peer", action="store_true", help="leave out the compiled peer")
    parser.add_argument("--profile", action="store_true", help="also split each side's step on the CPU by kind of work")
    args = parser.parse_args()
    if (ranks := launch.world_size()) == 1:
        parser.error("Ulysses needs several ranks; start this with torchrun --nproc-per-node 2")
    if args.length % ranks:
        parser.error(f"DeepSpeed needs a --length that is a multiple of the {ranks} ranks, not {args.length}")
    start_local_ranks()
    row = compare(args)
    if dist.get_rank() == 0:
        print_table([row])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

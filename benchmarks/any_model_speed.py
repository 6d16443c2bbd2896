"""One transformers Llama under ZeRO-1, split by `init_sequence_parallel` and by DeepSpeed's `UlyssesSPAttentionHF`.

usage: torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 benchmarks/any_model_speed.py [--alone SIDE]

Both sides run eagerly and take turns. With --alone, one side runs two steps and gives its peak memory instead.
"""

import argparse
import copy
import statistics
from typing import Any

import torch
import torch.distributed as dist
from common import Shape, our_config, peer_model, print_table, ratio_cell, start_local_ranks, take_turns
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from torch import Tensor
from train import Step, require_agreement
from ulysses import deepspeed_step, zero_engine

import megatron
from megatron.any_model import interface
from megatron.parallel import Mesh, launch
from megatron.training import zero


def our_step(model: Any, text: Tensor) -> Step:
    mesh = Mesh(sp=dist.get_world_size())
    engine = zero_engine(megatron.init_sequence_parallel(model, mesh), text, zero.mpu(mesh))

    def step() -> tuple[float, float]:
        loss = engine(input_ids=text[:, :-1], shift_labels=text[:, 1:]).loss
        engine.backward(loss)
        engine.step()
        return loss.item(), float(engine.get_global_grad_norm())

    return step


def their_step(model: Any, text: Tensor) -> Step:
    options = {"seq_length": text.size(1) - 1, "seq_length_is_variable": False}
    mpu = UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", dist.get_world_size(), len(text), **options)
    interface.register()  # DeepSpeed may have replaced every registered attention function
    return deepspeed_step(model, text, mpu)


SIDES = {"lockstep": our_step, "deepspeed": their_step}


def measure(args: argparse.Namespace) -> dict[str, str]:
    device, shape = launch.local_device(), Shape.NAMED[args.size]
    model = peer_model(our_config("llama", shape, args.length, recompute=False, bf16=device.type == "cuda"))
    text = torch.randint(shape.words, (1, args.length + 1)).to(device)
    if args.alone:
        take_turns([SIDES[args.alone](model, text)], 2)
        peak = max(Mesh().world.gather_ints(launch.peak_memory()))
        return {"Side": args.alone, "Peak memory of a rank, MiB": f"{peak / 2**20:,.0f}"}
    ours, theirs = (make(copy.deepcopy(model), text) for make in SIDES.values())
    require_agreement(ours(), theirs())
    our_seconds, their_seconds = take_turns([ours, theirs], args.rounds)
    return {
        "Lockstep, tokens/s": f"{args.length / statistics.median(our_seconds):,.0f}",
        "DeepSpeed's Ulysses, tokens/s": f"{args.length / statistics.median(their_seconds):,.0f}",
        "Ratio (range)": ratio_cell(our_seconds, their_seconds),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=Shape.NAMED, default="small")
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--alone", choices=SIDES)
    args = parser.parse_args()
    if launch.world_size() == 1 or args.length % launch.world_size():
        parser.error("start this with torchrun, on two or more ranks whose number divides --length")
    start_local_ranks()
    zero.connect()
    row = measure(args)
    if dist.get_rank() == 0:
        print_table([row])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

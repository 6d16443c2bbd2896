"""Decode attention beside torch's SDPA. Ours also applies rotary and appends to the cache; torch's only attends.

usage: python benchmarks/decode_attention.py [--heads 9] [--key-value-heads 3] [--size 64] [--keys 4096] [--rounds 9]

Each round goes through 512 MiB of different caches, as a model's layers do, so that none stays in the processor's.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from common import bandwidth_ceiling, print_table, ratio_cell, take_turns

from megatron.kernels.decoding import availability, bind_attention
from megatron.parallel import launch


def run_all(calls: Sequence[Callable[[], object]]) -> None:
    for call in calls:
        call()


def compare(version: str, args: argparse.Namespace) -> dict[str, str]:
    device = launch.local_device()
    random = partial(torch.randn, device=device, dtype=torch.bfloat16 if device.type == "cuda" else torch.float32)
    query, (key, value) = (
        random(args.batch, args.heads, args.size),
        random(2, args.batch, args.key_value_heads, args.size),
    )
    caches = [random(2, args.keys, *key.shape) for _ in range(max(1, 2**29 // (2 * args.keys * key.nbytes)))]
    output, length = torch.empty_like(query), torch.tensor([args.keys - 1], device=device)
    # A turn by zero costs what any other does, and leaves the two sides comparable.
    angles = torch.zeros(1, args.size // 2, device=device)
    bind = partial(bind_attention, query, key, value, rotation=(angles.cos(), angles.sin()), backend=version)
    ours = [bind(cache[0], cache[1], length, output) for cache in caches]
    run_all(ours)
    # torch gets the layout that transformers gives it, with each head's keys together.
    sdpa = partial(F.scaled_dot_product_attention, query[:, :, None], enable_gqa=True)
    theirs = [partial(sdpa, *cache.permute(0, 2, 3, 1, 4).contiguous()) for cache in caches]
    run_all(theirs)
    torch.testing.assert_close(output, theirs[-1]()[:, :, 0], rtol=0, atol=1e-5 if output.is_cpu else 1e-2)

    ceiling = bandwidth_ceiling(device)
    seconds = take_turns([partial(run_all, ours), partial(run_all, theirs)], args.rounds)
    speeds = [len(caches) * caches[0].nbytes / statistics.median(side) for side in seconds]
    return {
        "Heads": f"{args.heads} query and {args.key_value_heads} K/V of {args.size}, {args.keys:,} keys",
        "Version": version,
        "Lockstep, GB/s": f"{speeds[0] / 1e9:,.1f}",
        "torch SDPA": f"{speeds[1] / 1e9:,.1f}",
        "Ratio (range)": ratio_cell(*seconds),
        "Share of bandwidth": f"{speeds[0] / ceiling:.0%} of {ceiling / 1e9:,.0f} GB/s",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"batch": 1, "heads": 9, "key-value-heads": 3, "size": 64, "keys": 4096, "rounds": 9}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    torch.manual_seed(0)
    print_table([compare(name, args) for name, reason in availability(launch.local_device()).items() if not reason])


if __name__ == "__main__":
    main()

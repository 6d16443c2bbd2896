"""FPDT beside the default path and transformers: a Llama with full recomputation on one device.

Memory is the peak of one training step, in a process of its own for each run. Speed is measured in turns.
Without arguments: the small model from 8K to 32K tokens, or on a GPU with 70 GiB the 1B model up to 512K.
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import torch
from common import Shape, our_config, peer_model, print_table, ratio_cell, take_turns
from train import Step, our_step, peer_step, require_agreement

from megatron.parallel import launch

SIDES = ("transformers", "default", "fpdt", "fpdt-offload")


def make_step(side: str, args: argparse.Namespace, length: int) -> Step:
    """Every side gets the same weights and tokens."""
    launch.init_distributed()
    torch.manual_seed(0)
    device, shape = launch.local_device(), Shape.NAMED[args.size]
    config = our_config("llama", shape, length, recompute=True, bf16=device.type == "cuda")
    peer, text = peer_model(config), torch.randint(shape.words, (1, length + 1)).to(device)
    if side == "transformers":
        return peer_step(peer, text)
    chunked = replace(
        config,
        ds_sequence_parallel_fpdt=side != "default",
        ds_sequence_parallel_fpdt_chunk_size=args.chunk_size,
        ds_sequence_parallel_fpdt_offloading=side == "fpdt-offload",
    )
    return our_step(chunked, peer, text)


def one_step(side: str, args: argparse.Namespace, length: int) -> tuple[int, float, tuple[float, float]] | None:
    """Peak bytes, seconds and (loss, gradient norm), or None if it does not fit."""
    try:
        step = make_step(side, args, length)
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()  # the peer that gave the weights is gone
        start = time.perf_counter()
        result = step()
    except torch.OutOfMemoryError:
        return None
    return launch.peak_memory(), time.perf_counter() - start, result


def memory_rows(args: argparse.Namespace) -> list[dict[str, str]]:
    rows = []
    first_results: dict[int, tuple[float, float]] = {}
    for side in args.sides:
        row, peaks = {"Path": side}, {}
        for length in sorted(args.lengths):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                run = pool.submit(one_step, side, args, length).result()
            row[f"{length:,} tokens"] = "does not fit"
            if run:
                peaks[length], seconds, result = run
                require_agreement(result, first_results.setdefault(length, result))
                row[f"{length:,} tokens"] = f"{peaks[length] / 2**20:,.0f} MiB, {seconds:,.0f} s"
        growth = "-"
        if len(peaks) > 1:
            growth = f"{(peaks[max(peaks)] - peaks[min(peaks)]) / (max(peaks) - min(peaks)) / 1000:.1f} KB"
        rows.append(row | {"For each added token": growth})
    return rows


def speed_rows(args: argparse.Namespace) -> list[dict[str, str]]:
    steps = [make_step(side, args, args.speed_length) for side in SIDES[1:]]
    expected, *others = (step() for step in steps)  # the warm-up
    for result in others:
        require_agreement(result, expected)
    seconds = take_turns(steps, args.rounds)
    rows = []
    for side, times in zip(SIDES[1:], seconds, strict=True):
        rows.append(
            {
                "Path": side,
                f"Tokens/s at {args.speed_length:,}": f"{args.speed_length / statistics.median(times):,.0f}",
                "Ratio to default (range)": ratio_cell(times, seconds[0]),
            }
        )
    return rows


def main() -> None:
    is_large = torch.cuda.is_available() and torch.cuda.get_device_properties(0).total_memory > 70 * 2**30
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=Shape.NAMED, default="1b" if is_large else "small")
    parser.add_argument("--lengths", nargs="*", type=int, default=[16384, 32768, 524288] if is_large else [8192, 32768])
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES if is_large else SIDES[:3])
    parser.add_argument("--chunk-size", type=int, default=16384 if is_large else 2048)
    parser.add_argument("--speed-length", type=int, default=131072 if is_large else 8192)
    parser.add_argument("--rounds", type=int, default=5, help="0 leaves out the speed, as no --lengths does the memory")
    args = parser.parse_args()
    if args.lengths:
        print_table(memory_rows(args))
    if args.rounds:
        print()
        print_table(speed_rows(args))
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()

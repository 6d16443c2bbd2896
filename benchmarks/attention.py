"""Attention, forward and backward: plain causal beside torch's fastest back end, and masked beside FlexAttention.

usage: python benchmarks/attention.py [--masks causal documents padding] [--backends auto triton] [--length 16384]

FlexAttention has no backward pass on the CPU, so there the masked peer is SDPA with a dense mask. Each side's inputs
are contiguous in the layout that it prefers.
"""

import argparse
import operator
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from common import matmul_ceiling, print_table, ratio_cell, take_turns
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from megatron.kernels import Mask, attention, backends
from megatron.parallel import launch

MASKS = ("causal", "documents", "padding")
# Between two readings of the clock, so that a GPU is not timed while it waits for Python.
CALLS = 5 if torch.cuda.is_available() else 1
Attend = Callable[..., Tensor]


class Side:
    """One implementation with its own copy of q, k, v and the output's gradient, in the layout that it prefers."""

    def __init__(self, attend: Attend, tensors: Tensor, sequence_dim: int) -> None:
        *inputs, self.grad = (tensor.movedim(0, sequence_dim).contiguous() for tensor in tensors)
        self.attend, self.inputs = attend, [tensor.detach().requires_grad_() for tensor in inputs]
        output = attend(*self.inputs)  # the warm-up
        results = output.detach(), *torch.autograd.grad(output, self.inputs, self.grad)
        self.results = [tensor.movedim(sequence_dim, 0) for tensor in results]
        self.outputs: list[Tensor] = []

    def forward(self) -> None:
        self.outputs = [self.attend(*self.inputs) for _ in range(CALLS)]

    def backward(self) -> None:
        while self.outputs:
            torch.autograd.grad(self.outputs.pop(), self.inputs, self.grad)


def segments(kind: str, batch: int, length: int) -> Tensor:
    """One document in each row, eight of random lengths, or one that fills half to all of the row."""
    at = torch.arange(length)
    if kind == "documents":
        return (at[:, None] >= torch.randint(length, (batch, 1, 7))).sum(2) + 1
    return (at < torch.randint(length // 2 if kind == "padding" else length, length + 1, (batch, 1))).long()


def sdpa_peers(tensors: Tensor) -> dict[str, Side]:
    def attend(backend: SDPBackend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(query, key, value, is_causal=True)

    peers = {}
    others = [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION] if tensors.is_cuda else []
    for backend in (SDPBackend.FLASH_ATTENTION, *others):
        name = f"SDPA {backend.name.removesuffix('_ATTENTION').lower()}"
        try:
            peers[name] = Side(partial(attend, backend), tensors, 2)
        except RuntimeError as error:
            print(f"{name} is left out: {error}")
    return peers


def flex(ids: Tensor) -> Attend:
    def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (ids[row, query] == ids[row, key]) & (ids[row, query] != 0)

    blocks = create_block_mask(visible, len(ids), None, ids.size(1), ids.size(1), ids.device)
    return partial(torch.compile(flex_attention, dynamic=False), block_mask=blocks)


def masked_peers(tensors: Tensor, ids: Tensor) -> dict[str, Side]:
    if tensors.is_cuda:
        return {"FlexAttention": Side(flex(ids), tensors, 2)}
    dense = ((ids[:, :, None] == ids[:, None]) & (ids[:, None] != 0)).tril()[:, None]
    return {"SDPA, dense mask": Side(partial(F.scaled_dot_product_attention, attn_mask=dense), tensors, 2)}


def compare(kind: str, names: list[str], args: argparse.Namespace) -> list[dict[str, str]]:
    device = launch.local_device()
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    tensors = torch.randn(4, args.length, args.batch, args.heads, args.size, dtype=dtype, device=device)
    ids = segments(kind, args.batch, args.length).to(device)
    mask = Mask() if kind == "causal" else Mask(query_segments=ids, key_segments=ids)
    peers = sdpa_peers(tensors) if kind == "causal" else masked_peers(tensors, ids)
    sides = peers | {name: Side(partial(attention, mask=mask, backend=name), tensors, 0) for name in names}
    for name, side in sides.items():
        for one, other in zip(side.results, next(iter(peers.values())).results, strict=True):
            if not torch.dist(one.float(), other.float()) <= (2e-2 if one.is_cuda else 1e-5) * other.float().norm():
                raise SystemExit(f"{name} and {next(iter(peers))} disagree with the {kind} mask")

    ceiling = matmul_ceiling(dtype, device)
    seconds = take_turns([step for side in sides.values() for step in (side.forward, side.backward)], args.rounds)
    # Only visible pairs count. Forward has two matrix products, and backward five.
    pairs = sum(row[row != 0].bincount().square().sum().item() for row in ids) / 2
    forward, backward = seconds[::2], seconds[1::2]
    both = [list(map(operator.add, *halves)) for halves in zip(forward, backward, strict=True)]
    rows = []
    for direction, products, found in (("forward", 2, forward), ("backward", 5, backward), ("both", 7, both)):
        times, work = dict(zip(sides, found, strict=True)), CALLS * products * 2 * pairs * args.heads * args.size
        speeds = {name: work / statistics.median(each) for name, each in times.items()}
        peer = max(peers, key=speeds.__getitem__)
        rows += [
            {
                "Mask": f"{kind}, {args.batch} x {args.length:,}, {args.heads} heads of {args.size}",
                "Pass": direction,
                "Back end": name,
                "Lockstep, GFLOP/s": f"{speeds[name] / 1e9:,.1f}",
                "Peer": f"{speeds[peer] / 1e9:,.1f} ({peer})",
                "Ratio (range)": ratio_cell(times[name], times[peer]),
                "Share of ceiling": f"{speeds[name] / ceiling:.0%} of {ceiling / 1e9:,.0f} GFLOP/s",
            }
            for name in names
        ]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--masks", nargs="+", choices=MASKS, default=MASKS)
    reasons = {"auto": None} | backends.availability(launch.local_device())
    parser.add_argument("--backends", nargs="+", choices=reasons, default=["auto", "triton"])
    length = 16384 if torch.cuda.is_available() else 512
    for name, default in {"batch": 2, "length": length, "heads": 16, "size": 128, "rounds": 9}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    for name in args.backends:
        if reasons[name]:
            print(f"{name} is left out: {reasons[name]}")
    if not (names := [name for name in args.backends if not reasons[name]]):
        raise SystemExit("no back end is left to measure")
    torch.manual_seed(0)
    print_table([row for kind in args.masks for row in compare(kind, names, args)])


if __name__ == "__main__":
    main()

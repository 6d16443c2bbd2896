"""Turns the traced work into seconds on a given device, and the messages into bytes within and between machines."""

from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron.config.devices import Device
from megatron.planning.tracing.fake_tensors import Listener
from megatron.planning.tracing.memory import DEVICE, HOST, Memory
from megatron.planning.tracing.work import Message, Work, tensors_in

# The entries of a cost. The two in the background hold a pass up only if they take longer than the pass does.
SECONDS, BACKGROUND_MESSAGES, BACKGROUND_COPIES, SENT_WITHIN, SENT_BETWEEN = range(5)
KERNEL_SECONDS = 4e-6  # from one kernel to the next on a GPU
CPU_OPERATOR_SECONDS = 15e-6  # in Python and in torch's dispatcher
MESSAGE_SECONDS = {"link": 15e-6, "network": 40e-6, "gloo": 200e-6}  # before a collective's first byte
HOST_BANDWIDTH = 10e9  # bytes/s at which a GPU rank's host passes over its memory, as for --cpu-optimizer


class Clock(Listener):
    def __init__(self, device: Device, dtype: torch.dtype, ranks_per_node: int, memory: Memory) -> None:
        self.totals = [0.0] * 5
        self.flops = 0  # of the matrix products
        self._device, self._ranks_per_node, self._memory = device, ranks_per_node, memory
        self._product_rate, self._attention_rate = flop_rates(device, dtype)
        self._gap = CPU_OPERATOR_SECONDS if device.is_cpu else KERNEL_SECONDS
        self._is_on_side_stream = False
        self._groups_busy_until: dict[Any, float] = {}
        self._arrivals: dict[int, float] = {}  # by the id of the storage that a message fills

    def read(self) -> np.ndarray:
        return np.array(self.totals)

    def add(self, cost: np.ndarray) -> None:
        self.totals = [total + part for total, part in zip(self.totals, cost.tolist(), strict=True)]

    def attend(self, flops: float) -> None:
        """Only the caller of a fused kernel knows how many scores its mask hides."""
        self.totals[SECONDS] += flops / self._attention_rate

    def run(self, work: Work) -> None:
        if work.copied:
            entry = BACKGROUND_COPIES if self._is_on_side_stream else SECONDS
            self.totals[entry] += work.copied / (1e9 * self._device.host_link)
        elif work.place == HOST:
            self.totals[SECONDS] += work.moved / HOST_BANDWIDTH
        else:
            self.flops += work.flops
            moving = 0 if work.is_attention else work.moved / (1e9 * self._device.bandwidth)
            self.totals[SECONDS] += self._gap + max(moving, work.flops / self._product_rate)

    def uses_side_stream(self, is_used: bool) -> None:
        self._is_on_side_stream = is_used

    def send(self, message: Message, result: Any) -> None:
        nodes = _nodes_of_ranks(message.group, self._ranks_per_node)
        if len(nodes) == 1 or message.kind in ("send", "receive"):  # a pipeline's are counted with its hidden states
            return
        if message.kind in ("all-gather", "reduce-scatter") and (message.takes_list or self._device.is_cpu):
            self._memory.touch(DEVICE, message.size)  # the back end's own copy
            if self._memory.heap:
                self._memory.heap.allocate_for_a_while(message.size)
        within, between = _bytes_sent(message, nodes)
        self.totals[SENT_WITHIN] += within
        self.totals[SENT_BETWEEN] += between
        seconds = transfer_seconds(self._device, within, between)
        if self._device.is_cpu:  # the cores that compute also send
            self.totals[SECONDS] += seconds
        elif message.is_awaited:
            start = max(self.totals[SECONDS], self._groups_busy_until.get(message.group, 0))
            self._groups_busy_until[message.group] = start + seconds
            self._arrivals[id(tensors_in(result)[0].untyped_storage())] = start + seconds
        else:
            is_background = message.is_background or self._is_on_side_stream
            self.totals[BACKGROUND_MESSAGES if is_background else SECONDS] += seconds

    def await_message(self, result: Tensor) -> None:
        self.totals[SECONDS] = max(self.totals[SECONDS], self._arrivals.pop(id(result.untyped_storage()), 0))


def flop_rates(device: Device, dtype: torch.dtype) -> tuple[float, float]:
    """Per second, of matrix products and of attention."""
    if dtype == torch.float32 and not device.is_cpu:
        return 1e12 * device.fp32_tflops, 1e12 * device.fp32_tflops
    return 1e12 * device.tflops, 1e12 * device.attention_tflops


def transfer_seconds(device: Device, within: float, between: float) -> float:
    """The two kinds of link work at the same time."""
    latency = MESSAGE_SECONDS["gloo" if device.is_cpu else "network" if between else "link"]
    return latency + max(within / device.link, between / device.network) / 1e9


@cache
def _nodes_of_ranks(group: Any, ranks_per_node: int) -> tuple[int, ...]:
    """The traced rank is the first of each of its groups, but for the pipeline's."""
    return tuple(rank // ranks_per_node for rank in dist.get_process_group_ranks(group))


def _bytes_sent(message: Message, nodes: tuple[int, ...]) -> tuple[float, float]:
    """By one rank, within its machine and to others."""
    ranks, neighbours = len(nodes), nodes.count(nodes[0])
    if message.kind == "all-to-all":
        shares = message.shares or [1] * ranks
        sizes = [message.size * share / max(1, sum(shares)) for share in shares]
        if (
            not shares[0] and neighbours < ranks
        ):  # a step of the ring, in which some rank's partner is on another machine
            return 0, sum(sizes)
        return sum(sizes[1:neighbours]), sum(sizes[neighbours:])
    # In NCCL's rings the ranks of a machine share the bytes that leave it.
    sent = message.size * (ranks - 1) / ranks * (2 if message.kind == "all-reduce" else 1)
    between = sent / neighbours if neighbours < ranks else 0
    return sent - between, between

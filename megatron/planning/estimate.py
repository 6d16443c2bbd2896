"""Puts a run's step together from the traces of its stand-ins."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from megatron.config.run import RunConfig
from megatron.planning import cpu
from megatron.planning.machine import Machine
from megatron.planning.stand_ins import GroupKind, StandIns, group_kinds, micro_batch_count
from megatron.planning.tracing import clock
from megatron.planning.tracing.clock import BACKGROUND_COPIES, BACKGROUND_MESSAGES, SECONDS, SENT_BETWEEN, SENT_WITHIN
from megatron.planning.tracing.memory import DEVICE, HOST
from megatron.planning.tracing.timeline import END, START, Span, Timeline

GPU_PROCESS_BYTES = 4 * 2**30  # assumed for the host memory of a rank's process, with CUDA's libraries


class Parts(NamedTuple):
    """The bytes on a rank's device at the moment of its peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    buffers: int


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """Each figure is of the rank for which it is highest."""

    parts: Parts
    host_bytes: int
    bytes_within_machines: int  # that a rank sends in a step
    bytes_between_machines: int
    step_seconds: float
    samples: int  # in a step

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts)


class _Piece(NamedTuple):
    """What the tokens add to one part of a pass. Bytes count from the moment before the part's forward pass."""

    kept: np.ndarray
    forward_peak: np.ndarray
    backward_peak: np.ndarray
    cost: np.ndarray  # of both directions

    def share(self, fraction: float) -> "_Piece":
        """Of a group that has too few layers. It keeps the same input."""
        return self._replace(backward_peak=self.backward_peak * fraction, cost=self.cost * fraction)


class _Rank(NamedTuple):
    parts: Parts
    host_bytes: int
    micro_batch: np.ndarray  # the cost of one, through all the rank's stages
    update: np.ndarray


def combine(run: RunConfig, stand_ins: StandIns, timelines: Sequence[Timeline], machine: Machine) -> Estimate:
    """`timelines` are those of `stand_ins.requests`."""
    states, (all_tokens, few_tokens, *whole) = timelines[: len(stand_ins.states)], timelines[len(stand_ins.states) :]
    activations = _Activations(run, stand_ins.groups, all_tokens, few_tokens)
    ranks = [_one_rank(run, state, activations, machine) for state in states]
    if whole:
        ranks = [_as_resident(rank, cpu.resident_bytes(each)) for rank, each in zip(ranks, whole, strict=True)]
    count = micro_batch_count(run)
    sent = max((count * rank.micro_batch + rank.update for rank in ranks), key=lambda cost: cost[SENT_WITHIN:].sum())
    return Estimate(
        parts=max((rank.parts for rank in ranks), key=sum),
        host_bytes=max(rank.host_bytes for rank in ranks),
        bytes_within_machines=int(sent[SENT_WITHIN]),
        bytes_between_machines=int(sent[SENT_BETWEEN]),
        step_seconds=_step_seconds(run, ranks, machine),
        samples=run.schedule.global_batch_size,
    )


class _Activations:
    def __init__(self, run: RunConfig, groups: list[GroupKind], all_tokens: Timeline, few_tokens: Timeline) -> None:
        self._model, self._groups, self.hidden_state = run.model, groups, all_tokens.hidden_state
        more, fewer = _pieces(all_tokens), _pieces(few_tokens)
        self._pieces = {part: _Piece(*map(np.subtract, more[part], fewer[part])) for part in more}

    def of_stage(self, layers: range) -> dict[int, _Piece]:
        """By part."""
        size, last = len(self._groups[0]), len(self._groups) - 1
        kinds = group_kinds(self._model, layers, size)
        pieces = {}
        for part, kind in enumerate(kinds):
            if part == 0 and kind == self._groups[0]:
                traced = 0
            elif part == len(kinds) - 1 and kind == self._groups[last]:
                traced = last
            else:
                traced = self._groups.index(kind, 1)
            pieces[part] = self._pieces[traced].share(min(1, len(layers) / size - part))
        start, end = self._pieces[START], self._pieces[END]
        if layers.start > 0:  # it receives what the embedding would have made
            start = _Piece(start.kept, start.kept, start.kept, 0 * start.cost)
        if layers.stop < self._model.num_layers:
            end = _Piece(*(0 * each for each in end))
        return pieces | {START: start, END: end}


def _pieces(timeline: Timeline) -> dict[int, _Piece]:
    """Of a step of one micro-batch."""
    spans = {(span.place.part, span.place.is_forward): span for span in timeline.spans if span.place}
    pieces = {}
    for (part, is_forward), forward in spans.items():
        if is_forward:
            start = forward.before
            # No gradient reaches a frozen embedding.
            backward = spans.get((part, False)) or Span(None, start, start, start, 0 * forward.cost)
            cost = forward.cost + backward.cost
            pieces[part] = _Piece(forward.after - start, forward.peak - start, backward.peak - start, cost)
    return pieces


def _one_rank(run: RunConfig, state: Timeline, activations: _Activations, machine: Machine) -> _Rank:
    pieces = [activations.of_stage(layers) for layers in state.layers]
    moments = list(_peaks(state, pieces))
    in_state, in_activations = max(moments, key=lambda moment: moment[0][DEVICE] + moment[1][DEVICE])
    parts = _parts(state, int(in_state[DEVICE]), max(0, int(in_activations[DEVICE])))
    host = int(max(first[HOST] + second[HOST] for first, second in moments))
    host += GPU_PROCESS_BYTES + (state.save_buffer if run.checkpoint.save else 0)

    count = len({span.place.call for span in state.spans if span.place}) // len(state.layers)
    micro_batch = np.sum([span.cost for span in state.spans if span.place], axis=0) / count
    micro_batch += np.sum([piece.cost for stage in pieces for piece in stage.values()], axis=0)
    micro_batch += _pipeline_messages(run, state, activations.hidden_state, machine)
    return _Rank(parts, host, micro_batch, np.sum([span.cost for span in state.spans if not span.place], axis=0))


def _as_resident(rank: _Rank, resident: int) -> _Rank:
    """On a CPU the buffers include the process itself, and the gaps between its tensors."""
    parts = rank.parts._replace(buffers=rank.parts.buffers + max(0, resident - sum(rank.parts)))
    return rank._replace(parts=parts, host_bytes=sum(parts))


def _peaks(state: Timeline, pieces: Sequence[dict[int, _Piece]]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """At each span's peak: the state, and the activations of the micro-batches that are then under way."""
    nothing = np.zeros(2)
    yield state.earlier_peak, nothing
    held: dict[int, np.ndarray] = {}  # by each forward pass that awaits its backward pass
    for _, spans in groupby(state.spans, lambda span: span.place and (span.place.call, span.place.is_forward)):
        for span in spans:
            if span.place is None:
                yield span.peak, nothing
                continue
            is_forward, call, stage, part = span.place
            piece = pieces[stage][part]
            if is_forward:
                yield span.peak, sum(held.values(), piece.forward_peak)
                held[call] = held.get(call, nothing) + piece.kept
            else:
                held[call] = held[call] - piece.kept
                yield span.peak, sum(held.values(), piece.backward_peak)
        if span.place and not span.place.is_forward:
            del held[span.place.call]


def _parts(state: Timeline, in_state: int, in_activations: int) -> Parts:
    """Gradients come and go within a step, so they are counted last."""
    weights = min(state.weights, in_state)
    optimizer = min(state.optimizer, in_state - weights)
    gradients = min(state.gradients, in_state - weights - optimizer)
    return Parts(weights, gradients, optimizer, in_activations, in_state - weights - optimizer - gradients)


def _pipeline_messages(run: RunConfig, state: Timeline, hidden_state: int, machine: Machine) -> np.ndarray:
    """The cost of a micro-batch's hidden states and their gradients."""
    cost, stages = np.zeros(5), run.parallel.pipeline_model_parallel_size
    if stages > 1:
        messages = min(2 * len(state.layers), stages * len(state.layers) - 1)  # with two ranks, each is at an end
        cost[SENT_BETWEEN if machine.ranks > machine.ranks_per_node else SENT_WITHIN] = messages * hidden_state
        seconds = clock.transfer_seconds(machine.device, cost[SENT_WITHIN], cost[SENT_BETWEEN])
        cost[SECONDS if machine.device.is_cpu else BACKGROUND_MESSAGES] = seconds
    return cost


def _step_seconds(run: RunConfig, ranks: Sequence[_Rank], machine: Machine) -> float:
    """The slowest stage sets the pace, and the first micro-batch has to pass through the others."""
    parallel, count = run.parallel, micro_batch_count(run)
    passes = [_seconds(rank.micro_batch) for rank in ranks]
    update = max(_seconds(rank.update) for rank in ranks)
    other_stages = parallel.pipeline_model_parallel_size - 1
    filling = other_stages * passes[0] / parallel.stages_per_rank(run.model.num_layers)
    alone = count * max(passes) + filling + update
    busy = count * (other_stages * passes[0] + passes[-1]) / (other_stages + 1) + update
    return max(alone, busy * machine.threads_per_core)


def _seconds(cost: np.ndarray) -> float:
    return float(max(cost[SECONDS], cost[BACKGROUND_MESSAGES], cost[BACKGROUND_COPIES]))

"""About how many bytes of tensors a rank has, and how traces correct that."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from megatron.planning.estimate import GPU_PROCESS_BYTES, Estimate
from megatron.planning.layouts import Layout
from megatron.planning.rough.sizes import Sizes

_LOSS_BYTES = 2**26


class Bytes(NamedTuple):
    state: float
    activations: float  # these grow with the length

    def growth_within(self, limit: float) -> float:
        """By what factor the length could grow."""
        return (limit - self.state) / max(self.activations, 1)


class Footprint(NamedTuple):
    device: Bytes
    host: Bytes


@dataclass(frozen=True)
class RoughMemory:
    sizes: Sizes

    def of(self, layout: Layout) -> Footprint:
        return Footprint(*map(Bytes, self._state(layout), self._activations(layout)))

    def _state(self, layout: Layout) -> tuple[float, float]:
        """On the device and on the host."""
        sizes, stage = self.sizes, layout.zero_stage
        weights, trained, ranks = sizes.weights(layout), sizes.trained_weights(layout), sizes.zero_ranks(layout)
        device = sizes.element * weights / (ranks if stage == 3 else 1) + 8 * min(weights / 16, 5e8)
        if stage == 3:
            device += sizes.element * min(weights / 8, 1e9)
        gradients = 4 * trained / (ranks if stage >= 2 else 1)
        optimizer = 8 * trained if stage == 0 and sizes.element == 4 else 12 * trained / ranks
        if sizes.machine.device.is_cpu:
            return device + gradients + optimizer, 0
        if layout.cpu_optimizer:
            return device, GPU_PROCESS_BYTES + gradients + optimizer
        return device + gradients + optimizer, GPU_PROCESS_BYTES

    def _activations(self, layout: Layout) -> tuple[float, float]:
        """On the device and on the host."""
        sizes, (tp, _, pp, _, _) = self.sizes, layout.sizes
        column = sizes.element * sizes.tokens(layout) / tp  # the bytes of a tensor of width 1
        hidden = column * sizes.model.hidden_size * (1 if layout.sequence_parallel else tp)
        kept = working = 4 * hidden + column * (2 * sizes.queries + 2 * sizes.keys + sizes.mlp)
        if layout.ds_sequence_parallel_fpdt:
            working *= 2 / sizes.chunks(layout)
            kept = hidden + column * (sizes.queries + 2 * sizes.keys)
        layers = sizes.rank_layers(layout) * min(pp, sizes.micro_batches(layout))
        recomputed = layers * sizes.recomputed_share(layout)
        inputs, others = recomputed * hidden, (layers - recomputed) * kept
        offloads = layout.ds_sequence_parallel_fpdt and layout.ds_sequence_parallel_fpdt_offloading
        if offloads and not sizes.machine.device.is_cpu:
            between_stages = (pp + 2) * hidden if pp > 1 else 0
            return _LOSS_BYTES + working + between_stages, inputs + others + 3 * kept
        working += _LOSS_BYTES + hidden + (kept if layout.ds_sequence_parallel_fpdt else hidden)
        return (working + others, inputs) if layout.checkpoint_in_cpu else (working + others + inputs, 0)


class Calibration:
    """Corrects a footprint by the latest trace of a layout of the same kind."""

    def __init__(self, process_bytes: int) -> None:
        """On a CPU the process itself lies in the device's memory."""
        self._process_bytes = process_bytes
        self._factors: dict[Hashable, float] = {}

    def learn(self, layout: Layout, rough: Footprint, estimate: Estimate) -> None:
        in_state = estimate.peak_bytes - estimate.parts.activations - self._process_bytes
        state, activations, host = _kinds(layout)
        self._factors[state] = in_state / rough.device.state
        self._factors[activations] = estimate.parts.activations / rough.device.activations
        self._factors[host] = estimate.host_bytes / sum(rough.host) if rough.host.state else 1

    def corrected(self, layout: Layout, rough: Footprint) -> Footprint:
        state, activations, host = (self._factors.get(kind, 1) for kind in _kinds(layout))
        return Footprint(
            Bytes(self._process_bytes + state * rough.device.state, activations * rough.device.activations),
            Bytes(host * rough.host.state, host * rough.host.activations),
        )


def _kinds(layout: Layout) -> tuple[Hashable, Hashable, Hashable]:
    recomputation = layout.recompute_granularity, layout.recompute_method
    offloading = layout.checkpoint_in_cpu, layout.ds_sequence_parallel_fpdt_offloading
    return (
        ("state", layout.zero_stage, layout.cpu_optimizer, layout.pipeline_model_parallel_size > 1),
        ("activations", layout.ds_sequence_parallel_fpdt, recomputation, offloading),
        ("host", layout.cpu_optimizer, recomputation, offloading),
    )

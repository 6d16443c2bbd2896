"""About how long a step takes."""

from megatron.planning.layouts import Layout
from megatron.planning.rough.sizes import Sizes
from megatron.planning.tracing import clock
from megatron.training.sizes import flops_per_token

_KERNELS_PER_LAYER, _KERNELS_PER_CHUNK_PAIR = 60, 12
_PASSES_OVER_HIDDEN_STATES = 60  # by a layer's elementwise kernels
_UPDATE_BYTES = 48  # that the update moves for each weight


class RoughTime:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes, self._machine, self._device = sizes, sizes.machine, sizes.machine.device
        product_rate, attention_rate = clock.flop_rates(self._device, sizes.model.params_dtype)
        # For each token.
        self._product_seconds = flops_per_token(sizes.model, 0) / product_rate
        self._attention_seconds = 7 * sizes.model.num_layers * sizes.seq_length * sizes.queries / attention_rate

    def seconds_per_sample(self, layout: Layout) -> float:
        sizes, stage, (tp, _, pp, _, _) = self._sizes, layout.zero_stage, layout.sizes
        trained, ranks = sizes.trained_weights(layout), sizes.zero_ranks(layout)
        reduction = self._ring_seconds(4 * trained, tp, ranks)
        gathering = self._ring_seconds(sizes.element * sizes.weights(layout), tp, ranks)
        bandwidth = clock.HOST_BANDWIDTH if layout.cpu_optimizer else 1e9 * self._device.bandwidth
        update = _UPDATE_BYTES * trained / (ranks if stage else 1) / bandwidth
        # ZeRO's messages in each micro-batch, and in the update.
        in_pass = (0, 0, 2 * reduction, reduction + 2 * gathering)[stage]
        update += (2 * reduction, 2 * reduction + gathering, gathering, 0)[stage]
        one = self._together(self._compute_seconds(layout) + self._message_seconds(layout), in_pass)
        filling = (pp - 1) * sizes.stage_layers(layout) / sizes.rank_layers(layout)
        return ((sizes.micro_batches(layout) + filling) * one + update) / sizes.samples(layout)

    def _compute_seconds(self, layout: Layout) -> float:
        """Of a micro-batch on one rank, forward and backward."""
        sizes, (tp, sp, pp, cp, _) = self._sizes, layout.sizes
        share, chunks = sizes.tokens(layout) / (tp * pp), sizes.chunks(layout)
        products = self._repeats(layout) * share * self._product_seconds
        attention = (1 + sizes.recomputed_share(layout) * 2 / 7) * share * self._attention_seconds
        column = self._column_bytes(layout) / tp
        ring = self._exchange_seconds(4 * column * cp * sizes.keys * (1 + chunks), tp * sp, cp)
        moving = column * _PASSES_OVER_HIDDEN_STATES * sizes.model.hidden_size / (1e9 * self._device.bandwidth)
        kernels = _KERNELS_PER_LAYER * chunks + _KERNELS_PER_CHUNK_PAIR * cp * chunks**2 / 2
        gap = clock.CPU_OPERATOR_SECONDS if self._device.is_cpu else clock.KERNEL_SECONDS
        launches = self._repeats(layout) * sizes.rank_layers(layout) * kernels * gap
        return products + self._together(attention, ring) + moving + launches

    def _message_seconds(self, layout: Layout) -> float:
        """Those that the micro-batch waits for."""
        sizes, (tp, sp, pp, _, ep) = self._sizes, layout.sizes
        column, hidden = self._column_bytes(layout), sizes.model.hidden_size
        seconds = self._ring_seconds(8 * column * hidden, 1, tp)
        seconds += self._exchange_seconds(4 * column * (sizes.queries + sizes.keys) / tp, tp, sp)
        seconds += self._exchange_seconds(4 * column * sizes.routed, tp, ep)
        seconds += self._ring_seconds(8 * sizes.dense_weights / (tp * pp), tp, ep)
        if (layout.checkpoint_in_cpu or layout.ds_sequence_parallel_fpdt_offloading) and not self._device.is_cpu:
            seconds += column * hidden / tp / (1e9 * self._device.host_link)
        return seconds

    def _repeats(self, layout: Layout) -> float:
        """A forward pass is a third of the work."""
        return 1 + (self._sizes.recomputed_share(layout) + layout.ds_sequence_parallel_fpdt) / 3

    def _column_bytes(self, layout: Layout) -> float:
        """Of a tensor of width 1, over all of a rank's layers."""
        sizes = self._sizes
        return self._repeats(layout) * sizes.rank_layers(layout) * sizes.tokens(layout) * sizes.element

    def _together(self, computing: float, sending: float) -> float:
        return computing + sending if self._device.is_cpu else max(computing, sending) + sending / 10

    def _ring_seconds(self, size: float, stride: int, ranks: int) -> float:
        """Of a group whose ranks lie `stride` apart."""
        device, neighbours = self._device, max(1, self._machine.ranks_per_node // stride)
        rate = device.link if ranks <= neighbours else min(device.link, neighbours * device.network)
        return size * (ranks - 1) / ranks / (1e9 * rate)

    def _exchange_seconds(self, size: float, stride: int, ranks: int) -> float:
        is_local = stride * ranks <= self._machine.ranks_per_node
        return size * (ranks - 1) / ranks / (1e9 * (self._device.link if is_local else self._device.network))

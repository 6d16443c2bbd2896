"""The sizes of a job, and of a rank's share of it, that the formulas for memory and for time both need."""

from megatron.config import ModelConfig
from megatron.planning.layouts import Layout
from megatron.planning.machine import Machine
from megatron.training.sizes import dense_weights, expert_weights


class Sizes:
    def __init__(self, model: ModelConfig, seq_length: int, samples: int | None, machine: Machine) -> None:
        self.model, self.seq_length, self.machine, self._samples = model, seq_length, machine, samples
        self.element = model.params_dtype.itemsize
        self.dense_weights, self._expert_weights = dense_weights(model), expert_weights(model)
        # Widths of a token's tensors, in the mean layer.
        self.queries = model.num_attention_heads * model.kv_channels
        self.keys = model.num_key_value_heads * model.kv_channels
        choices = model.topk * len(model.expert_layers) / model.num_layers
        self.routed = choices * model.hidden_size
        width = max(model.ffn_hidden_size, choices * model.expert_width if model.has_experts else 0)
        self.mlp = width * (3 if model.is_gated else 2) + 2 * self.routed

    def samples(self, layout: Layout) -> int:
        return self._samples or self._samples_at_once(layout)

    def micro_batches(self, layout: Layout) -> int:
        return -(-self.samples(layout) // self._samples_at_once(layout))

    def tokens(self, layout: Layout) -> float:
        """Of a rank, in a micro-batch."""
        _, sp, _, cp, _ = layout.sizes
        return layout.micro_batch_size * self.seq_length / (sp * cp)

    def weights(self, layout: Layout) -> float:
        """Of a rank, before ZeRO partitions them."""
        tp, _, pp, _, ep = layout.sizes
        return (self.dense_weights + self._expert_weights / ep) / (tp * pp)

    def trained_weights(self, layout: Layout) -> float:
        return 0 if self.model.lora_rank else self.weights(layout)

    def zero_ranks(self, layout: Layout) -> int:
        tp, _, pp, _, ep = layout.sizes
        return max(1, self.machine.ranks // (tp * pp * ep))

    def chunks(self, layout: Layout) -> int:
        if not layout.ds_sequence_parallel_fpdt:
            return 1
        return -(-self.seq_length // layout.ds_sequence_parallel_fpdt_chunk_size)

    def rank_layers(self, layout: Layout) -> float:
        return self.model.num_layers / layout.pipeline_model_parallel_size

    def stage_layers(self, layout: Layout) -> float:
        return layout.num_layers_per_virtual_pipeline_stage or self.rank_layers(layout)

    def recomputed_share(self, layout: Layout) -> float:
        if layout.recompute_granularity != "full":
            return 0
        if layout.recompute_method != "block":
            return 1
        return min(1, layout.recompute_num_layers / self.stage_layers(layout))

    def _samples_at_once(self, layout: Layout) -> int:
        return layout.micro_batch_size * self.machine.ranks // layout.ranks_per_replica

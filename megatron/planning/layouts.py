"""A layout, as the flags that choose it, and all the layouts that are worth considering for a job."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields, replace
from itertools import product
from typing import Any

from megatron.config import ModelConfig
from megatron.config.execution import ExecutionConfig
from megatron.config.flags import FLAGS
from megatron.config.run import RunConfig
from megatron.planning.ranks import divisors

_CHUNK_COUNTS = (2, 4, 8, 16, 32)
_FEWEST_CHUNK_TOKENS = 512  # of one rank
_MOST_MICRO_BATCH_TOKENS = 2**16  # of one rank; a micro-batch of several samples gains nothing beyond this


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The flags that change how a job is computed, and not what. The defaults are a run's."""

    tensor_model_parallel_size: int = 1
    sequence_parallel: bool = False
    ds_sequence_parallel_size: int = 1
    context_parallel_size: int = 1
    pipeline_model_parallel_size: int = 1
    num_layers_per_virtual_pipeline_stage: int | None = None
    moe_expert_parallel_size: int = 1
    micro_batch_size: int = 1
    zero_stage: int = 0
    cpu_optimizer: bool = False
    recompute_granularity: str | None = None
    recompute_method: str | None = None
    recompute_num_layers: int = 1
    checkpoint_in_cpu: bool = False
    ds_sequence_parallel_fpdt: bool = False
    ds_sequence_parallel_fpdt_chunk_size: int = ExecutionConfig.ds_sequence_parallel_fpdt_chunk_size
    ds_sequence_parallel_fpdt_offloading: bool = False

    @classmethod
    def of(cls, run: RunConfig) -> "Layout":
        values = {name: value for part in vars(run).values() for name, value in vars(part).items()}
        layout = cls(**{name: values[name] for name in LAYOUT_FIELDS})
        return replace(layout, recompute_method=None) if layout.recompute_method == "uniform" else layout

    def flags(self, always: Mapping[str, Any]) -> list[str]:
        """Those that differ from the default, and those in `always`. Two have no default that suits every run."""
        shown = {*always, "micro_batch_size", "zero_stage"}
        if self.ds_sequence_parallel_fpdt:
            shown.add("ds_sequence_parallel_fpdt_chunk_size")
        if self.recompute_method == "block":
            shown.add("recompute_num_layers")
        return [
            word
            for name, value in asdict(self).items()
            if value != getattr(Layout, name) or (name in shown and value is not False and value is not None)
            for word in FLAGS[name].spell(value).split()
        ]

    @property
    def sizes(self) -> tuple[int, int, int, int, int]:
        """In the order of `Mesh`: tp, sp, pp, cp and ep."""
        return (
            self.tensor_model_parallel_size,
            self.ds_sequence_parallel_size,
            self.pipeline_model_parallel_size,
            self.context_parallel_size,
            self.moe_expert_parallel_size,
        )

    @property
    def ranks_per_replica(self) -> int:
        tp, sp, pp, cp, _ = self.sizes
        return tp * sp * pp * cp


LAYOUT_FIELDS = tuple(field.name for field in fields(Layout))


@dataclass(frozen=True, kw_only=True)
class Space:
    """The layouts of a job. A run may still refuse some."""

    model: ModelConfig
    seq_length: int
    samples: int | None  # in a step, if that does not depend on the layout
    packs_samples: bool  # as `finetune` does, so that the batch need not divide
    ranks: int
    has_gpu: bool  # without one there is nowhere to offload to
    kept: Mapping[str, Any]  # what the user typed

    def __iter__(self) -> Iterator[Layout]:
        for split in self._splits():
            choices = product(self._batches(split), self._optimizers(split), self._executions(split))
            yield from dict.fromkeys(Layout(**split | a | b | c | dict(self.kept)) for a, b, c in choices)

    def _sizes(self, name: str, ranks: int, most: int) -> list[int]:
        if name in self.kept:
            return [] if ranks % self.kept[name] else [self.kept[name]]
        return [size for size in divisors(ranks) if size <= most]

    def _splits(self) -> Iterator[dict[str, Any]]:
        heads, experts = self.model.num_attention_heads, min(self.model.num_experts)
        for tp in self._sizes("tensor_model_parallel_size", self.ranks, heads):
            for pp in self._sizes("pipeline_model_parallel_size", self.ranks // tp, self.model.num_layers):
                sharers = self.ranks // (tp * pp)
                for sp in self._sizes("ds_sequence_parallel_size", sharers, heads // tp):
                    for cp, ep in product(
                        self._sizes("context_parallel_size", sharers // sp, max(1, self.seq_length // (2 * sp))),
                        self._sizes("moe_expert_parallel_size", sharers, experts),
                    ):
                        yield {
                            "tensor_model_parallel_size": tp,
                            "sequence_parallel": tp > 1,
                            "ds_sequence_parallel_size": sp,
                            "context_parallel_size": cp,
                            "pipeline_model_parallel_size": pp,
                            "moe_expert_parallel_size": ep,
                        }

    def _batches(self, split: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Micro-batch sizes, and with a pipeline the lengths of its virtual stages."""
        tp, sp, pp, cp, _ = Layout(**split).sizes
        replicas = self.ranks // (tp * sp * pp * cp)
        if self.samples is None:
            sizes = [1]
        elif self.packs_samples:
            sizes = divisors(-(-self.samples // replicas))
        else:
            sizes = [] if self.samples % replicas else divisors(self.samples // replicas)
        stage_layers = self.model.num_layers // pp
        virtual = [stage_layers // count for count in (2, 4) if pp > 1 and stage_layers % count == 0]
        for size, layers in product(sizes, [None, *virtual]):
            if size == 1 or size * self.seq_length // (tp * sp * cp) <= _MOST_MICRO_BATCH_TOKENS:
                yield {"micro_batch_size": size, "num_layers_per_virtual_pipeline_stage": layers}

    def _optimizers(self, split: dict[str, Any]) -> Iterator[dict[str, Any]]:
        tp, _, pp, _, ep = Layout(**split).sizes
        is_half, has_sharers = self.model.fp16 or self.model.bf16, self.ranks > tp * pp * ep
        if not is_half:  # in half precision, stage 0 runs as stage 1
            yield {"zero_stage": 0}
        for stage in (1, 2, 3) if has_sharers else (1,):
            yield {"zero_stage": stage}
        if self.has_gpu:
            for stage in (2, 3):
                yield {"zero_stage": stage, "cpu_optimizer": True}

    def _executions(self, split: dict[str, Any]) -> Iterator[dict[str, Any]]:
        tp, sp, pp, cp, _ = Layout(**split).sizes
        stage_layers = -(-self.model.num_layers // pp)
        full: dict[str, Any] = {"recompute_granularity": "full"}
        partly = []
        if not self.kept.keys() & {"recompute_granularity", "recompute_method", "recompute_num_layers"}:
            counts = sorted({stage_layers * quarters // 4 for quarters in (1, 2, 3)} - {0})
            partly = [full | {"recompute_method": "block", "recompute_num_layers": count} for count in counts]
        chunks = [1 << (-(-self.seq_length // count) - 1).bit_length() for count in _CHUNK_COUNTS]
        chunks = [size for size in chunks if size >= _FEWEST_CHUNK_TOKENS * tp * sp * cp]

        if "ds_sequence_parallel_fpdt" not in self.kept or not chunks:
            yield from ({}, *partly, full)
            if self.has_gpu:
                yield full | {"checkpoint_in_cpu": True}
        for size, recomputation in product(chunks, ({}, full)):
            fpdt = recomputation | {"ds_sequence_parallel_fpdt": True, "ds_sequence_parallel_fpdt_chunk_size": size}
            yield fpdt
            if self.has_gpu:
                yield fpdt | {"ds_sequence_parallel_fpdt_offloading": True}

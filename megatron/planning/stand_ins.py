"""The small runs that are traced in the place of a large one.

A run has *state*, which does not depend on its tokens, and *activations*, which repeat from layer to layer. The state
comes from a run with all the layers and almost no tokens. The activations come from one with all the tokens and a few
layers, less the same with almost no tokens.
"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from megatron.config import ModelConfig
from megatron.config.execution import ExecutionConfig
from megatron.config.run import (
    CheckpointConfig,
    DataConfig,
    LoggingConfig,
    LoopConfig,
    OptimizerConfig,
    RunConfig,
    TokenizerConfig,
)
from megatron.execution.recomputed import group_layers
from megatron.parallel.group import even_lengths, spans
from megatron.planning.tracing.timeline import Request

_FEW_TOKENS = 4  # for each tensor-parallel rank
_STEPS_TO_SETTLE = 3  # after which a heap hardly grows


class LayerKind(NamedTuple):
    """What makes one layer cost more than another."""

    is_recomputed: bool
    experts: int
    window: int | None


GroupKind = tuple[LayerKind, ...]  # of layers that are recomputed together, or of one layer


class StandIns(NamedTuple):
    states: list[Request]  # of the first pipeline stage, and of the last if that is another
    all_tokens: Request
    few_tokens: Request
    groups: list[GroupKind]  # of the last two, in order
    whole: list[Request]  # on a CPU, for each of `states`. The gaps in a heap follow from all that went before

    @property
    def requests(self) -> list[Request]:
        return [*self.states, self.all_tokens, self.few_tokens, *self.whole]


def stand_ins(run: RunConfig, is_on_cpu: bool = False) -> StandIns:
    parallel, size = run.parallel, len(group_layers(run.model, run.model.num_layers)[0].layers)
    stages, stage_ranks = (
        parallel.pipeline_model_parallel_size,
        parallel.world_size // parallel.pipeline_model_parallel_size,
    )
    # Enough to fill the pipeline, and for a forward pass to meet the gradients of an earlier one.
    filling = stages + 1 if parallel.stages_per_rank(run.model.num_layers) == 1 else 2 * stages
    micro_batches = min(micro_batch_count(run), filling)
    state = _with_few_tokens(bare(run), micro_batches)
    steps = 2 if run.optimizer.zero_stage == 3 else 1  # which prefetches once it has seen a step
    states = [Request(state, stage * stage_ranks, size, steps) for stage in sorted({0, stages - 1})]

    groups = _distinct_groups(run, size)
    shallow = _resized(
        bare(run),
        model=_with_layers(run.model, [layer for group in groups for layer in group]),
        parallel=replace(
            parallel, world_size=stage_ranks, pipeline_model_parallel_size=1, num_layers_per_virtual_pipeline_stage=None
        ),
        micro_batches=1,
    )
    shallow = replace(shallow, optimizer=OptimizerConfig())
    all_tokens, few_tokens = (Request(each, 0, size, 1) for each in (shallow, _with_few_tokens(shallow, 1)))
    short = _resized(bare(run), micro_batches=micro_batches)
    whole = [Request(short, each.rank, size, _STEPS_TO_SETTLE, follows_heap=True) for each in states if is_on_cpu]
    return StandIns(states, all_tokens, few_tokens, groups, whole)


def micro_batch_count(run: RunConfig) -> int:
    return -(-run.schedule.global_batch_size // (run.schedule.micro_batch_size * run.parallel.data_parallel_size))


def group_kinds(model: ModelConfig, layers: range, size: int) -> list[GroupKind]:
    """Of a pipeline stage. A last group that is too short is filled up."""
    kinds = [
        LayerKind(model.recomputes(place), model.experts_in(index), model.window(index))
        for place, index in enumerate(layers)
    ]
    kinds += kinds[-1:] * (-len(kinds) % size)
    return [tuple(kinds[start : start + size]) for start in range(0, len(kinds), size)]


def bare(run: RunConfig) -> RunConfig:
    """The same steps at their largest, with no files, logs or evaluation."""
    data, schedule = run.data, run.schedule
    return replace(
        run,
        model=_traceable(run.model),
        parallel=replace(run.parallel, distributed_backend=None),
        tokenizer=TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=max(1, (run.model.vocab_size or 0) - 1)),
        data=DataConfig(
            seq_length=data.seq_length,
            num_workers=0,
            reset_position_ids=data.reset_position_ids,
            reset_attention_mask=data.reset_attention_mask,
        ),
        optimizer=replace(run.optimizer, optimizer_backend="torch"),
        schedule=type(schedule)(
            micro_batch_size=schedule.micro_batch_size,
            global_batch_size=schedule.global_batch_size,
            train_iters=2,
            lr=0,
        ),
        loop=LoopConfig(eval_iters=0),
        checkpoint=CheckpointConfig(),
        logging=LoggingConfig(),
    )


def _traceable(model: ModelConfig) -> ModelConfig:
    """Neither a compiled graph nor the Triton attention kernel takes fake tensors."""
    backend = "auto" if model.attention_backend == "triton" else model.attention_backend
    return replace(model, compile=False, attention_backend=backend)


def _resized(run: RunConfig, *, micro_batches: int, **parts: Any) -> RunConfig:
    parallel, schedule = parts.get("parallel", run.parallel), parts.pop("schedule", run.schedule)
    samples = micro_batches * schedule.micro_batch_size * parallel.data_parallel_size
    return replace(run, schedule=replace(schedule, global_batch_size=samples), **parts)


def _with_few_tokens(run: RunConfig, micro_batches: int) -> RunConfig:
    """Ranks that would share a sequence become data-parallel ones, which have the same state.

    What does not matter here is reset, so that many layouts ask for the same trace.
    """
    execution = ExecutionConfig(sequence_parallel=run.model.sequence_parallel, fused_kernels=run.model.fused_kernels)
    tokens = min(_FEW_TOKENS * run.parallel.tensor_model_parallel_size, run.data.seq_length)
    positions = run.model.max_position_embeddings if run.model.learned_positions else None
    return _resized(
        run,
        model=replace(run.model, max_position_embeddings=positions, **asdict(execution)),
        parallel=replace(run.parallel, ds_sequence_parallel_size=1, context_parallel_size=1),
        data=replace(run.data, seq_length=tokens),
        schedule=replace(run.schedule, micro_batch_size=1),
        micro_batches=micro_batches,
    )


def _distinct_groups(run: RunConfig, size: int) -> list[GroupKind]:
    """One of each kind, between two more. A stage's first and last groups hold other tensors than those between."""
    stages = run.parallel.pipeline_model_parallel_size * run.parallel.stages_per_rank(run.model.num_layers)
    by_stage = [group_kinds(run.model, layers, size) for layers in spans(even_lengths(run.model.num_layers, stages))]
    distinct = list(dict.fromkeys(group for groups in by_stage for group in groups))
    # --recompute-method block takes the first layers.
    distinct.sort(key=lambda group: not group[0].is_recomputed)
    return [distinct[0], *distinct, distinct[-1]]


def _with_layers(model: ModelConfig, layers: Sequence[LayerKind]) -> ModelConfig:
    changes: dict[str, Any] = {"num_layers": len(layers), "layers_without_rotary": None}
    changes["attention_window_layers"] = tuple(index for index, layer in enumerate(layers) if layer.window)
    if model.has_experts:
        counts = tuple(layer.experts or 1 for layer in layers)
        changes |= {"num_experts": counts, "expert_interval": 1, "layers_without_experts": None}
    if model.recompute_method == "block":
        changes["recompute_num_layers"] = max(1, sum(layer.is_recomputed for layer in layers))
    return replace(_traceable(model), **changes)

"""A run made small, with the head counts, remainders and features that matter to its layout."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from megatron.config import ModelConfig
from megatron.config.run import ParallelConfig, RunConfig, ScheduleConfig
from megatron.config.run.curriculum import DiscreteCurriculum
from megatron.errors import UsageError


def shrink(run: RunConfig) -> RunConfig:
    """`run.model.vocab_size` must be set."""
    layers, stage_length = _layers(run)
    seq_length, chunk_size = _lengths(run)
    model = _small_model(run.model, run.parallel, layers, seq_length)
    if model.rope_scaling:  # a sequence that passes the original context still does
        original = model.rope_original_max_position_embeddings * seq_length // run.data.seq_length
        model = replace(model, rope_original_max_position_embeddings=max(1, original))
    # ZeRO-3 keeps small parameters whole, which all of these would be.
    options = dict(run.optimizer.deepspeed_options)
    options["zero_optimization"] = {**options.get("zero_optimization", {}), "stage3_param_persistence_threshold": 64}
    return replace(
        run,
        model=replace(model, ds_sequence_parallel_fpdt_chunk_size=chunk_size),
        parallel=replace(run.parallel, num_layers_per_virtual_pipeline_stage=stage_length),
        data=replace(run.data, seq_length=seq_length),
        schedule=_with_small_batches(_with_short_curriculum(run, seq_length), run.parallel),
        optimizer=replace(run.optimizer, deepspeed_options=options),
    )


def _same_remainder(size: int, ranks: int, least: int) -> int:
    """The smallest size from `least` up that leaves the same remainder over `ranks`, or `size` if that is smaller."""
    least = max(least, ranks)
    return min(size, least + (size - least) % ranks)


def _small_model(model: ModelConfig, parallel: ParallelConfig, layers: int, seq_length: int) -> ModelConfig:
    tp, window = parallel.tensor_model_parallel_size, model.attention_window
    if window is not None:
        window = min(window, max(1, seq_length // 3))  # so that it still hides some tokens
    recomputed_layers = 1 if model.recompute_method == "block" else 2
    return replace(
        _with_small_heads(model),
        num_layers=layers,
        hidden_size=min(model.hidden_size, 32),
        ffn_hidden_size=_same_remainder(model.ffn_hidden_size, tp, least=48),
        vocab_size=_same_remainder(model.vocab_size or 0, tp, least=96),
        make_vocab_size_divisible_by=min(model.make_vocab_size_divisible_by, 8),
        max_position_embeddings=seq_length,
        init_method_std=max(model.init_method_std, 0.1),
        attention_window=window,
        attention_window_layers=_fewer_layers(model.attention_window_layers, model.num_layers, layers),
        layers_without_rotary=_fewer_layers(model.layers_without_rotary, model.num_layers, layers),
        recompute_num_layers=min(model.recompute_num_layers, recomputed_layers),
        **_small_experts(model, parallel, layers),
    )


def _small_experts(model: ModelConfig, parallel: ParallelConfig, layers: int) -> dict[str, Any]:
    """The changed fields. Each token still leaves some expert out, and each expert-parallel rank keeps two."""
    if not model.has_experts:
        return {}
    tp, ep = parallel.tensor_model_parallel_size, parallel.moe_expert_parallel_size
    kept, counts = _fewer_layers(tuple(model.expert_layers), model.num_layers, layers) or (), [1] * layers
    for layer, original in zip(kept, model.expert_layers, strict=False):
        counts[layer] = _same_remainder(model.experts_in(original), ep, least=max(2 * ep, model.topk + 2))
    widths = {name: getattr(model, name) for name in ("moe_ffn_hidden_size", "moe_shared_expert_intermediate_size")}
    small_widths = {name: width and _same_remainder(width, tp, least=24) for name, width in widths.items()}
    return {"num_experts": tuple(counts), "expert_interval": 1, "layers_without_experts": None, **small_widths}


def _fewer_layers(chosen: tuple[int, ...] | None, total: int, layers: int) -> tuple[int, ...] | None:
    """Those of the chosen layers that remain. If only some were chosen, the last layer changes sides to keep it so."""
    if chosen is None:
        return None
    kept = {index for index in chosen if index < layers}
    if 0 < len(set(chosen)) < total and len(kept) in (0, layers):
        kept ^= {layers - 1}
    return tuple(sorted(kept))


def _with_short_curriculum(run: RunConfig, seq_length: int) -> ScheduleConfig:
    """Each step keeps its share of the sequence, but at least two tokens."""
    schedule = run.schedule
    if not (curriculum := schedule.deepspeed_curriculum):
        return schedule
    steps = range(1, (schedule.train_iters or 1) + 1)
    lengths = [min(seq_length, max(2, curriculum.length(step) * seq_length // run.data.seq_length)) for step in steps]
    return replace(schedule, deepspeed_curriculum=DiscreteCurriculum(stages=tuple(lengths), ends=tuple(steps[:-1])))


def _with_small_batches(schedule: ScheduleConfig, parallel: ParallelConfig) -> ScheduleConfig:
    replicas, stages = parallel.data_parallel_size, parallel.pipeline_model_parallel_size
    micro_batches = max(1, schedule.global_batch_size // (schedule.micro_batch_size * replicas))
    micro_batches = _same_remainder(micro_batches, stages, least=2 * stages)
    size = min(schedule.micro_batch_size, 2)
    return replace(schedule, micro_batch_size=size, global_batch_size=size * micro_batches * replicas)


def _with_small_heads(model: ModelConfig) -> ModelConfig:
    for size in range(8, model.kv_channels, 8):
        pairs = int(size * model.rotary_percent) // 2
        short, long = (_spread(factors, pairs) for factors in (model.rope_short_factors, model.rope_long_factors))
        with suppress(UsageError):  # the share that rotates must be an even number of channels
            return replace(model, kv_channels=size, rope_short_factors=short, rope_long_factors=long)
    return model


def _spread(factors: tuple[float, ...] | None, count: int) -> tuple[float, ...] | None:
    """`count` of LongRoPE's factors, evenly spaced among them."""
    return factors and tuple(factors[index * len(factors) // count] for index in range(count))


def _layers(run: RunConfig) -> tuple[int, int | None]:
    """The layers, and the length of an interleaved stage. A rank keeps up to two stages of about two layers."""
    total, ranks = run.model.num_layers, run.parallel.pipeline_model_parallel_size
    stages = run.parallel.stages_per_rank(total)
    length, left_over = divmod(total, ranks * stages)
    length = min(length, 2)
    if stages == 1:
        return ranks * length + left_over, None
    return 2 * ranks * length + min(left_over, ranks * length - 1), length


def _lengths(run: RunConfig) -> tuple[int, int]:
    """The lengths of the sequence and of FPDT's chunk. Up to three chunks remain, and a short last one stays short."""
    length, chunk_size, ranks = run.data.seq_length, run.model.chunk_size, run.parallel.ranks_per_stage
    if chunk_size is None or chunk_size >= length:
        return _same_remainder(length, ranks, least=max(24, 4 * ranks)), run.model.ds_sequence_parallel_fpdt_chunk_size
    whole_chunks, last_chunk = divmod(length, chunk_size)
    whole_chunks = min(whole_chunks, 2 if last_chunk else 3)
    small_chunk = _same_remainder(chunk_size, ranks, least=max(12, 3 * ranks))
    small_last_chunk = _same_remainder(last_chunk, ranks, least=4)
    return whole_chunks * small_chunk + small_last_chunk, small_chunk

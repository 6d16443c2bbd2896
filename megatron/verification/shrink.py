"""A run made small, with the head counts, remainders and features that matter to its layout."""

from contextlib import suppress
from dataclasses import replace

from megatron.config import ModelConfig
from megatron.config.run import RunConfig
from megatron.errors import UsageError


def shrink(run: RunConfig) -> RunConfig:
    """`run.model` has its vocabulary."""
    model, parallel, schedule = run.model, run.parallel, run.schedule
    tp, pp = parallel.tensor_model_parallel_size, parallel.pipeline_model_parallel_size
    layers, stage_length = _layers(run)
    length, chunk_size = _lengths(run)
    windowed = model.attention_window_layers
    small = replace(
        _with_small_heads(model),
        num_layers=layers,
        hidden_size=min(model.hidden_size, 32),
        ffn_hidden_size=_like(model.ffn_hidden_size, tp, 48),
        vocab_size=_like(model.vocab_size or 0, tp, 96),
        make_vocab_size_divisible_by=min(model.make_vocab_size_divisible_by, 8),
        max_position_embeddings=length,
        init_method_std=max(model.init_method_std, 0.1),
        attention_window=model.attention_window and min(model.attention_window, max(1, length // 3)),
        attention_window_layers=windowed and tuple(index for index in windowed if index < layers),
        recompute_num_layers=min(model.recompute_num_layers, 1 if model.recompute_method == "block" else 2),
        ds_sequence_parallel_fpdt_chunk_size=chunk_size,
    )
    size = min(schedule.micro_batch_size, 2)
    count = _like(schedule.global_batch_size // (schedule.micro_batch_size * parallel.data_parallel_size), pp, 2 * pp)
    # ZeRO-3 keeps small parameters whole, which all of these would be.
    options = dict(run.optimizer.deepspeed_options)
    options["zero_optimization"] = {**options.get("zero_optimization", {}), "stage3_param_persistence_threshold": 64}
    return replace(
        run,
        model=small,
        parallel=replace(parallel, num_layers_per_virtual_pipeline_stage=stage_length),
        data=replace(run.data, seq_length=length),
        schedule=replace(schedule, micro_batch_size=size, global_batch_size=size * count * parallel.data_parallel_size),
        optimizer=replace(run.optimizer, deepspeed_options=options),
    )


def _like(size: int, ranks: int, least: int) -> int:
    """The smallest size from `least` up that leaves the same remainder over `ranks`, or `size` if that is smaller."""
    least = max(least, ranks)
    return min(size, least + (size - least) % ranks)


def _with_small_heads(model: ModelConfig) -> ModelConfig:
    for size in range(8, model.kv_channels, 8):
        with suppress(UsageError):  # the share that rotates must be an even number of channels
            return replace(model, kv_channels=size)
    return model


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
    """The sequence's and a chunk's. FPDT keeps up to three chunks, and a shorter last one stays shorter."""
    length, size, ranks = run.data.seq_length, run.model.chunk_size, run.parallel.ranks_per_stage
    if size is None or size >= length:
        return _like(length, ranks, max(24, 4 * ranks)), run.model.ds_sequence_parallel_fpdt_chunk_size
    small = _like(size, ranks, max(12, 3 * ranks))
    whole, rest = divmod(length, size)
    return min(whole, 2 if rest else 3) * small + _like(rest, ranks, 4), small

"""The configs of the two runs that are compared."""

import argparse
from dataclasses import asdict, fields, replace

from megatron.config import adoption, arguments, finetune
from megatron.config.execution import ExecutionConfig
from megatron.config.run import (
    DEFAULT_TOKENIZER,
    CheckpointConfig,
    LoggingConfig,
    LoopConfig,
    OptimizerConfig,
    ParallelConfig,
    RunConfig,
    ScheduleConfig,
    TokenizerConfig,
)
from megatron.config.run.curriculum import DiscreteCurriculum
from megatron.data.tokenizer import build_tokenizer
from megatron.training.starting_point import find_checkpoint, fitted_model

_LEARNING_RATE = 1e-3  # constant, since a warm-up would leave the weights almost still
_ADAM_EPSILON = 1e-3  # with a tiny one, Adam turns rounding noise into whole steps
_LOSS_SCALE = 256  # low enough that no step is skipped
_VOCAB_SIZE = 257  # when neither a tokenizer nor a checkpoint gives one
_CONVERSATION_LENGTH = 128  # without --seq-length, which `finetune` takes from its data
_KEPT_FROM_SCHEDULE = ("micro_batch_size", "global_batch_size", "weight_decay", "deepspeed_curriculum")


def short_run(args: argparse.Namespace, steps: int, *, loads_weights: bool, finetunes: bool = False) -> RunConfig:
    """The flags' model and layout, on a schedule of its own. It reads no data and writes to no folder of the user's."""
    finetuning = finetune.finetune_config(args) if finetunes else None
    if finetuning:
        args.finetune, args.seq_length = bool(args.load), args.seq_length or _CONVERSATION_LENGTH
    options = replace(arguments.checkpoint_config(args), exit_on_missing_checkpoint=False)
    checkpoint = find_checkpoint(options, only_evaluates=False)
    if checkpoint:
        adoption.adopt(args, checkpoint.config, checkpoint.tokenizer)
    _replace_schedule(args, steps)
    run = finetune.finetune_run(args, finetuning) if finetuning else arguments.run_config_from_args(args)

    vocab_size = _vocab_size(run.tokenizer, has_checkpoint=checkpoint is not None)
    model = fitted_model(run, vocab_size, checkpoint)
    model = replace(model, moe_token_dropping=False, moe_top2_2nd_expert_sampling=False)
    start = CheckpointConfig()
    if checkpoint and loads_weights:
        start = CheckpointConfig(load=str(checkpoint.folder), finetune=True, qkv_layout=options.qkv_layout)
    return replace(
        run,
        model=replace(model, attention_dropout=0, hidden_dropout=0, embedding_dropout=None, lora_dropout=0),
        parallel=replace(run.parallel, distributed_backend=None),
        data=replace(run.data, dataloader_type="single", num_workers=0),
        optimizer=_with_adam(run.optimizer),
        loop=LoopConfig(seed=run.loop.seed, eval_iters=0),
        checkpoint=start,
        logging=LoggingConfig(),
    )


def in_one_process(run: RunConfig) -> RunConfig:
    """The same model and batches, without parallelism, ZeRO or any option of execution."""
    model = replace(run.model, **asdict(ExecutionConfig()))
    optimizer = replace(
        run.optimizer, zero_stage=0, cpu_optimizer=False, optimizer_backend="torch", deepspeed_options={}
    )
    return replace(run, model=model, parallel=ParallelConfig(), optimizer=optimizer)


def _replace_schedule(args: argparse.Namespace, steps: int) -> None:
    for field in fields(ScheduleConfig):
        if field.name not in _KEPT_FROM_SCHEDULE:
            setattr(args, field.name, None)
    args.train_iters = steps
    args.lr = _LEARNING_RATE
    args.lr_decay_style = "constant"
    if curriculum := args.deepspeed_curriculum:  # the few steps go through all of it, from its first length to its last
        iterations = [1 + (curriculum.last_iteration - 1) * step // max(1, steps - 1) for step in range(steps)]
        lengths = tuple(map(curriculum.length, iterations))
        args.deepspeed_curriculum = DiscreteCurriculum(stages=lengths, ends=tuple(range(1, steps)))


def _vocab_size(tokenizer: TokenizerConfig, has_checkpoint: bool) -> int:
    """The tokens are random, so the flags need not name a tokenizer."""
    if tokenizer.tokenizer_type != DEFAULT_TOKENIZER or tokenizer.vocab_file:
        return build_tokenizer(tokenizer).vocab_size
    if has_checkpoint:
        return 0  # `fitted_model` takes the larger of this and the checkpoint's
    return tokenizer.vocab_size or _VOCAB_SIZE


def _with_adam(optimizer: OptimizerConfig) -> OptimizerConfig:
    """The gradients are read from Adam's first moment. A fixed loss scale stays fixed, and a dynamic one dynamic."""
    return replace(
        optimizer,
        optimizer="adam",
        adam_eps=_ADAM_EPSILON,
        loss_scale=_LOSS_SCALE if optimizer.loss_scale else None,
        initial_loss_scale=_LOSS_SCALE,
        min_loss_scale=1,
    )

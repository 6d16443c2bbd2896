"""Train a few steps in the layout that the flags give and in one process, and compare the two."""

import argparse
import math
import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from megatron.checkpointing.source import Source
from megatron.config import EXECUTION_FIELDS, ModelConfig, arguments, precision_fields
from megatron.config.run import (
    CheckpointConfig,
    LoggingConfig,
    LoopConfig,
    ParallelConfig,
    RunConfig,
    ScheduleConfig,
)
from megatron.data.tokenizer import build_tokenizer
from megatron.errors import UsageError
from megatron.parallel import launch
from megatron.training.starting_point import find_checkpoint, fitted_model
from megatron.verification.compare import Difference, differences
from megatron.verification.floor import MARGIN, Limits, OtherRounding, rounding_floors
from megatron.verification.shrink import shrink
from megatron.verification.trial import Trial, describe_devices, run_trial

# A warm-up would leave the weights almost still, and with a tiny epsilon Adam makes whole steps of rounding noise.
_RATE, _EPSILON = 1e-3, 1e-3
_MOST_FLOOR_TRIALS = 3
_MOST_REPLICAS = 64  # that a DeepSpeed JSON is searched for


def _add_flags(parser: argparse.ArgumentParser) -> None:
    parser.prog, parser.description = "python -m megatron verify", __doc__
    parser.epilog = "Give it the flags of pretrain_gpt.py too."
    arguments.show_only(parser, [])
    add = parser.add_argument_group("Verification").add_argument
    add("--shrink", action="store_true", help="Scale the model down, keeping its heads, remainders and features")
    add("--data-parallel-size", type=int, dest="replicas", metavar="N", help="(default: 1, or 2 if ZeRO needs them)")
    add("--steps", type=int, default=3, help="(default: 3)")
    add("--tolerance", type=float, help=f"Of relative differences in fp32 (default: {MARGIN} x the rounding floor)")


def main(argv: Sequence[str]) -> None:
    if launch.world_size() > 1:
        raise UsageError("verify starts its own ranks; run it with python, not with a launcher")
    args = _parse(argv)
    if args.steps < 1 or not (args.tolerance or 0) >= 0:
        raise UsageError(f"--steps {args.steps} must be positive, and --tolerance {args.tolerance} not negative")
    run = _short_run(args)
    run = shrink(run) if args.shrink else run
    print(_describe(run), flush=True)

    for dtype in dict.fromkeys([torch.float32, run.model.params_dtype]):
        layout = replace(run, model=replace(run.model, **precision_fields(dtype)))
        with tempfile.TemporaryDirectory() as folder:
            ours = run_trial(layout, Path(folder, "layout"))
            expected = run_trial(_one_process(layout), Path(folder, "one"))
            found = differences(ours, expected)
            shutil.rmtree(Path(folder, "layout"))
            if dtype == torch.float32 and args.tolerance is not None:
                limits, rule = Limits.fixed(args.tolerance), f"{args.tolerance:.2g}"
            else:
                floors = _measure_floors(_one_process(layout), expected, found, Path(folder, "floor"))
                listed = ", ".join(f"{quantity} {floor:.1e}" for quantity, floor in floors.items())
                print(f"\nThe rounding floor of this model in one process: {listed}")
                limits, rule = Limits.above(floors), f"{MARGIN} times the rounding floor"
        name = str(dtype).removeprefix("torch.")
        print(f"\nIn {name}, the largest relative differences from one process (* is above {rule}):")
        if not _report(found, limits, rule):
            sys.exit(1)


def _measure_floors(run: RunConfig, expected: Trial, found: Sequence[Difference], folder: Path) -> dict[str, float]:
    """One measurement may be low by chance, so a layout that fails against it gets a few more."""
    measured: list[Difference] = []
    for seed in range(_MOST_FLOOR_TRIALS):
        measured += differences(run_trial(run, folder, partial(OtherRounding, seed=seed)), expected)
        shutil.rmtree(folder)
        floors = rounding_floors(measured)
        if not all(map(math.isfinite, floors.values())):
            raise UsageError("one process gives results that are not finite, so there is nothing to compare with")
        if not any(map(Limits.above(floors).exceeded_by, found)):
            break
    return floors


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    """The flags, for a number of ranks that fits them."""

    def parse(replicas: int) -> argparse.Namespace:
        defaults = {"micro_batch_size": 2, "tokenizer_type": "GPT2BPETokenizer"}
        return arguments.parse_args(
            argv, per_replica * replicas, extra_args_provider=_add_flags, args_defaults=defaults
        )

    parser = arguments.build_parser()
    _add_flags(parser)
    typed, _ = parser.parse_known_args(argv)
    per_replica = (
        typed.tensor_model_parallel_size * typed.ds_sequence_parallel_size * typed.pipeline_model_parallel_size
    )
    if typed.replicas is not None and typed.replicas < 1:
        raise UsageError(f"--data-parallel-size must be positive, not {typed.replicas}")
    per_replica, problems = max(1, per_replica), []
    if typed.replicas:
        return parse(typed.replicas)
    # A JSON with all three batch sizes fixes the number of replicas.
    for replicas in range(1, _MOST_REPLICAS + 1 if typed.deepspeed_config else 2):
        try:
            args = parse(replicas)
        except UsageError as problem:
            problems.append(problem)
            continue
        is_idle = args.world_size == 1 or (args.zero_stage and args.ds_sequence_parallel_size * replicas == 1)
        with suppress(UsageError):
            if is_idle and (doubled := parse(2)).global_batch_size % (2 * doubled.micro_batch_size) == 0:
                return doubled
        return args
    raise problems[0]


def _short_run(args: argparse.Namespace) -> RunConfig:
    """The run's model and layout, on a schedule of its own. It reads no data and writes nothing of the user's."""
    options = replace(arguments.checkpoint_config(args), exit_on_missing_checkpoint=False)
    checkpoint: Source | None = find_checkpoint(options, only_evaluates=False)
    if checkpoint:
        arguments.adopt(args, checkpoint.config, checkpoint.tokenizer)
    kept = ("micro_batch_size", "global_batch_size", "weight_decay")
    vars(args).update({field.name: None for field in fields(ScheduleConfig) if field.name not in kept})
    vars(args).update(train_iters=args.steps, lr=_RATE, lr_decay_style="constant")
    run = arguments.run_config_from_args(args)
    has_tokenizer = run.tokenizer.tokenizer_type != "GPT2BPETokenizer" or run.tokenizer.vocab_file
    words = build_tokenizer(run.tokenizer).vocab_size if has_tokenizer else 0 if checkpoint else args.vocab_size or 257
    start = CheckpointConfig()
    if checkpoint and not args.shrink:
        start = CheckpointConfig(load=str(checkpoint.folder), finetune=True, qkv_layout=options.qkv_layout)
    scaling: dict[str, Any] = {
        "initial_loss_scale": 256,
        "min_loss_scale": 1,
        "loss_scale": run.optimizer.loss_scale and 256,
    }
    return replace(
        run,
        model=replace(
            fitted_model(run, words, checkpoint), attention_dropout=0, hidden_dropout=0, embedding_dropout=None
        ),
        parallel=replace(run.parallel, distributed_backend=None),
        data=replace(run.data, dataloader_type="single", num_workers=0),
        optimizer=replace(run.optimizer, optimizer="adam", adam_eps=_EPSILON, **scaling),
        loop=LoopConfig(seed=run.loop.seed, eval_iters=0),
        checkpoint=start,
        logging=LoggingConfig(),
    )


def _one_process(run: RunConfig) -> RunConfig:
    plain: dict[str, Any] = {
        field.name: field.default for field in fields(ModelConfig) if field.name in EXECUTION_FIELDS
    }
    optimizer = replace(
        run.optimizer, zero_stage=0, cpu_optimizer=False, optimizer_backend="torch", deepspeed_options={}
    )
    return replace(run, model=replace(run.model, **plain), parallel=ParallelConfig(), optimizer=optimizer)


def _describe(run: RunConfig) -> str:
    model, parallel, schedule = run.model, run.parallel, run.schedule
    chunks = f", FPDT in chunks of {model.chunk_size}" * bool(model.chunk_size)
    return (
        f"layout: TP {parallel.tensor_model_parallel_size} x Ulysses {parallel.ds_sequence_parallel_size} x "
        f"PP {parallel.pipeline_model_parallel_size} x DP {parallel.data_parallel_size}, "
        f"ZeRO {run.optimizer.zero_stage}{chunks}, on {describe_devices(parallel.world_size)}\n"
        f"model: {model.num_layers} layers, hidden size {model.hidden_size}, {model.num_attention_heads} query and "
        f"{model.num_key_value_heads} K/V heads of {model.kv_channels}, MLP {model.ffn_hidden_size}, "
        f"{model.vocab_size} words, from {run.checkpoint.load or 'random weights'}\n"
        f"steps: {schedule.train_iters} of Adam at {_RATE:g} on {schedule.global_batch_size} x {run.data.seq_length} "
        "random tokens, without dropout"
    )


def _report(found: Sequence[Difference], limits: Limits, rule: str) -> bool:
    def cell(each: Difference) -> str:
        return f"{each.value:8.1e}{'*' if limits.exceeded_by(each) else ' '}"

    of_kind = {kind: [each for each in found if each.quantity == kind] for kind in ("loss", "gradient norm", "weight")}
    gradients = {each.place: each for each in found if each.quantity == "gradient"}
    width = max(len(name) for name in gradients)
    for kind in ("loss", "gradient norm"):
        print(f"{kind:{width}} {cell(max(of_kind[kind], key=lambda each: each.value))}")
    print(f"{'':{width}}   weight  gradient")
    print(*(f"{each.place:{width}} {cell(each)} {cell(gradients[each.place])}" for each in of_kind["weight"]), sep="\n")
    departing = [each for each in found if limits.exceeded_by(each)]
    if not departing:
        print(f"MATCH: nothing differs by more than {rule}")
        return True
    first = departing[0]
    print(f"MISMATCH: the first to depart is the {first.quantity} of {first.place}, by {first.value:.1e}")
    if first.quantity not in ("gradient", "weight"):
        for tensor in [each for each in departing if each.quantity in ("gradient", "weight")][:1]:
            print(f"The first tensor to depart is the {tensor.quantity} of {tensor.place}")
    return False

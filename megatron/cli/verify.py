"""Train a few steps in the layout that the flags give and in one process, and compare the two."""

import argparse
import math
from collections.abc import Sequence
from contextlib import suppress

from megatron.cli.startup import importing, world_size
from megatron.config import arguments, finetune
from megatron.config.flags.parser import build_parser, show_only
from megatron.config.limits import ROUNDING_MARGIN
from megatron.config.rank_counts import parse_for_first_multiple
from megatron.config.run import DEFAULT_TOKENIZER
from megatron.errors import UsageError


def _add_flags(parser: argparse.ArgumentParser) -> None:
    parser.prog, parser.description = "python -m megatron verify", __doc__
    parser.epilog = "Give it the flags of pretrain_gpt.py, or of finetune, too."
    show_only(parser, [])
    finetune.add_flags(parser)
    add = parser.add_argument_group("Verification").add_argument
    add("--shrink", action="store_true", help="Scale the model down, keeping its heads, remainders and features")
    add("--data-parallel-size", type=int, dest="replicas", metavar="N", help="(default: as few as ZeRO and EP need)")
    add("--steps", type=int, default=3, help="(default: %(default)s)")
    add(
        "--tolerance",
        type=float,
        help=f"Of relative differences in fp32 (default: {ROUNDING_MARGIN} x the rounding floor)",
    )


def main(argv: Sequence[str]) -> None:
    if world_size() > 1:
        raise UsageError("verify starts its own ranks; run it with python, not with a launcher")
    args = _parse(argv)
    is_valid_tolerance = args.tolerance is None or args.tolerance >= 0
    if args.steps < 1 or not is_valid_tolerance:
        raise UsageError(f"--steps {args.steps} must be positive, and --tolerance {args.tolerance} not negative")
    with importing():
        from megatron.cli.work.verify import verify
    verify(args)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parses the flags for a number of ranks that fits them, since no launcher has chosen one."""
    parser = build_parser()
    _add_flags(parser)
    typed, _ = parser.parse_known_args(argv)
    stage_size = typed.tensor_model_parallel_size * typed.ds_sequence_parallel_size * typed.context_parallel_size
    replica_size = max(1, stage_size * typed.pipeline_model_parallel_size)  # parse_args names a size below 1

    def parse(replicas: int) -> argparse.Namespace:
        defaults = {"micro_batch_size": 2, "tokenizer_type": DEFAULT_TOKENIZER}
        if finetune.is_asked_for(typed):
            defaults = finetune.DEFAULTS
        return arguments.parse_args(
            argv, replica_size * replicas, extra_args_provider=_add_flags, args_defaults=defaults
        )

    if typed.replicas is not None:
        if typed.replicas < 1:
            raise UsageError(f"--data-parallel-size must be positive, not {typed.replicas}")
        return parse(typed.replicas)

    # A JSON with all three batch sizes fixes the number of replicas.
    ep, sequence_ranks = _expert_ranks(typed), typed.ds_sequence_parallel_size * typed.context_parallel_size
    fewest = ep // math.gcd(ep, sequence_ranks)
    args = parse_for_first_multiple(parse, fewest) if typed.deepspeed_config else parse(fewest)
    zero_ranks = sequence_ranks * args.data_parallel_size // ep
    if args.world_size == 1 or (args.zero_stage and zero_ranks == 1):
        # Nothing would be split, so take twice the replicas if the batch sizes allow that.
        with suppress(UsageError):
            doubled = parse(2 * fewest)
            samples_at_once = doubled.data_parallel_size * doubled.micro_batch_size
            if finetune.is_asked_for(typed) or doubled.global_batch_size % samples_at_once == 0:
                return doubled
    return args


def _expert_ranks(typed: argparse.Namespace) -> int:
    """1 for a model that is known to be dense. A checkpoint, which is not open yet, may bring experts."""
    may_have_experts = typed.load or max(typed.num_experts) > 1
    return max(1, typed.moe_expert_parallel_size) if may_have_experts else 1

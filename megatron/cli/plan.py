"""Say which layouts fit a job into its devices, and which is fastest. It needs no GPU, data, tokenizer or weights."""

import argparse
import math
from collections.abc import Sequence
from functools import partial

from megatron.cli.startup import importing, world_size
from megatron.config import arguments, finetune
from megatron.config.devices import DEVICES, FIGURES, parse_device
from megatron.config.flags.parser import build_parser, describe_only
from megatron.config.rank_counts import parse_for_first_multiple
from megatron.config.run import DEFAULT_TOKENIZER
from megatron.errors import UsageError
from megatron.planning.ranks import MOST_RANKS, Parse, parse_for_some_ranks

_GPUS_PER_NODE = 8
_CANDIDATES, _CANDIDATES_AT_LONGEST = 8, 3  # few layouts fit at the longest length
_HELP = {
    "load": "The model: a folder in any format, or a name on the hub. Only its config is read",
    "vocab_size": "Words in the vocabulary, in place of a tokenizer",
    "seq_length": "Tokens in a sample",
    "global_batch_size": "Samples in a step (default: one micro-batch for each data-parallel rank)",
}


def _add_flags(parser: argparse.ArgumentParser) -> None:
    parser.prog, parser.description = "python -m megatron plan", __doc__
    parser.epilog = "Give it the flags of pretrain_gpt.py, or of finetune, too. Layout flags among them are kept."
    describe_only(parser, _HELP)
    finetune.add_flags(parser)
    add = parser.add_argument_group("Planning").add_argument
    add("--ranks", type=int, metavar="N", help="Processes in the job (default: as few as the layout flags need)")
    add(
        "--device",
        default="cpu",
        help=f"{', '.join(DEVICES)}, or a GPU's figures, as in memory=48,tflops=150. Figures may follow a name: "
        f"{', '.join(FIGURES)}. Sizes are in GiB and rates in GB/s (default: %(default)s)",
    )
    add(
        "--ranks-per-node",
        type=int,
        metavar="N",
        help=f"Ranks that share a machine's fast links (default: {_GPUS_PER_NODE} GPUs, or all CPU ranks)",
    )
    add("--only-this-layout", action="store_true", help="Judge the given flags alone, as a run would take them")
    add("--longest", action="store_true", help="Find the longest sequence that fits")
    add(
        "--candidates",
        type=int,
        metavar="N",
        help=f"Layouts to trace (default: {_CANDIDATES}, or {_CANDIDATES_AT_LONGEST} with --longest)",
    )
    add("--json", action="store_true", help="Print the layouts as JSON, and nothing else")


def main(argv: Sequence[str]) -> None:
    if world_size() > 1:
        raise UsageError("plan needs only one process; run it with python, not with a launcher, and give --ranks")
    parser = build_parser()
    _add_flags(parser)
    options, _ = parser.parse_known_args(argv)
    for name in ("ranks", "ranks_per_node", "candidates"):
        if (value := getattr(options, name)) is not None and value < 1:
            raise UsageError(f"--{name.replace('_', '-')} must be positive, not {value}")
    options.candidates = options.candidates or (_CANDIDATES_AT_LONGEST if options.longest else _CANDIDATES)
    device = parse_device(options.device)
    if options.skip_train:
        raise UsageError("plan estimates training, which needs more than evaluation does; remove --skip-train")
    defaults = finetune.DEFAULTS if finetune.is_asked_for(options) else {"tokenizer_type": DEFAULT_TOKENIZER}

    def parse(flags: Sequence[str], ranks: int) -> argparse.Namespace:
        return arguments.parse_args([*argv, *flags], ranks, extra_args_provider=_add_flags, args_defaults=defaults)

    options.ranks = options.ranks or _fewest_ranks(options, parse)
    if options.ranks > MOST_RANKS:
        raise UsageError(f"plan takes up to {MOST_RANKS} ranks, not {options.ranks}; plan for fewer data-parallel ones")
    options.ranks_per_node = options.ranks_per_node or (options.ranks if device.is_cpu else _GPUS_PER_NODE)
    parse_for_some_ranks(parse, options.ranks)  # so that a mistake is reported at once
    with importing():
        from megatron.planning.tracing.fake_machine import prepare

        prepare(device)
        from megatron.cli.work.plan import plan
    plan(parse, options, device)


def _fewest_ranks(typed: argparse.Namespace, parse: Parse) -> int:
    """parse_args names a size below 1."""
    sequence_ranks = typed.ds_sequence_parallel_size * typed.context_parallel_size
    model_ranks = typed.tensor_model_parallel_size * typed.pipeline_model_parallel_size
    fewest = max(1, model_ranks * math.lcm(sequence_ranks, typed.moe_expert_parallel_size))
    if not typed.deepspeed_config:
        return fewest
    # With all three batch sizes, it fixes the number of data-parallel ranks.
    return parse_for_first_multiple(partial(parse, []), fewest).world_size

"""Convert a checkpoint between Lockstep's, Hugging Face's and Megatron-DeepSpeed's formats, in one CPU process."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from megatron.cli.startup import importing
from megatron.config.conversion import DTYPE_NAMES, FORMATS, LOADERS, Target
from megatron.config.run import QKV_LAYOUTS
from megatron.errors import Parser, UsageError


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="python -m megatron convert", description=__doc__, allow_abbrev=False)
    parser.add_argument("--input", required=True, metavar="SOURCE", help="a folder in any format, or a hub name")
    parser.add_argument("--input-qkv-layout", choices=QKV_LAYOUTS, help="a Megatron-DeepSpeed input's")
    parser.add_argument("--true-vocab-size", type=int, help="such an input's vocabulary without its padding")
    parser.add_argument("--output", required=True, type=Path, metavar="FOLDER")
    parser.add_argument("--to", required=True, choices=FORMATS, help="peft is a LoRA adapter; the others merge it")
    parser.add_argument("--dtype", choices=DTYPE_NAMES, help="without it, the weights stay as they are")
    parser.add_argument("--overwrite", action="store_true", help="replace the checkpoint that --output holds")
    parser.add_argument(
        "--weights-only",
        action="store_true",
        help="drop the state of a Megatron-DeepSpeed run, which --to native keeps",
    )
    group = parser.add_argument_group("Megatron-DeepSpeed")
    group.add_argument("--qkv-layout", choices=QKV_LAYOUTS, help="the output's with --to megatron, else the input's")
    group.add_argument("--target-tp", type=int, default=Target.tp)
    group.add_argument("--target-pp", type=int, default=Target.pp)
    group.add_argument(
        "--target-loader",
        choices=LOADERS,
        help="for a run there without --deepspeed, with it and --no-pipeline-parallel, or with --deepspeed alone",
    )
    group.add_argument("--make-vocab-size-divisible-by", type=int, help="pads each output rank's embedding rows")
    group.add_argument("--keep-iteration", action="store_true", help="write iter_N, not release")
    return parser


def main(argv: Sequence[str]) -> None:
    args = build_parser().parse_args(argv)
    if args.to == "megatron":
        layout = args.input_qkv_layout
    else:
        _refuse_megatron_options(args)
        layout = args.input_qkv_layout or args.qkv_layout
    with importing():
        from megatron.checkpointing.convert import convert
        from megatron.checkpointing.formats import open_checkpoint
        from megatron.checkpointing.source import DTYPES

    source = open_checkpoint(
        args.input, qkv_layout=layout, true_vocab_size=args.true_vocab_size, keeps_adapter=args.to == "peft"
    )
    print(f"reading {source.folder}: {source.format}", *source.notes, sep="\n  ", flush=True)
    iteration = None
    if args.keep_iteration:
        iteration = source.iteration or None  # upstream takes a tracker of 0 for a damaged one
    target = Target(
        args.target_tp,
        args.target_pp,
        args.qkv_layout,
        iteration,
        args.make_vocab_size_divisible_by,
        args.target_loader,
    )
    notes = convert(
        source,
        args.output,
        args.to,
        dtype=DTYPES.get(args.dtype),
        target=target,
        overwrite=args.overwrite,
        weights_only=args.weights_only,
    )
    print(f"wrote {args.output}", *notes, sep="\n  ")


def _refuse_megatron_options(args: argparse.Namespace) -> None:
    """In a conversion to another format, only the input can have a layout."""
    is_split = args.target_tp != 1 or args.target_pp != 1
    if is_split or args.target_loader or args.keep_iteration or args.make_vocab_size_divisible_by is not None:
        raise UsageError(
            "--target-tp, --target-pp, --target-loader, --make-vocab-size-divisible-by and --keep-iteration "
            f"need --to megatron; --to {args.to} has no layout"
        )
    if args.qkv_layout and args.input_qkv_layout and args.qkv_layout != args.input_qkv_layout:
        raise UsageError(f"--qkv-layout {args.qkv_layout} contradicts --input-qkv-layout {args.input_qkv_layout}")

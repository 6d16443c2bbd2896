"""Convert a checkpoint between Lockstep's, Hugging Face's and Megatron-DeepSpeed's formats, in one CPU process."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from megatron.checkpointing.convert import FORMATS, convert
from megatron.checkpointing.formats import open_checkpoint
from megatron.checkpointing.megads.places import LAYOUTS
from megatron.checkpointing.megads.writer import Target
from megatron.checkpointing.source import DTYPES
from megatron.errors import Parser, UsageError


def input_parser() -> argparse.ArgumentParser:
    """The flags that say what is read, and how."""
    parser = Parser(prog="python -m megatron convert", description=__doc__, allow_abbrev=False)
    parser.add_argument("--input", required=True, metavar="SOURCE", help="a folder in any format, or a hub name")
    parser.add_argument("--input-qkv-layout", choices=LAYOUTS, help="a Megatron-DeepSpeed input's")
    parser.add_argument("--true-vocab-size", type=int, help="such an input's vocabulary without its padding")
    return parser


def main(argv: Sequence[str]) -> None:
    parser = input_parser()
    parser.add_argument("--output", required=True, type=Path, metavar="FOLDER")
    parser.add_argument("--to", required=True, choices=FORMATS)
    parser.add_argument("--dtype", choices=DTYPES, help="without it, the weights stay as they are")
    parser.add_argument("--overwrite", action="store_true", help="replace the checkpoint that --output holds")
    group = parser.add_argument_group("Megatron-DeepSpeed")
    group.add_argument("--qkv-layout", choices=LAYOUTS, help="the output's with --to megatron, else the input's")
    group.add_argument("--target-tp", type=int, default=1)
    group.add_argument("--target-pp", type=int, default=1)
    group.add_argument("--make-vocab-size-divisible-by", type=int, help="pads each output rank's embedding rows")
    group.add_argument("--keep-iteration", action="store_true", help="write iter_N, not release")
    args = parser.parse_args(argv)

    is_export = args.to == "megatron"
    multiple = args.make_vocab_size_divisible_by
    if not is_export and (args.target_tp != 1 or args.target_pp != 1 or args.keep_iteration or multiple is not None):
        raise UsageError(
            "--target-tp, --target-pp, --make-vocab-size-divisible-by and --keep-iteration need --to megatron; "
            f"--to {args.to} has no layout"
        )
    if not is_export and len({args.qkv_layout, args.input_qkv_layout} - {None}) > 1:
        raise UsageError(f"--qkv-layout {args.qkv_layout} contradicts --input-qkv-layout {args.input_qkv_layout}")
    layout = args.input_qkv_layout or (None if is_export else args.qkv_layout)
    source = open_checkpoint(args.input, qkv_layout=layout, true_vocab_size=args.true_vocab_size)
    print(f"reading {source.folder}: {source.format}", *source.notes, sep="\n  ", flush=True)
    # Upstream takes a tracker of 0 for a damaged one.
    iteration = (getattr(source, "iteration", 0) or None) if args.keep_iteration else None
    target = Target(args.target_tp, args.target_pp, args.qkv_layout, iteration, multiple)
    notes = convert(source, args.output, args.to, dtype=DTYPES.get(args.dtype), target=target, overwrite=args.overwrite)
    print(f"wrote {args.output}", *notes, sep="\n  ")

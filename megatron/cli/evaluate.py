"""Measure how well any checkpoint uses a long context: its loss by position, and passkey retrieval."""

import argparse
import importlib.util
import os
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from megatron.cli.startup import importing, world_size
from megatron.config import arguments, flag, limits
from megatron.config.flags import FLAGS
from megatron.config.flags.parser import show_only
from megatron.config.longer_context import ROTARY_FIELDS
from megatron.config.run import TokenizerConfig
from megatron.errors import UsageError

_FPDT_SETTINGS = ("ds_sequence_parallel_fpdt_chunk_size", "ds_sequence_parallel_fpdt_offloading")
# The flags of pretrain_gpt.py that mean something here. All others are refused.
_SHARED_FLAGS = (
    "load",
    "load_tag",
    "qkv_layout",
    "data_path",
    "split",
    "seq_length",
    "micro_batch_size",
    "seed",
    "fp16",
    "bf16",
    "attention_backend",
    "fused_kernels",
    "tensor_model_parallel_size",
    "sequence_parallel",
    "ds_sequence_parallel_size",
    "context_parallel_size",
    "moe_expert_parallel_size",
    "ds_sequence_parallel_fpdt",
    *_FPDT_SETTINGS,
    "pipeline_model_parallel_size",
    "distributed_backend",
    "distributed_timeout_minutes",
    "local_rank",
    *ROTARY_FIELDS,
    *("rotary_base", "rotary_scaling_factor", "rope_type", "use_rope_scaling"),  # Megatron-LM's names for some
    *(field.name for field in fields(TokenizerConfig)),
)
# What they mean here, where that is not what they mean in training.
_NOTES = {
    "load": "A checkpoint's folder, or a model's name on the Hugging Face hub (required)",
    "data_path": "Held-out text for the loss: indexed datasets' prefixes, or text, JSON Lines, Parquet or Arrow files",
    "split": "Read only the validation share of an indexed dataset that a run split so. Without it, all is read",
    "seq_length": "Tokens in a window of text, and the longest passkey prompt. Without it, the model's own length, "
    f"up to {limits.LONGEST_DEFAULT_EVALUATION}",
    "micro_batch_size": "Windows or prompts in one pass of one data-parallel rank (default: 1)",
    "seed": "Seed of the passkeys",
    "fp16": "Compute in float16",
    "bf16": "Compute in bfloat16",
    "tokenizer_type": "Without it, the checkpoint's own tokenizer",
}
_LOSS_DEFAULTS = {"max_windows": 32, "position_buckets": 16}
_PASSKEY_DEFAULTS = {"passkey_depths": [0.0, 0.25, 0.5, 0.75, 1.0], "passkey_trials": 4}
_LOSS_FLAGS = (*_LOSS_DEFAULTS, "pack_documents", "json_key", "parse_special_tokens")
_PASSKEY_FLAGS = (*_PASSKEY_DEFAULTS, "passkey_lengths")
_POSITIVE_FLAGS = ("seq_length", "micro_batch_size", "max_windows", "position_buckets", "passkey_trials")


def _add_flags(parser: argparse.ArgumentParser) -> None:
    parser.prog, parser.description = "python -m megatron evaluate", __doc__
    show_only(parser, _SHARED_FLAGS, _NOTES)
    defaults = _LOSS_DEFAULTS | _PASSKEY_DEFAULTS

    # These have no default in the parser, so that one which was typed in vain can be refused.
    add = parser.add_argument_group("Loss by position, with --data-path").add_argument
    add("--max-windows", type=int, metavar="N", help=f"Read at most this many (default: {defaults['max_windows']})")
    add("--position-buckets", type=int, metavar="N", help=f"Rows of results (default: {defaults['position_buckets']})")
    add("--pack-documents", action="store_const", const=True, help="Join documents, and do not skip the short ones")
    add("--json-key", metavar="KEY", help="The field or column with the text (default: text)")
    add("--parse-special-tokens", action="store_const", const=True, help="Read <|im_start|> and the like as that token")

    add = parser.add_argument_group("Passkey retrieval").add_argument
    add("--no-passkey", action="store_true", help="Measure only the loss")
    add("--passkey-lengths", type=int, nargs="+", metavar="N", help="(default: --seq-length, halved up to three times)")
    add("--passkey-depths", type=float, nargs="+", metavar="X", help="From 0, the start, to 1 (default: in quarters)")
    add("--passkey-trials", type=int, metavar="N", help=f"Keys at each place (default: {defaults['passkey_trials']})")

    add = parser.add_argument_group("Results").add_argument
    add("--output", type=Path, metavar="FILE", help="Write them as JSON")
    add("--plot", type=Path, metavar="FILE", help="Draw them, as .png, .svg or .pdf. It needs matplotlib")
    add("--compare", type=Path, nargs="+", default=[], metavar="FILE", help="Earlier --output files to draw too")
    add("--label", help="Their name in a plot (default: what --load names)")


def main(argv: Sequence[str]) -> None:
    args = arguments.parse_args(argv, world_size(), extra_args_provider=_add_flags)
    _refuse_unused(args)
    for name, value in (_LOSS_DEFAULTS | _PASSKEY_DEFAULTS | {"micro_batch_size": 1}).items():
        if getattr(args, name) is None:
            setattr(args, name, value)
    _check_numbers(args)
    _check_files(args)
    with importing():
        from megatron.cli.work.evaluate import evaluate
    evaluate(args)


def _refuse_unused(args: argparse.Namespace) -> None:
    if foreign := [FLAGS[name].names[0] for name in sorted(args.given) if name not in _SHARED_FLAGS]:
        raise UsageError(
            f"evaluate has no use for {', '.join(foreign)}: it trains nothing, and takes the model from --load. "
            "Give only the flags that --help lists"
        )
    if not args.load:
        raise UsageError("give --load, with a checkpoint's folder or a model's name on the Hugging Face hub")
    if args.data_path == []:
        raise UsageError("--data-path names no text; give it a dataset's prefix or a file")
    if args.no_passkey and not args.data_path:
        raise UsageError("--no-passkey leaves nothing to measure; add --data-path for the loss")
    typed = args.given | {name for name in (*_LOSS_FLAGS, *_PASSKEY_FLAGS) if getattr(args, name) is not None}
    for names, is_used, reason in (
        ((*_LOSS_FLAGS, "split"), args.data_path, "without --data-path"),
        ((*_PASSKEY_FLAGS, "seed"), not args.no_passkey, "with --no-passkey"),
        (_FPDT_SETTINGS, args.ds_sequence_parallel_fpdt, "without --ds-sequence-parallel-fpdt"),
        (("seq_length",), args.data_path or not args.passkey_lengths, "with --passkey-lengths and no --data-path"),
    ):
        unused = [flag(name) for name in names if name in typed]
        if unused and not is_used:
            raise UsageError(f"{unused[0]} has no effect {reason}; leave it out")


def _check_numbers(args: argparse.Namespace) -> None:
    for name in _POSITIVE_FLAGS:
        value = getattr(args, name)
        if value is not None and value < 1:
            raise UsageError(f"{flag(name)} must be positive, not {value}")
    limits.check("passkey_trials", args.passkey_trials)
    for length in args.passkey_lengths or ():
        limits.check("passkey_lengths", length)
    for depth in args.passkey_depths:
        if not 0 <= depth <= 1:
            raise UsageError(f"--passkey-depths are fractions of the prompt, from 0 to 1, not {depth}")


def _check_files(args: argparse.Namespace) -> None:
    """The results come at the end, which is too late to learn that they cannot be written."""
    if args.compare and not args.plot:
        raise UsageError("--compare draws earlier results in the plot; add --plot FILE")
    if args.label and not (args.output or args.plot):
        raise UsageError("--label names the results in a file; add --output or --plot")
    if args.plot and args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--plot {args.plot} must end in .png, .svg or .pdf")
    if args.plot and importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--plot needs matplotlib; run `pip install matplotlib`, or leave it out")
    taken = {Path(path).resolve() for path in (*args.compare, *(args.data_path or ()))}
    for name, path in (("--output", args.output), ("--plot", args.plot)):
        if path is None:
            continue
        if path.resolve() in taken:
            raise UsageError(f"{name} {path} would overwrite a file that another flag names; choose another")
        taken.add(path.resolve())
        nearest = next(each for each in (path, *path.absolute().parents) if os.access(each, os.F_OK))
        is_right_kind = not nearest.is_dir() if nearest == path else nearest.is_dir()
        if not is_right_kind or not os.access(nearest, os.W_OK):
            raise UsageError(f"cannot write {name} {path}; name a file in a folder that you may write to")

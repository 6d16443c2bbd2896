"""The command lines of Megatron-DeepSpeed's converters, each turned into that of `python -m megatron convert`."""

import argparse
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from megatron.cli import convert
from megatron.cli.startup import importing
from megatron.config import ARCHITECTURE_FIELDS, flag
from megatron.config.arguments import SYNONYMS
from megatron.config.conversion import Target
from megatron.config.experts import EXPERT_FIELDS
from megatron.config.flags import FLAGS
from megatron.config.flags.parser import build_parser
from megatron.errors import Parser, UsageError

# --vocab-size is an option of the tokenizer.
_ARCHITECTURE = set(ARCHITECTURE_FIELDS) - {"vocab_size"}


def main(argv: Sequence[str]) -> None:
    """The first word names the tool."""
    translators: dict[str, Callable[[Sequence[str]], list[str]]] = {
        "hf2megads_weight_converter": _hf2megads,
        "checkpoint_util": _checkpoint_util,
        "deepspeed_to_megatron": partial(_from_deepspeed, to="megatron"),
        "deepspeed_to_transformers": partial(_from_deepspeed, to="hf"),
    }
    translate = translators[argv[0]]
    # Upstream's converter needs a process for each target rank, so scripts start several.
    if os.environ.get("RANK", "0") == "0":
        convert.main(translate(argv[1:]))


def _options(**values: object) -> list[str]:
    """The values as a command line. True is a switch, and None and False are left out."""
    words = []
    for name, value in values.items():
        if value is True:
            words.append(flag(name))
        elif value is not None and value is not False:
            words += [flag(name), str(value)]
    return words


def _hf2megads(words: Sequence[str]) -> list[str]:
    parser = build_parser()
    parser.add_argument("--hf-ckpt-dir", help="the Hugging Face model: a folder or a hub name")
    parser.add_argument("--to-hf-ckpt", action="store_true", help="convert --load to Hugging Face's, in SAVE/release")
    parser.add_argument("--hf-ckpt-num-shards", type=int, help="No effect: the files say it")
    parser.add_argument("--load-mode", choices=("torchbin", "safetensor", "auto"), help="No effect: the files say it")
    parser.add_argument("--overwrite", action="store_true")
    # argparse leaves an attribute that is already there alone, so None marks a flag that was not typed.
    args = parser.parse_args(words, argparse.Namespace(**dict.fromkeys(FLAGS)))
    source = args.load if args.to_hf_ckpt else args.hf_ckpt_dir
    if not source or not args.save:
        raise UsageError(f"give {'--load' if args.to_hf_ckpt else '--hf-ckpt-dir'} and --save")
    if args.load_tag and not args.to_hf_ckpt:
        raise UsageError("--load-tag chooses a save in --load, which only --to-hf-ckpt reads; remove it")
    if args.load_tag:
        source = f"{source}/{args.load_tag}"
    _check_architecture({name: getattr(args, name) for name in FLAGS if getattr(args, name) is not None}, source)

    dtype = None
    if args.fp16:
        dtype = "fp16"
    elif args.bf16:
        dtype = "bf16"
    common = _options(input=source, dtype=dtype, overwrite=args.overwrite)
    if args.to_hf_ckpt:
        return common + _options(output=f"{args.save}/release", to="hf", qkv_layout=args.qkv_layout)
    return common + _options(
        output=args.save,
        to="megatron",
        qkv_layout=args.qkv_layout or "interleaved",
        target_tp=args.tensor_model_parallel_size,
        target_pp=args.pipeline_model_parallel_size,
        make_vocab_size_divisible_by=args.make_vocab_size_divisible_by,
    )


def _check_architecture(typed: dict[str, Any], source: str) -> None:
    """Refuses the typed flags that describe another model than the source's."""
    with importing():
        from megatron.checkpointing.formats import open_checkpoint
        from megatron.checkpointing.megads.saved_args import NEUTRAL
        from megatron.checkpointing.source import differences

    config = open_checkpoint(source).config

    def change_the_model(*names: str) -> bool:
        values = {SYNONYMS.get(name, name): typed[name] for name in names}
        try:
            return bool(differences(config, replace(config, **values)))
        except UsageError:
            return True

    names = [name for name in typed if SYNONYMS.get(name, name) in _ARCHITECTURE]
    if not config.has_experts and set(typed.get("num_experts", [1])) == {1}:
        names = [name for name in names if name not in EXPERT_FIELDS]
    wrong = []
    # They are tried together first, since one flag may undo another, as --openai-gelu does --no-bias-gelu-fusion.
    if change_the_model(*names):
        wrong = [name for name in names if change_the_model(name)] or names
    wrong += [name for name in typed if name in NEUTRAL and typed[name] not in NEUTRAL[name]]
    if wrong:
        raise UsageError(
            f"{', '.join(FLAGS[name].spell(typed[name]) for name in wrong)} contradicts {source}; "
            f"leave that out, or correct it by `python -m megatron inspect {source}`"
        )


def _checkpoint_util(words: Sequence[str]) -> list[str]:
    parser = Parser(description="Change a checkpoint's TP and PP sizes.", allow_abbrev=False)
    parser.add_argument("--model-type", required=True, choices=["GPT"])
    parser.add_argument("--load-dir", required=True)
    parser.add_argument("--save-dir", required=True)
    for name in ("--loader", "--saver"):
        parser.add_argument(name, choices=["megatron"])
    parser.add_argument("--true-vocab-size", type=int)
    parser.add_argument("--vocab-file", help="a vocab.json that gives the true vocabulary size")
    parser.add_argument("--target-tensor-parallel-size", type=int, help="without it, the input's")
    parser.add_argument("--target-pipeline-parallel-size", type=int, help="without it, the input's")
    parser.add_argument("--max-queue-size", type=int, help="No effect")
    parser.add_argument("--no-checking", action="store_true", help="No effect")
    parser.add_argument("--megatron-path", help="No effect")
    args, rest = parser.parse_known_args(words)
    size = args.true_vocab_size
    if args.vocab_file:
        with importing():
            from megatron.checkpointing.hf_files import read_json

        counted = len(read_json(Path(args.vocab_file)))
        if size not in (None, counted):
            raise UsageError(f"--true-vocab-size {size} contradicts --vocab-file, which has {counted} words")
        size = counted
    files = _options(input=args.load_dir, output=args.save_dir, true_vocab_size=size)
    target = _megatron_target([*files, *rest], args.target_tensor_parallel_size, args.target_pipeline_parallel_size)
    return [*files, *target, "--keep-iteration", *rest]


def _from_deepspeed(words: Sequence[str], to: str) -> list[str]:
    parser = Parser(description="Other flags go to python -m megatron convert.", allow_abbrev=False)
    parser.add_argument("--input_folder", required=True)
    parser.add_argument("--output_folder", required=True)
    parser.add_argument("--target_tp", type=int, default=Target.tp)
    parser.add_argument("--target_pp", type=int, default=Target.pp)
    parser.add_argument("--for_release", action="store_true")
    args, rest = parser.parse_known_args(words)
    files = _options(input=args.input_folder, output=args.output_folder)
    if to == "hf":
        target = _options(to="hf", target_tp=args.target_tp, target_pp=args.target_pp)
    else:
        target = _megatron_target([*files, *rest], args.target_tp, args.target_pp)
        target += _options(keep_iteration=not args.for_release)
    return [*files, *target, *rest]


def _megatron_target(words: list[str], tp: int | None, pp: int | None) -> list[str]:
    """These tools keep what they are not asked to change, so the result loads in the release that wrote the input."""
    args = convert.build_parser().parse_args(["--to", "megatron", *words])
    with importing():
        from megatron.checkpointing.formats import open_checkpoint
        from megatron.checkpointing.megads.reader import MegatronCheckpoint

    source = open_checkpoint(args.input, qkv_layout=args.input_qkv_layout, true_vocab_size=args.true_vocab_size)
    stored = source.target if isinstance(source, MegatronCheckpoint) else Target()
    return _options(
        to="megatron",
        target_tp=stored.tp if tp is None else tp,
        target_pp=stored.pp if pp is None else pp,
        qkv_layout=stored.qkv_layout,
    )

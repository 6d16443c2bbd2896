"""The command lines of Megatron-DeepSpeed's converters, each turned into that of `python -m megatron convert`."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from megatron.checkpointing.formats import open_checkpoint
from megatron.checkpointing.hf_files import read_json
from megatron.checkpointing.megads.saved_args import NEUTRAL
from megatron.checkpointing.megads.writer import Target
from megatron.checkpointing.source import differences
from megatron.cli import convert
from megatron.config import RUN_FIELDS, ModelConfig, flag
from megatron.config.arguments import SYNONYMS, build_parser
from megatron.config.flags import FLAGS
from megatron.errors import Parser, UsageError

# --vocab-size is an option of the tokenizer.
_ARCHITECTURE = {field.name for field in fields(ModelConfig)} - {*RUN_FIELDS, "vocab_size"}


def main(argv: Sequence[str]) -> None:
    """The first word names the tool."""
    tool = {
        "hf2megads_weight_converter": _hf2megads,
        "checkpoint_util": _checkpoint_util,
        "deepspeed_to_megatron": lambda words: _from_deepspeed(words, "megatron"),
        "deepspeed_to_transformers": lambda words: _from_deepspeed(words, "hf"),
    }[argv[0]]
    # Upstream's converter needs a process for each target rank, so scripts start several.
    if os.environ.get("RANK", "0") == "0":
        convert.main([str(word) for word in tool(argv[1:])])


def _options(**values: object) -> list[object]:
    return [word for name, value in values.items() if value is not None for word in (flag(name), value)]


def _hf2megads(words: Sequence[str]) -> list[object]:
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
    source = f"{source}/{args.load_tag}" if args.load_tag else source
    _check_architecture({name: getattr(args, name) for name in FLAGS if getattr(args, name) is not None}, source)
    common = _options(input=source, dtype="fp16" if args.fp16 else "bf16" if args.bf16 else None)
    common += ["--overwrite"] * args.overwrite
    if args.to_hf_ckpt:
        return common + _options(output=f"{args.save}/release", to="hf", qkv_layout=args.qkv_layout)
    sizes = {"target_tp": args.tensor_model_parallel_size, "target_pp": args.pipeline_model_parallel_size}
    sizes["make_vocab_size_divisible_by"] = args.make_vocab_size_divisible_by
    return common + _options(output=args.save, to="megatron", qkv_layout=args.qkv_layout or "interleaved", **sizes)


def _check_architecture(typed: dict[str, Any], source: str) -> None:
    config = open_checkpoint(source).config

    def contradict(*names: str) -> bool:
        try:
            values = {SYNONYMS.get(name, name): typed[name] for name in names}
            return bool(differences(config, replace(config, **values)))
        except UsageError:
            return True

    names = [name for name in typed if SYNONYMS.get(name, name) in _ARCHITECTURE]
    # One flag may undo another, as --openai-gelu does --no-bias-gelu-fusion.
    wrong = (list(filter(contradict, names)) or names) if contradict(*names) else []
    wrong += [name for name in typed if name in NEUTRAL and typed[name] not in NEUTRAL[name]]
    if wrong:
        raise UsageError(
            f"{', '.join(FLAGS[name].spell(typed[name]) for name in wrong)} contradicts {source}; "
            f"leave that out, or correct it by `python -m megatron inspect {source}`"
        )


def _checkpoint_util(words: Sequence[str]) -> list[object]:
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
        counted = len(read_json(Path(args.vocab_file)))
        if size not in (None, counted):
            raise UsageError(f"--true-vocab-size {size} contradicts --vocab-file, which has {counted} words")
        size = counted
    files = _options(input=args.load_dir, output=args.save_dir, true_vocab_size=size)
    target = _as_it_is([*files, *rest], args.target_tensor_parallel_size, args.target_pipeline_parallel_size)
    return [*files, *target, "--keep-iteration", *rest]


def _from_deepspeed(words: Sequence[str], to: str) -> list[object]:
    parser = Parser(description="Other flags go to python -m megatron convert.", allow_abbrev=False)
    parser.add_argument("--input_folder", required=True)
    parser.add_argument("--output_folder", required=True)
    parser.add_argument("--target_tp", type=int, default=1)
    parser.add_argument("--target_pp", type=int, default=1)
    parser.add_argument("--for_release", action="store_true")
    args, rest = parser.parse_known_args(words)
    files = _options(input=args.input_folder, output=args.output_folder)
    if to == "hf":
        return [*files, *_options(to=to, target_tp=args.target_tp, target_pp=args.target_pp), *rest]
    iteration = [] if args.for_release else ["--keep-iteration"]
    return [*files, *_as_it_is([*files, *rest], args.target_tp, args.target_pp), *iteration, *rest]


def _as_it_is(words: list[object], tp: int | None, pp: int | None) -> list[object]:
    """These tools keep what they are not asked to change, so the result loads in the release that wrote the input."""
    args, _ = convert.input_parser().parse_known_args([str(word) for word in words])
    source = open_checkpoint(args.input, qkv_layout=args.input_qkv_layout, true_vocab_size=args.true_vocab_size)
    own = getattr(source, "target", Target())
    return _options(
        to="megatron",
        target_tp=own.tp if tp is None else tp,
        target_pp=own.pp if pp is None else pp,
        qkv_layout=own.qkv_layout,
    )

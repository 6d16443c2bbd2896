"""Continue prompts or chat with any checkpoint that Lockstep reads, and print the text as it comes."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from megatron.cli.startup import importing, world_size
from megatron.config import arguments, flag, text_files
from megatron.config.flags.parser import show_only
from megatron.config.flags.script_flags import script_parser
from megatron.config.run import TokenizerConfig
from megatron.errors import UsageError

# The flags of pretrain_gpt.py that --help shows, besides the tokenizer's.
_SHARED_FLAGS = (
    "load",
    "load_tag",
    "qkv_layout",
    "tensor_model_parallel_size",
    "seed",
    "fp16",
    "bf16",
    "micro_batch_size",
    "attention_backend",
    "fused_kernels",
    "distributed_backend",
    "distributed_timeout_minutes",
)
_TRAINING_LAYOUT_FLAGS = ("context_parallel_size", "ds_sequence_parallel_size", "pipeline_model_parallel_size")
_POSITIVE_FLAGS = (
    "max_new_tokens",
    "prompt_chunk_size",
    "micro_batch_size",
    "temperature",
    "distributed_timeout_minutes",
)


def _add_flags(parser: argparse.ArgumentParser) -> None:
    parser.prog, parser.description = "python -m megatron generate", __doc__
    parser.epilog = "The other flags of pretrain_gpt.py are taken too; those of the model must match the checkpoint."
    show_only(parser, [*_SHARED_FLAGS, *(field.name for field in fields(TokenizerConfig))])
    add = parser.add_argument_group("Generation").add_argument
    add("--prompt", action="append", default=[], help="May be repeated. Without any, prompts are read from the input")
    add("--sample-input-file", "--prompt-file", type=Path, help="One prompt on each line")
    add("--num-samples", type=int, default=0, help="This many texts from no prompt")
    add("--sample-output-file", "--genfile", type=Path, help='Also append {"prompt", "text"} lines to this file')
    add("--chat", action="store_true", help="Each prompt is a user's turn. Typed turns make one conversation")
    add("--system", help="The system turn that starts each conversation of --chat")
    add("--max-new-tokens", "--out-seq-length", type=int, help="(default: 128; with --chat, the checkpoint's or 1024)")
    add("--greedy", action="store_true", help="Take the likeliest token, and do not sample")
    add("--temperature", type=float, help="(default: 1; with --chat, the checkpoint's)")
    add("--top-k", "--top_k", type=int, help="Sample among this many tokens; 0 is all")
    add("--top-p", "--top_p", type=float, help="Sample within this much probability; 0 is all")
    add("--prompt-chunk-size", type=int, default=2048, help="Prompt tokens read at once (default: %(default)s)")
    add("--parse-special-tokens", action="store_true", help="Read a prompt's <|im_start|> and the like as that token")
    add("--recompute", action="store_true", help="No effect: the cache gives the same result")


def main(argv: Sequence[str]) -> None:
    _refuse_training_layouts(argv)
    args = arguments.parse_args(argv, world_size(), extra_args_provider=_add_flags)
    _check(args)
    _check_chat(args)
    prompts = _given_prompts(args)
    if args.system:
        args.system = text_files.decode(os.fsencode(args.system))
    with importing():
        from megatron.cli.work.generate import generate
    generate(args, prompts)


def _refuse_training_layouts(argv: Sequence[str]) -> None:
    """Before the flags are checked as a whole, which would ask for the processes that such a layout needs."""
    parser, _ = script_parser(_add_flags)
    typed, _ = parser.parse_known_args(argv)
    for name in _TRAINING_LAYOUT_FLAGS:
        if (getattr(typed, name) or 1) > 1:
            raise UsageError(f"generation is split by TP alone; leave out {flag(name)}")


def _check(args: argparse.Namespace) -> None:
    if not args.load:
        raise UsageError("give --load, with a checkpoint's folder or a model's name on the Hugging Face hub")
    if args.world_size != args.tensor_model_parallel_size:
        raise UsageError(f"generation is split by TP alone; give --tensor-model-parallel-size {args.world_size}")
    if args.ds_sequence_parallel_fpdt:
        raise UsageError("--ds-sequence-parallel-fpdt is for training; --prompt-chunk-size reads a prompt in chunks")
    if args.compile:
        raise UsageError("--compile is for training; generation runs a fused step of its own, so leave it out")
    for name in _POSITIVE_FLAGS:
        value = getattr(args, name)
        if value is not None and not value > 0:
            hint = "; for the likeliest token use --greedy" if name == "temperature" else ""
            raise UsageError(f"{flag(name)} must be positive, not {value}{hint}")
    if (args.top_k or 0) < 0 or args.num_samples < 0 or not 0 <= (args.top_p or 0) <= 1:
        raise UsageError("--top-k and --num-samples must not be negative, and --top-p must be from 0 to 1")


def _check_chat(args: argparse.Namespace) -> None:
    if not args.chat:
        if args.system is not None:
            raise UsageError("--system is a turn of a conversation; add --chat")
        return
    if args.num_samples:
        raise UsageError("--num-samples generates from no prompt, but --chat answers one; repeat --prompt instead")
    if args.parse_special_tokens:
        raise UsageError("with --chat, only the template writes special tokens; leave out --parse-special-tokens")
    for name in ("temperature", "top_k", "top_p"):
        if args.greedy and getattr(args, name) is not None:
            raise UsageError(f"{flag(name)} is for sampling, which --greedy turns off; leave out one of them")


def _given_prompts(args: argparse.Namespace) -> list[str]:
    """The prompts that the flags give. If there are none, they will be read from the standard input."""
    prompts = [text_files.decode(os.fsencode(prompt)) for prompt in args.prompt]
    if args.sample_input_file:
        prompts += text_files.read_lines(args.sample_input_file)
    prompts += [""] * args.num_samples
    if args.sample_input_file and not prompts:
        raise UsageError(f"{args.sample_input_file} holds no prompt")
    return prompts

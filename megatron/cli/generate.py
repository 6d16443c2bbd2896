"""Continue prompts with any checkpoint that Lockstep reads, and print the text as it comes."""

import argparse
import io
import json
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import fields
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import torch
import torch.distributed as dist

from megatron.checkpointing.formats import open_checkpoint
from megatron.checkpointing.hf_files import read_json
from megatron.checkpointing.pretrained import from_pretrained
from megatron.checkpointing.source import Source, differences
from megatron.config import ModelConfig, arguments, flag, text_files
from megatron.config.flags.parser import show_only
from megatron.config.model import TrainingConfig
from megatron.config.run import DEFAULT_TOKENIZER, TokenizerConfig
from megatron.data.tokenizer import Tokenizer, build_tokenizer
from megatron.errors import UsageError
from megatron.kernels import backends, usage
from megatron.parallel import Mesh, launch
from megatron.parallel.group import Group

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
_POSITIVE_FLAGS = (
    "max_new_tokens",
    "prompt_chunk_size",
    "micro_batch_size",
    "temperature",
    "distributed_timeout_minutes",
)
_BATCH_SIZE = 8  # without --micro-batch-size


def _add_flags(parser: argparse.ArgumentParser) -> None:
    parser.prog, parser.description = "python -m megatron generate", __doc__
    parser.epilog = "The other flags of pretrain_gpt.py are taken too; those of the model must match the checkpoint."
    show_only(parser, [*_SHARED_FLAGS, *(field.name for field in fields(TokenizerConfig))])
    add = parser.add_argument_group("Generation").add_argument
    add("--prompt", action="append", default=[], help="May be repeated. Without any, prompts are read from the input")
    add("--sample-input-file", "--prompt-file", type=Path, help="One prompt on each line")
    add("--num-samples", type=int, default=0, help="This many texts from no prompt")
    add("--sample-output-file", "--genfile", type=Path, help='Also append {"prompt", "text"} lines to this file')
    add("--max-new-tokens", "--out-seq-length", type=int, default=128, help="(default: %(default)s)")
    add("--greedy", action="store_true", help="Take the likeliest token, and do not sample")
    add("--temperature", type=float, default=1.0)
    add("--top-k", "--top_k", type=int, default=0, help="Sample among this many tokens; 0 is all")
    add("--top-p", "--top_p", type=float, default=0.0, help="Sample within this much probability; 0 is all")
    add("--prompt-chunk-size", type=int, default=2048, help="Prompt tokens read at once (default: %(default)s)")
    add("--parse-special-tokens", action="store_true", help="Read a prompt's <|im_start|> and the like as that token")
    add("--recompute", action="store_true", help="No effect: the cache gives the same result")


def main(argv: Sequence[str]) -> None:
    args = arguments.parse_args(argv, launch.world_size(), extra_args_provider=_add_flags)
    _check(args)
    dtype = TrainingConfig(fp16=args.fp16, bf16=args.bf16).params_dtype
    prompts = _given_prompts(args)
    path = Path(args.load, args.load_tag) if args.load_tag else args.load
    source = open_checkpoint(path, qkv_layout=args.qkv_layout)
    arguments.adopt(args, source.config, source.tokenizer)
    _check_model_flags(args, source)
    tokenizer = _tokenizer(args, source)
    max_new_tokens = _max_new_tokens(args, source.config, prompts, tokenizer)
    was_running = dist.is_initialized()
    mesh = _mesh(args)
    backends.require(args.attention_backend, launch.local_device(), dtype, source.config.kv_channels)
    # transformers takes seconds to import, which a mistyped flag should not wait for.
    from megatron.inference.completion import Transcript, complete
    from megatron.inference.generator import Generator

    settings = _generation_settings(args, source, tokenizer)
    with closing(_Output(args.sample_output_file, is_silent=mesh.world.rank != 0)) as output:
        with torch.device(launch.local_device()):
            options = {name: getattr(args, name) for name in ("qkv_layout", "attention_backend", "fused_kernels")}
            model = Generator(from_pretrained(path, dtype, mesh=mesh, **options))
        torch.manual_seed(args.seed)
        usage.take()  # forgets the kernels that this process ran before
        for batch in _batches(args, prompts, mesh):
            if not prompts:  # this one has just been typed
                max_new_tokens = _max_new_tokens(args, source.config, batch, tokenizer)
            transcript = Transcript(batch, tokenizer, settings["eos_token_id"], output.show)
            complete(model, transcript, tokenizer.eod, max_new_tokens=max_new_tokens, **settings)
            for row, prompt in enumerate(batch):
                output.record(prompt, transcript.text(row))
    _report_kernels(mesh.world)
    if dist.is_initialized() and not was_running:
        dist.barrier()
        dist.destroy_process_group()


class _Output:
    """The terminal and --sample-output-file. All ranks generate the same text, so all but one are silent."""

    def __init__(self, path: Path | None, is_silent: bool) -> None:
        self._is_silent = is_silent
        self._file: TextIO | None = None
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        if path and not is_silent:
            try:
                self._file = path.open("a", encoding="utf-8")
            except OSError as error:
                raise UsageError(f"cannot write --sample-output-file {path}: {error.strerror}") from error

    def show(self, text: str) -> None:
        if not self._is_silent:
            print(text, end="", flush=True)

    def record(self, prompt: str, text: str) -> None:
        if self._file:
            print(json.dumps({"prompt": prompt, "text": text}, ensure_ascii=False), file=self._file, flush=True)

    def close(self) -> None:
        if self._file:
            self._file.close()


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
    if args.top_k < 0 or args.num_samples < 0 or not 0 <= args.top_p <= 1:
        raise UsageError("--top-k and --num-samples must not be negative, and --top-p must be from 0 to 1")


def _mesh(args: argparse.Namespace) -> Mesh:
    if args.world_size > 1 or args.distributed_backend:
        launch.init_distributed(args.distributed_backend, args.distributed_timeout_minutes)
    return Mesh(args.tensor_model_parallel_size, timeout_minutes=args.distributed_timeout_minutes)


def _given_prompts(args: argparse.Namespace) -> list[str]:
    """The prompts that the flags give. If there are none, they will be read from the standard input."""
    prompts = [text_files.decode(os.fsencode(prompt)) for prompt in args.prompt]
    if args.sample_input_file:
        prompts += text_files.read_lines(args.sample_input_file)
    prompts += [""] * args.num_samples
    if args.sample_input_file and not prompts:
        raise UsageError(f"{args.sample_input_file} holds no prompt")
    return prompts


def _check_model_flags(args: argparse.Namespace, source: Source) -> None:
    from_flags = arguments.section(ModelConfig, args, vocab_size=source.config.vocab_size)
    changed = differences(source.config, from_flags)
    if changed:
        name = next(iter(changed))
        stored, typed = changed[name]
        raise UsageError(f"{name} is {stored} in {source.folder}, but the flags make it {typed}; leave them out")


def _tokenizer(args: argparse.Namespace, source: Source) -> Tokenizer:
    if not args.tokenizer_type and not args.vocab_file:
        raise UsageError(f"{source.folder} has no tokenizer; name the one that it was trained with by --tokenizer-type")
    config = arguments.section(TokenizerConfig, args, tokenizer_type=args.tokenizer_type or DEFAULT_TOKENIZER)
    tokenizer = build_tokenizer(config, args.parse_special_tokens)
    if tokenizer.vocab_size > (source.config.vocab_size or 0):
        raise UsageError(f"the tokenizer has {tokenizer.vocab_size} words, but the model {source.config.vocab_size}")
    return tokenizer


def _max_new_tokens(args: argparse.Namespace, config: ModelConfig, prompts: Sequence[str], tokenizer: Tokenizer) -> int:
    """How many tokens may follow the longest prompt. Only learned positions limit that."""
    if not config.learned_positions:
        return args.max_new_tokens
    positions = config.max_position_embeddings or 0
    lengths = [len(tokenizer.tokenize(prompt)) for prompt in prompts]
    longest = max([1, *lengths])  # an empty prompt is one end-of-document token
    if longest > positions:
        raise UsageError(f"a prompt has {longest} tokens, but the model has positions for {positions}; shorten it")
    count = min(args.max_new_tokens, positions - longest + 1)
    if prompts and count < args.max_new_tokens:
        print(f"the model has positions for {positions} tokens, so texts end after {count} new ones", file=sys.stderr)
    return count


def _generation_settings(args: argparse.Namespace, source: Source, tokenizer: Tokenizer) -> dict[str, Any]:
    """The arguments of transformers' `generate`."""
    padding_ids = list(range(tokenizer.vocab_size, source.config.vocab_size or 0))
    settings = {
        "eos_token_id": [tokenizer.eod, *_stored_eos_ids(source)],
        "prefill_chunk_size": args.prompt_chunk_size,
        "suppress_tokens": padding_ids or None,  # rows that only pad a checkpoint's vocabulary have no text
        "do_sample": not args.greedy,
    }
    if not args.greedy:
        settings.update(temperature=args.temperature, top_k=args.top_k, top_p=args.top_p or 1)
    return settings


def _stored_eos_ids(source: Source) -> list[int]:
    path = source.hf_files.get("generation_config.json")
    ids = read_json(path).get("eos_token_id") if path else None
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


def _batches(args: argparse.Namespace, prompts: list[str], mesh: Mesh) -> Iterable[list[str]]:
    if prompts:
        size = args.micro_batch_size or _BATCH_SIZE
        return [prompts[start : start + size] for start in range(0, len(prompts), size)]
    from megatron.inference.typed_prompts import typed_prompts  # its package imports transformers

    # Ranks that waited in NCCL would keep their GPUs busy, and learn only from the timeout that the first is gone.
    ranks = mesh.side_group() if mesh.world.size > 1 else Group()
    return ([prompt] for prompt in typed_prompts(ranks, 60 * args.distributed_timeout_minutes))


def _report_kernels(ranks: Group) -> None:
    used_by_rank = ranks.gather_objects(usage.take())
    kernels = usage.describe(chain.from_iterable(used_by_rank))
    if kernels and ranks.rank == 0:
        print(f"> kernels that ran: {kernels}", file=sys.stderr, flush=True)

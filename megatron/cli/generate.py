"""Continue prompts with any checkpoint that Lockstep reads, and print the text as it comes."""

import argparse
import io
import json
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megatron.checkpointing.formats import open_checkpoint
from megatron.checkpointing.hf_files import read_json
from megatron.checkpointing.pretrained import from_pretrained
from megatron.checkpointing.source import Source, differences
from megatron.config import ModelConfig, arguments, flag, text_files
from megatron.config.run import TokenizerConfig
from megatron.data.tokenizer import Tokenizer, build_tokenizer
from megatron.errors import UsageError
from megatron.kernels import backends, usage
from megatron.parallel import Mesh, launch
from megatron.parallel.group import Group

_SHARED = (
    *("load", "load_tag", "qkv_layout", "tensor_model_parallel_size"),
    *("seed", "fp16", "bf16", "micro_batch_size", "attention_backend", "fused_kernels"),
    *("distributed_backend", "distributed_timeout_minutes"),
)


def _add_flags(parser: argparse.ArgumentParser) -> None:
    parser.prog, parser.description = "python -m megatron generate", __doc__
    parser.epilog = "The other flags of pretrain_gpt.py are taken too; those of the model must match the checkpoint."
    arguments.show_only(parser, [*_SHARED, *(field.name for field in fields(TokenizerConfig))])
    add = parser.add_argument_group("Generation").add_argument
    add("--prompt", action="append", default=[], help="May be repeated. Without any, prompts are read from the input")
    add("--sample-input-file", "--prompt-file", type=Path, help="One prompt on each line")
    add("--num-samples", type=int, default=0, help="This many texts from no prompt")
    add("--sample-output-file", "--genfile", type=Path, help='Also append {"prompt", "text"} lines to this file')
    add("--max-new-tokens", "--out-seq-length", type=int, default=128, help="(default: 128)")
    add("--greedy", action="store_true", help="Take the likeliest token, and do not sample")
    add("--temperature", type=float, default=1.0)
    add("--top-k", "--top_k", type=int, default=0, help="Sample among this many tokens; 0 is all")
    add("--top-p", "--top_p", type=float, default=0.0, help="Sample within this much probability; 0 is all")
    add("--prompt-chunk-size", type=int, default=2048, help="Tokens of a prompt that are read at once (default: 2048)")
    add("--parse-special-tokens", action="store_true", help="Read a prompt's <|im_start|> and the like as that token")
    add("--recompute", action="store_true", help="No effect: the cache gives the same result")


def main(argv: Sequence[str]) -> None:
    args = arguments.parse_args(argv, launch.world_size(), extra_args_provider=_add_flags)
    _check(args)
    prompts = [text_files.decode(os.fsencode(prompt)) for prompt in args.prompt]
    prompts += text_files.read_lines(args.sample_input_file) if args.sample_input_file else []
    prompts += [""] * args.num_samples
    if args.sample_input_file and not prompts:
        raise UsageError(f"{args.sample_input_file} holds no prompt")
    path = Path(args.load, args.load_tag) if args.load_tag else args.load
    source = open_checkpoint(path, qkv_layout=args.qkv_layout)
    tokenizer = _tokenizer(args, source)
    room = _room(args, source.config, prompts, tokenizer)
    dtype = torch.float16 if args.fp16 else torch.bfloat16 if args.bf16 else torch.float32
    was_running, mesh = dist.is_initialized(), _mesh(args)
    backends.require(args.attention_backend, launch.local_device(), dtype, source.config.kv_channels)
    # transformers takes seconds to import, which a mistyped flag should not wait for.
    from megatron.inference.completion import Transcript, complete
    from megatron.inference.generator import Generator

    is_printer, settings = mesh.world.rank == 0, _settings(args, source, tokenizer)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    write = partial(print, end="", flush=True) if is_printer else len
    with ExitStack() as stack:
        file = (
            stack.enter_context(_appending(args.sample_output_file)) if args.sample_output_file and is_printer else None
        )
        with torch.device(launch.local_device()):
            options = {name: getattr(args, name) for name in ("qkv_layout", "attention_backend", "fused_kernels")}
            model = Generator(from_pretrained(path, dtype, mesh=mesh, **options))
        torch.manual_seed(args.seed)
        usage.take()  # of whatever this process ran before
        for batch in _batches(args, prompts, mesh):
            transcript = Transcript(batch, tokenizer, settings["eos_token_id"], write)
            limit = room if prompts else _room(args, source.config, batch, tokenizer)
            complete(model, transcript, tokenizer.eod, max_new_tokens=limit, **settings)
            for row, prompt in enumerate(batch if file else ()):
                print(
                    json.dumps({"prompt": prompt, "text": transcript.text(row)}, ensure_ascii=False),
                    file=file,
                    flush=True,
                )
    _report_kernels(mesh.world)
    if dist.is_initialized() and not was_running:
        dist.barrier()
        dist.destroy_process_group()


def _check(args: argparse.Namespace) -> None:
    if not args.load:
        raise UsageError("give --load, with a checkpoint's folder or a model's name on the Hugging Face hub")
    if args.world_size != args.tensor_model_parallel_size:
        raise UsageError(f"generation is split by TP alone; give --tensor-model-parallel-size {args.world_size}")
    if args.ds_sequence_parallel_fpdt:
        raise UsageError("--ds-sequence-parallel-fpdt is for training; --prompt-chunk-size reads a prompt in chunks")
    if args.compile:
        raise UsageError("--compile is for training; generation runs a fused step of its own, so leave it out")
    if args.fp16 and args.bf16:
        raise UsageError("--fp16 and --bf16 exclude each other; keep one")
    for name in (
        "max_new_tokens",
        "prompt_chunk_size",
        "micro_batch_size",
        "temperature",
        "distributed_timeout_minutes",
    ):
        if getattr(args, name) is not None and not getattr(args, name) > 0:
            hint = "; for the likeliest token use --greedy" * (name == "temperature")
            raise UsageError(f"{flag(name)} must be positive, not {getattr(args, name)}{hint}")
    if args.top_k < 0 or args.num_samples < 0 or not 0 <= args.top_p <= 1:
        raise UsageError("--top-k and --num-samples must not be negative, and --top-p must be from 0 to 1")


def _mesh(args: argparse.Namespace) -> Mesh:
    if args.world_size > 1 or args.distributed_backend:
        launch.init_distributed(args.distributed_backend, args.distributed_timeout_minutes)
    return Mesh(args.tensor_model_parallel_size, timeout_minutes=args.distributed_timeout_minutes)


def _tokenizer(args: argparse.Namespace, source: Source) -> Tokenizer:
    arguments.adopt(args, source.config, source.tokenizer)
    typed = arguments.section(ModelConfig, args, vocab_size=source.config.vocab_size)
    for name, (there, here) in differences(source.config, typed).items():
        raise UsageError(f"{name} is {there} in {source.folder}, but the flags make it {here}; leave them out")
    if not args.tokenizer_type and not args.vocab_file:
        raise UsageError(f"{source.folder} has no tokenizer; name the one that it was trained with by --tokenizer-type")
    tokenizer = build_tokenizer(
        arguments.section(TokenizerConfig, args, tokenizer_type=args.tokenizer_type or "GPT2BPETokenizer"),
        args.parse_special_tokens,
    )
    if tokenizer.vocab_size > (source.config.vocab_size or 0):
        raise UsageError(f"the tokenizer has {tokenizer.vocab_size} words, but the model {source.config.vocab_size}")
    return tokenizer


def _room(args: argparse.Namespace, config: ModelConfig, prompts: Sequence[str], tokenizer: Tokenizer) -> int:
    """How many tokens may follow the longest prompt. Only learned positions come to an end."""
    if not config.learned_positions:
        return args.max_new_tokens
    longest, limit = (
        max([1, *(len(tokenizer.tokenize(prompt)) for prompt in prompts)]),
        config.max_position_embeddings or 0,
    )
    if longest > limit:
        raise UsageError(f"a prompt has {longest} tokens, but the model has positions for {limit}; shorten it")
    room = min(args.max_new_tokens, limit - longest + 1)
    if prompts and room < args.max_new_tokens:
        print(f"the model has positions for {limit} tokens, so texts end after {room} new ones", file=sys.stderr)
    return room


def _settings(args: argparse.Namespace, source: Source, tokenizer: Tokenizer) -> dict[str, Any]:
    stored = source.hf_files.get("generation_config.json")
    endings = read_json(stored).get("eos_token_id") if stored else None
    endings = endings if isinstance(endings, list) else [] if endings is None else [endings]
    settings = {"eos_token_id": [tokenizer.eod, *endings], "prefill_chunk_size": args.prompt_chunk_size}
    # Padding that a checkpoint kept as words has no text.
    settings["suppress_tokens"] = list(range(tokenizer.vocab_size, source.config.vocab_size or 0)) or None
    if args.greedy:
        return settings | {"do_sample": False}
    return settings | {
        "do_sample": True,
        "temperature": args.temperature,
        "top_k": args.top_k,
        "top_p": args.top_p or 1,
    }


def _appending(path: Path) -> Any:
    try:
        return path.open("a", encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write --sample-output-file {path}: {error.strerror}") from error


def _batches(args: argparse.Namespace, prompts: list[str], mesh: Mesh) -> Iterable[list[str]]:
    if prompts:
        size = args.micro_batch_size or 8
        return [prompts[start : start + size] for start in range(0, len(prompts), size)]
    from megatron.inference.typed_prompts import typed_prompts  # its package imports transformers

    # Ranks that waited in NCCL would keep their GPUs busy, and learn only from the timeout that the first is gone.
    ranks = mesh.side_group() if mesh.world.size > 1 else Group()
    return ([prompt] for prompt in typed_prompts(ranks, 60 * args.distributed_timeout_minutes))


def _report_kernels(ranks: Group) -> None:
    kernels = usage.describe(pair for used in ranks.gather_objects(usage.take()) for pair in used)
    if kernels and ranks.rank == 0:
        print(f"> kernels that ran: {kernels}", file=sys.stderr, flush=True)

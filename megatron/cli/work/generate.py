"""Loads a model and its tokenizer, and writes what it generates."""

import argparse
import io
import json
import sys
from collections.abc import Iterable
from contextlib import closing
from dataclasses import fields
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import torch
import torch.distributed as dist

from megatron.checkpointing.chat_files import end_ids
from megatron.checkpointing.formats import open_checkpoint
from megatron.checkpointing.hf_files import read_json
from megatron.checkpointing.pretrained import load_model
from megatron.checkpointing.source import Source, differences
from megatron.cli.startup import importing
from megatron.cli.work.loading import load_tokenizer, start_mesh
from megatron.config import ModelConfig, adoption, arguments
from megatron.config.experts import RoutingConfig
from megatron.config.model import TrainingConfig
from megatron.data.tokenizer import Tokenizer
from megatron.errors import UsageError
from megatron.kernels import backends, usage
from megatron.parallel import Mesh, launch
from megatron.parallel.group import Group

if TYPE_CHECKING:
    from megatron.cli.work.chat import Chat

_BATCH_SIZE = 8  # without --micro-batch-size
_NEW_TOKENS = 128  # without --max-new-tokens or --chat


def generate(args: argparse.Namespace, prompts: list[str]) -> None:
    """Without `prompts`, it reads them from the standard input."""
    dtype = TrainingConfig(fp16=args.fp16, bf16=args.bf16).params_dtype
    path = Path(args.load, args.load_tag) if args.load_tag else args.load
    with importing():  # Hugging Face's configs and tokenizers are read by transformers
        source = open_checkpoint(path, qkv_layout=args.qkv_layout)
        adoption.adopt(args, source.config, source.tokenizer)
        _check_model_flags(args, source)
        tokenizer = load_tokenizer(args, source)
        chat = _start_chat(args, source) if args.chat else None
    encode = chat.encode if chat else tokenizer.tokenize
    settings = _generation_settings(args, source, tokenizer, chat)
    wanted_tokens = settings.pop("max_new_tokens")
    max_new_tokens = _max_new_tokens(wanted_tokens, source.config, map(encode, prompts))
    was_running = dist.is_initialized()
    mesh = start_mesh(args)
    backends.require(args.attention_backend, launch.local_device(), dtype, source.config.kv_channels)
    with importing():  # transformers' models take seconds, which the refusals above should not wait for
        from megatron.inference.completion import Replies, Transcript, complete
        from megatron.inference.generator import Generator

    with closing(_Output(args.sample_output_file, is_silent=mesh.world.rank != 0)) as output:
        if chat and chat.unfollowed:
            output.note(f"--chat does not follow the generation config's {', '.join(chat.unfollowed)}")
        with torch.device(launch.local_device()):
            options = {"attention_backend": args.attention_backend, "fused_kernels": args.fused_kernels}
            if source.config.has_experts:
                options |= {field.name: getattr(args, field.name) for field in fields(RoutingConfig)}
            model = Generator(load_model(source, dtype, mesh, **options))
        torch.manual_seed(args.seed)
        usage.take()  # forgets the kernels that this process ran before
        for batch in _batches(args, prompts, mesh):
            ids = list(map(encode, batch))
            if not prompts:  # this one has just been typed
                max_new_tokens = _max_new_tokens(wanted_tokens, source.config, ids)
            streaming = tokenizer, settings["eos_token_id"], output.show
            transcript = Replies(ids, *streaming) if chat else Transcript(batch, *streaming)
            complete(model, transcript, tokenizer.eod, max_new_tokens=max_new_tokens, **settings)
            for row, prompt in enumerate(batch):
                output.record(prompt, transcript.text(row))
            if chat and transcript.longest() == wanted_tokens:
                output.note(f"a reply was cut off after {wanted_tokens} tokens; --max-new-tokens allows more")
            if chat and not prompts:
                chat.remember(batch[0], transcript.text(0))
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

    def note(self, text: str) -> None:
        if not self._is_silent:
            print(text, file=sys.stderr, flush=True)

    def record(self, prompt: str, text: str) -> None:
        if self._file:
            print(json.dumps({"prompt": prompt, "text": text}, ensure_ascii=False), file=self._file, flush=True)

    def close(self) -> None:
        if self._file:
            self._file.close()


def _check_model_flags(args: argparse.Namespace, source: Source) -> None:
    if source.config.has_experts and args.moe_expert_parallel_size > 1:
        raise UsageError("generation is split by TP alone; leave out --moe-expert-parallel-size")
    args.moe_expert_parallel_size = 1  # in a dense model it has no effect
    from_flags = arguments.model_config(args, source.config.vocab_size)
    changed = differences(source.config, from_flags)
    if changed:
        name = next(iter(changed))
        stored, typed = changed[name]
        raise UsageError(f"{name} is {stored} in {source.folder}, but the flags make it {typed}; leave them out")


def _start_chat(args: argparse.Namespace, source: Source) -> "Chat":
    from megatron.cli.work.chat import Chat  # it imports transformers, which plain text may not need yet

    return Chat(args, source)


def _max_new_tokens(wanted: int, config: ModelConfig, prompts: Iterable[list[int]]) -> int:
    """How many tokens may follow the longest prompt. Only learned positions limit that."""
    if not config.learned_positions:
        return wanted
    positions = config.max_position_embeddings or 0
    lengths = list(map(len, prompts))
    longest = max([1, *lengths])  # an empty prompt is one end-of-document token
    if longest > positions:
        raise UsageError(f"a prompt has {longest} tokens, but the model has positions for {positions}; shorten it")
    count = min(wanted, positions - longest + 1)
    if lengths and count < wanted:
        print(f"the model has positions for {positions} tokens, so texts end after {count} new ones", file=sys.stderr)
    return count


def _generation_settings(
    args: argparse.Namespace, source: Source, tokenizer: Tokenizer, chat: "Chat | None"
) -> dict[str, Any]:
    """The arguments of transformers' `generate`."""
    settings = chat.settings if chat else _text_settings(args, source)
    # Rows that only pad a checkpoint's vocabulary have no text.
    padding_ids = range(tokenizer.vocab_size, source.config.vocab_size or 0)
    return settings | {
        "eos_token_id": [tokenizer.eod, *settings["eos_token_id"]],
        "prefill_chunk_size": args.prompt_chunk_size,
        "suppress_tokens": [*settings.get("suppress_tokens", []), *padding_ids] or None,
    }


def _text_settings(args: argparse.Namespace, source: Source) -> dict[str, Any]:
    """Plain text takes nothing but the end tokens from the checkpoint's generation config."""
    path = source.hf_files.get("generation_config.json")
    settings = {
        "eos_token_id": end_ids(read_json(path)) if path else [],
        "max_new_tokens": args.max_new_tokens or _NEW_TOKENS,
        "do_sample": not args.greedy,
    }
    if not args.greedy:
        settings.update(temperature=args.temperature or 1.0, top_k=args.top_k or 0, top_p=args.top_p or 1)
    return settings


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

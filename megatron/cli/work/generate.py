"""Loads a model and its tokenizer, and writes what it generates."""

import argparse
import io
import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import torch
import torch.distributed as dist

from megatron.checkpointing.formats import open_checkpoint
from megatron.checkpointing.hf_files import read_json
from megatron.checkpointing.pretrained import load_model
from megatron.checkpointing.source import Source, differences
from megatron.cli.startup import importing
from megatron.cli.work.loading import load_tokenizer, start_mesh
from megatron.config import ModelConfig, arguments
from megatron.config.model import TrainingConfig
from megatron.data.tokenizer import Tokenizer
from megatron.errors import UsageError
from megatron.kernels import backends, usage
from megatron.parallel import Mesh, launch
from megatron.parallel.group import Group

_BATCH_SIZE = 8  # without --micro-batch-size


def generate(args: argparse.Namespace, prompts: list[str]) -> None:
    """Without `prompts`, it reads them from the standard input."""
    dtype = TrainingConfig(fp16=args.fp16, bf16=args.bf16).params_dtype
    path = Path(args.load, args.load_tag) if args.load_tag else args.load
    with importing():  # Hugging Face's configs and tokenizers are read by transformers
        source = open_checkpoint(path, qkv_layout=args.qkv_layout)
        arguments.adopt(args, source.config, source.tokenizer)
        _check_model_flags(args, source)
        tokenizer = load_tokenizer(args, source)
    max_new_tokens = _max_new_tokens(args, source.config, prompts, tokenizer)
    was_running = dist.is_initialized()
    mesh = start_mesh(args)
    backends.require(args.attention_backend, launch.local_device(), dtype, source.config.kv_channels)
    with importing():  # transformers' models take seconds, which the refusals above should not wait for
        from megatron.inference.completion import Transcript, complete
        from megatron.inference.generator import Generator

    settings = _generation_settings(args, source, tokenizer)
    with closing(_Output(args.sample_output_file, is_silent=mesh.world.rank != 0)) as output:
        with torch.device(launch.local_device()):
            options = {"attention_backend": args.attention_backend, "fused_kernels": args.fused_kernels}
            model = Generator(load_model(source, dtype, mesh, **options))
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


def _check_model_flags(args: argparse.Namespace, source: Source) -> None:
    from_flags = arguments.model_config(args, source.config.vocab_size)
    changed = differences(source.config, from_flags)
    if changed:
        name = next(iter(changed))
        stored, typed = changed[name]
        raise UsageError(f"{name} is {stored} in {source.folder}, but the flags make it {typed}; leave them out")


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

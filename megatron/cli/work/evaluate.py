"""Loads a model, measures it, and writes the results."""

import argparse
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from megatron.checkpointing.formats import open_checkpoint
from megatron.checkpointing.pretrained import load_model
from megatron.cli.startup import importing
from megatron.cli.work.loading import load_tokenizer, start_mesh
from megatron.config import ModelConfig, adoption, arguments
from megatron.config.limits import LONGEST_DEFAULT_EVALUATION
from megatron.config.longer_context import ROTARY_FIELDS
from megatron.config.model import EXECUTION_FIELDS, TrainingConfig
from megatron.data.tokenizer import Tokenizer
from megatron.errors import UsageError
from megatron.evaluation import results
from megatron.evaluation.documents import read_documents
from megatron.evaluation.measure import loss_by_position, passkey_retrieval
from megatron.evaluation.passkey import Passkeys, Trial
from megatron.evaluation.windows import Windows, cut_windows
from megatron.kernels import backends
from megatron.model.router import is_random
from megatron.parallel import launch

_UNKNOWN_LENGTH = 2048  # is tried on a model that does not record its own
_DEFAULT_PASSKEY_LENGTHS = 4
_FIXED_ROUTING = {"moe_token_dropping": False, "moe_top2_2nd_expert_sampling": False}  # these depend on the layout


def evaluate(args: argparse.Namespace) -> None:
    """Everything that can be refused is refused before the weights are read."""
    earlier = [results.read_json(path) for path in args.compare]
    dtype = TrainingConfig(fp16=args.fp16, bf16=args.bf16).params_dtype
    path = Path(args.load, args.load_tag) if args.load_tag else args.load
    with importing():  # Hugging Face's configs and tokenizers are read by transformers
        source = open_checkpoint(path, qkv_layout=args.qkv_layout)
        own_length = source.config.max_position_embeddings or _UNKNOWN_LENGTH
        length = args.seq_length or min(own_length, LONGEST_DEFAULT_EVALUATION)
        # A scaling without a factor stretches the model to the longest sequence that it will see.
        args.seq_length = max([length if args.data_path else 0, *(args.passkey_lengths or [length])])
        _, *notes = adoption.adopt(args, source.config, source.tokenizer)
        tokenizer = load_tokenizer(args, source)
    config = arguments.section(ModelConfig, args, vocab_size=source.config.vocab_size)
    rotary = {name: new for name in ROTARY_FIELDS if (new := getattr(config, name)) != getattr(source.config, name)}
    if args.moe_expert_parallel_size > 1 and not config.has_experts:
        raise UsageError(f"--moe-expert-parallel-size has no effect, since {path} has no experts; leave it out")
    if config.has_experts and is_random(source.config):
        notes.append("every token takes its best experts here: none is dropped, and no second expert is drawn")
    _check_positions("--seq-length", length, config)
    passkeys = None if args.no_passkey else Passkeys(tokenizer, args.passkey_trials, args.seed)
    trials = _trials(args, passkeys, length, config) if passkeys else []
    windows = _windows(args, tokenizer, length, config) if args.data_path else None

    was_running = dist.is_initialized()
    mesh = start_mesh(args)
    is_printer = mesh.world.rank == 0
    backends.require(args.attention_backend, launch.local_device(), dtype, config.kv_channels)
    if "seq_length" not in args.given and args.seq_length == length < own_length:
        notes.append(f"the default length is {length}; the model's own is --seq-length {own_length}")
    if is_printer:
        for note in notes:
            print(f"> {note}", file=sys.stderr)
    execution = {name: getattr(args, name) for name in EXECUTION_FIELDS}
    with torch.device(launch.local_device()):
        model = load_model(source, dtype, mesh, **rotary, **execution, **_FIXED_ROUTING)

    label = args.label or (f"{path}, rotary changed" if rotary else str(path))
    found = results.Results(label, str(path), str(dtype).removeprefix("torch."), rotary)
    if windows:
        found.loss = loss_by_position(model, windows, args.position_buckets, args.micro_batch_size)
        if is_printer:
            print(results.loss_table(found.loss), flush=True)
    if passkeys:
        found.passkey = passkey_retrieval(model, passkeys, trials, args.micro_batch_size)
        if is_printer:
            print(results.passkey_table(found.passkey), flush=True)
    if is_printer:
        _write(args, found, earlier)
    if dist.is_initialized() and not was_running:
        dist.barrier()
        dist.destroy_process_group()


def _check_positions(name: str, length: int, config: ModelConfig) -> None:
    positions = config.max_position_embeddings or 0
    if config.learned_positions and length > positions:
        raise UsageError(f"{name} {length} is more than the model's {positions} learned positions; use at most that")


def _trials(args: argparse.Namespace, passkeys: Passkeys, longest: int, config: ModelConfig) -> list[list[Trial]]:
    halves = [longest // 2**times for times in range(1, _DEFAULT_PASSKEY_LENGTHS)]
    lengths = args.passkey_lengths or [longest, *(length for length in halves if length >= passkeys.shortest)]
    _check_positions("--passkey-lengths", max(lengths), config)
    return passkeys.trials(lengths, args.passkey_depths)


def _windows(args: argparse.Namespace, tokenizer: Tokenizer, length: int, config: ModelConfig) -> Windows:
    packs = bool(args.pack_documents)
    split = args.split if "split" in args.given else None
    documents = read_documents(
        args.data_path, tokenizer, key=args.json_key, split=split, append_eod=packs, wanted=args.max_windows * length
    )
    windows = cut_windows(documents, tokenizer, length, args.max_windows, packs)
    if windows.tokens.max() >= config.vocab_size or windows.tokens.min() < 0:
        raise UsageError(
            f"--data-path holds ids from {windows.tokens.min()} to {windows.tokens.max()}, but the model has "
            f"{config.vocab_size} words; preprocess the text with the model's tokenizer, or give the text itself"
        )
    return windows


def _write(args: argparse.Namespace, found: results.Results, earlier: list[results.Results]) -> None:
    try:
        if args.output:
            args.output.parent.mkdir(parents=True, exist_ok=True)
            results.write_json(found, args.output)
        if args.plot:
            from megatron.evaluation.plot import draw  # matplotlib is optional

            args.plot.parent.mkdir(parents=True, exist_ok=True)
            draw([*earlier, found]).savefig(args.plot, dpi=120)
    except OSError as error:
        raise UsageError(f"cannot write the results: {error}") from error

"""Prints the facts of a checkpoint, or the contents of one pickled file."""

import argparse
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from pathlib import Path

import torch

from megatron.checkpointing import pickles
from megatron.checkpointing.formats import open_checkpoint
from megatron.checkpointing.native import NativeCheckpoint
from megatron.checkpointing.source import logical_tensors
from megatron.config.experts import RoutingConfig
from megatron.config.lora import ADAPTER_PROPERTIES
from megatron.parallel.adapters import is_factor
from megatron.parallel.group import Group
from megatron.parallel.slices import Slice


def inspect(args: argparse.Namespace) -> None:
    path = args.source or args.input
    if Path(path).is_file() and Path(path).suffix in (".pt", ".bin", ".pth"):
        pickles.verify(Path(path))
        print(*_tree(pickles.load(Path(path))), sep="\n")
        return

    source = open_checkpoint(
        path,
        qkv_layout=args.qkv_layout,
        true_vocab_size=args.true_vocab_size,
        allows_own_tensors=True,
        keeps_adapter=True,
    )
    logical = logical_tensors(source.config)
    facts: dict[str, object] = {"folder": source.folder, "format": source.format}
    if isinstance(source, NativeCheckpoint):
        source.verify(source.tensors, Group(), shows_progress=True)
        facts["holds"] = f"{', '.join(source.tensors)}; every checksum matches"
        logical = source.stored_weights()
    else:
        source.verify_all_weights()
    facts["parameters"] = f"{_count(logical.values()):,}"
    if source.config.lora_rank:
        facts["adapter parameters"] = f"{_count(filter(is_factor, logical.values())):,}"
        facts["base model"] = source.base_name
    facts["dtype"] = source.config.params_dtype
    facts["tokenizer"] = source.tokenizer.tokenizer_type if source.tokenizer else None
    hidden = () if source.config.lora_rank else ADAPTER_PROPERTIES
    architecture = source.config.architecture
    facts |= {name: value for name, value in architecture.items() if value is not None and name not in hidden}
    if source.config.has_experts:
        facts |= {field.name: getattr(source.config, field.name) for field in fields(RoutingConfig)}
    if args.tensors:
        facts |= {name: list(part.shape) for name, part in logical.items()}
    width = max(map(len, facts))
    print(*(f"{name:{width}}  {value}" for name, value in facts.items()), *source.notes, sep="\n")


def _count(parts: Iterable[Slice]) -> int:
    return sum(torch.Size(part.shape).numel() for part in parts)


def _tree(node: object, path: str = "") -> Iterator[str]:
    """A line for each value in a pickled file, under its dotted path."""
    node = vars(node) if isinstance(node, argparse.Namespace) else node
    if isinstance(node, Mapping) and node:
        for key, child in node.items():
            yield from _tree(child, f"{path}.{key}" if path else str(key))
    elif isinstance(node, torch.Tensor):
        yield f"{path}: {node.dtype} {list(node.shape)}"
    else:
        yield f"{path}: {' '.join(str(node).split()):.100}"

"""Starts the ranks of a script."""

import argparse
import sys
from collections.abc import Mapping
from typing import Any

import torch

from megatron.arguments import ExtraArgsProvider, parse_args
from megatron.errors import UsageError
from megatron.parallel import Mesh, launch
from megatron.run_config import ParallelConfig


def start_ranks(config: ParallelConfig) -> Mesh:
    minutes = config.distributed_timeout_minutes
    launch.init_distributed(config.distributed_backend, minutes)
    return Mesh(config.tensor_model_parallel_size, config.ds_sequence_parallel_size, timeout_minutes=minutes)


def initialize_megatron(
    extra_args_provider: ExtraArgsProvider | None = None,
    args_defaults: Mapping[str, Any] | None = None,
    ignore_unknown_args: bool = False,
    allow_no_cuda: bool = True,
    external_args: Mapping[str, Any] | None = None,
) -> argparse.Namespace:
    """Parse the command line, start the ranks, seed torch, and make the mesh that modules use by default."""
    if external_args:
        raise UsageError("external_args is not built; pass the values as args_defaults or on the command line")
    args = parse_args(
        sys.argv[1:],
        launch.world_size(),
        extra_args_provider=extra_args_provider,
        args_defaults=args_defaults,
        ignore_unknown_args=ignore_unknown_args,
    )
    start_ranks(ParallelConfig(**{name: getattr(args, name) for name in ParallelConfig.__annotations__})).make_default()
    torch.manual_seed(args.seed)
    return args

"""Reads a script's command line, starts its ranks, and fills its globals."""

import os
import random
import sys
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from megatron import errors
from megatron.checkpointing.formats import format_of
from megatron.checkpointing.source import Source
from megatron.compat.global_vars import Globals, get_args, set_globals
from megatron.config import ModelConfig, adoption, arguments
from megatron.config.run import OptimizerConfig, ParallelConfig, ScheduleConfig, TokenizerConfig
from megatron.data.tokenizer import Tokenizer, build_tokenizer
from megatron.model import core_config
from megatron.parallel import Mesh, launch
from megatron.training import zero
from megatron.training.engine import deepspeed_config
from megatron.training.schedule import Schedule
from megatron.training.starting_point import find_checkpoint, flags_model, vocabulary_size
from megatron.training.timers import Timers

_FLASH = ("use_flash_attn_v1", "use_flash_attn_v2", "use_flash_attn_triton", "use_flash_attn_builder")


def initialize_megatron(
    extra_args_provider: arguments.ExtraArgsProvider | None = None,
    args_defaults: Mapping[str, Any] | None = None,
    ignore_unknown_args: bool = False,
    allow_no_cuda: bool = True,
    external_args: Mapping[str, Any] | None = None,
) -> Namespace:
    """Parse the command line, start the ranks, seed torch, and make the mesh that modules use by default."""
    args = parse(extra_args_provider, args_defaults, external_args, ignore_unknown_args)
    if args.deepspeed_curriculum:
        raise errors.UsageError(
            'curriculum_learning needs the loop of `pretrain`; set "enabled": false in it, and give the model '
            "curriculum_seqlen yourself"
        )
    # The script may be about to write what it will load.
    is_there = args.load and (args.finetune or format_of(Path(args.load, args.load_tag or "")))
    checkpoint = find_checkpoint(arguments.checkpoint_config(args), only_evaluates=True) if is_there else None
    start(args, checkpoint)
    return args


def parse(
    extra_args_provider: arguments.ExtraArgsProvider | None,
    args_defaults: Mapping[str, Any] | None,
    external_args: Mapping[str, Any] | None,
    ignore_unknown_args: bool = False,
) -> Namespace:
    errors.hide_usage_tracebacks()
    return arguments.parse_args(
        sys.argv[1:],
        launch.world_size(),
        extra_args_provider=extra_args_provider,
        args_defaults=args_defaults,
        external_args=external_args,
        ignore_unknown_args=ignore_unknown_args,
    )


def start(args: Namespace, checkpoint: Source | None) -> Mesh:
    described, notes = None, []
    if checkpoint:
        described = checkpoint.config if args.finetune else flags_model(checkpoint)
        notes = adoption.adopt(args, described, checkpoint.tokenizer)
    tokenizer = build_tokenizer(arguments.section(TokenizerConfig, args)) if args.tokenizer_type else None
    parallel = arguments.section(ParallelConfig, args)
    mesh = Mesh.for_run(parallel)
    mesh.make_default()
    if mesh.world.rank == mesh.world.size - 1:
        for note in notes:
            print(f"> {note}", flush=True)
    zero.connect()
    _describe_model(args, tokenizer, described)
    _describe_run(args, parallel, mesh)
    set_globals(Globals(args, Timers(args.timing_log_level, args.timing_log_option, mesh.world), tokenizer, checkpoint))
    core_config.flags_config = lambda: _model_config(get_args())
    # The same on all ranks, since each runs the dataset provider.
    random.seed(args.seed)
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)
    return mesh


def _model_config(args: Namespace) -> ModelConfig | None:
    is_given = args.num_layers and args.hidden_size and args.num_attention_heads
    return arguments.core_transformer_config_from_args(args) if is_given else None


def _describe_model(args: Namespace, tokenizer: Tokenizer | None, loaded: ModelConfig | None) -> None:
    """The attributes that scripts read, and that are no flags or whose defaults are derived."""
    args.true_vocab_size = vocabulary_size(tokenizer.vocab_size if tokenizer else 0, loaded) or None
    args.padded_vocab_size = arguments.padded_vocab_size(args)
    args.params_dtype = torch.float16 if args.fp16 else torch.bfloat16 if args.bf16 else torch.float32
    if config := _model_config(args):
        args.ffn_hidden_size = config.ffn_hidden_size
        args.kv_channels = config.kv_channels
        args.num_key_value_heads = config.num_key_value_heads
        args.add_position_embedding = config.learned_positions
    args.encoder_num_layers, args.encoder_seq_length = args.num_layers, args.seq_length
    args.use_flash_attn = any(getattr(args, name) for name in _FLASH)


def _describe_run(args: Namespace, parallel: ParallelConfig, mesh: Mesh) -> None:
    stages = parallel.stages_per_rank(args.num_layers or 0)
    vars(args).update(
        rank=mesh.world.rank,
        local_rank=int(os.environ["LOCAL_RANK"]),
        transformer_pipeline_model_parallel_size=mesh.pp,
        virtual_pipeline_model_parallel_size=stages if stages > 1 else None,
        ds_pipeline_enabled=args.deepspeed and not args.no_pipeline_parallel,
        dataloader_type=args.dataloader_type or "single",
        teacher_model=None,
        curriculum_learning_legacy=args.deepspeed_curriculum is not None,
        curriculum_seqlen=args.seq_length,
        compression_training=False,
        variable_seq_lengths=False,
        iteration=0,
        consumed_train_samples=0,
        consumed_train_tokens=0,
        consumed_valid_samples=0,
    )
    micro = args.micro_batch_size or 1
    steps = max(1, (args.global_batch_size or 1) // (micro * mesh.dp))
    args.deepspeed_config_dict = deepspeed_config(arguments.section(OptimizerConfig, args), args.params_dtype, mesh) | {
        "train_batch_size": micro * steps * mesh.dp,
        "train_micro_batch_size_per_gpu": micro,
        "gradient_accumulation_steps": steps,
        "gradient_clipping": args.clip_grad,
        "managed_gradient_accumulation": True,
    }
    if scheduler := args.deepspeed_scheduler:  # for an engine of the script's own
        if args.lr is not None and (args.train_iters or args.train_samples or args.train_tokens):
            schedule = Schedule(arguments.section(ScheduleConfig, args), args.seq_length or 1, mesh.dp)
            scheduler = scheduler.for_run(schedule.train_iters)
        elif scheduler.for_run(1) != scheduler:
            raise errors.UsageError('scheduler.params.total_num_steps "auto" needs --lr and --train-iters; add them')
        args.deepspeed_config_dict["scheduler"] = scheduler.section(args.lr)

"""What the commands that run a checkpoint without training it have in common."""

import argparse

from megatron.checkpointing.source import Source
from megatron.config import arguments
from megatron.config.run import DEFAULT_TOKENIZER, TokenizerConfig
from megatron.data.tokenizer import Tokenizer, build_tokenizer
from megatron.errors import UsageError
from megatron.parallel import Mesh, launch


def start_mesh(args: argparse.Namespace) -> Mesh:
    """One process alone does without torch.distributed."""
    if args.world_size > 1 or args.distributed_backend:
        launch.init_distributed(args.distributed_backend, args.distributed_timeout_minutes)
    sizes = args.tensor_model_parallel_size, args.ds_sequence_parallel_size, args.pipeline_model_parallel_size
    return Mesh(
        *sizes,
        args.context_parallel_size,
        args.moe_expert_parallel_size,
        timeout_minutes=args.distributed_timeout_minutes,
    )


def load_tokenizer(args: argparse.Namespace, source: Source) -> Tokenizer:
    """Call it once the flags have adopted the checkpoint's."""
    if not args.tokenizer_type and not args.vocab_file:
        raise UsageError(f"{source.folder} has no tokenizer; name the one that it was trained with by --tokenizer-type")
    config = arguments.section(TokenizerConfig, args, tokenizer_type=args.tokenizer_type or DEFAULT_TOKENIZER)
    tokenizer = build_tokenizer(config, bool(args.parse_special_tokens))
    # Gemma 3's tokenizer has a special token for images that its text models have no row for. No text gives such a one.
    unused = set(tokenizer.markers.values()) - {tokenizer.eod}
    if not unused.issuperset(range(source.config.vocab_size or 0, tokenizer.vocab_size)):
        raise UsageError(f"the tokenizer has {tokenizer.vocab_size} words, but the model {source.config.vocab_size}")
    return tokenizer

"""Megatron-DeepSpeed's three loaders: which of them can take a model, and the flags that make it do so."""

from argparse import Namespace

from megatron.checkpointing.megads import saved_args
from megatron.config import ModelConfig
from megatron.config.conversion import LOADERS, Target
from megatron.config.flags import FLAGS
from megatron.errors import UsageError

_SELECTED_BY = {"plain": (), "engine": ("--deepspeed", "--no-pipeline-parallel"), "pipeline": ("--deepspeed",)}
# With --finetune, upstream builds the model from its flags and compares none of them with the saved ones.
_MODEL_FLAGS = ("tensor_model_parallel_size", "pipeline_model_parallel_size", *saved_args.MODEL_FLAGS)


def choose(config: ModelConfig, target: Target) -> str:
    loader = target.loader or ("engine" if config.has_experts else "plain")
    if loader not in LOADERS:
        raise UsageError(f"--target-loader {loader} is unknown; use {' or '.join(LOADERS)}")
    if config.has_experts and loader != "engine":
        raise UsageError(f"a model with experts is written for DeepSpeed's engine; remove --target-loader {loader}")
    if config.has_experts and target.pp > 1:
        raise UsageError(f"a model with experts is written as one pipeline stage; remove --target-pp {target.pp}")
    if loader == "engine" and target.pp > 1:
        raise UsageError(
            f"--target-loader engine has one pipeline stage; remove --target-pp {target.pp}, or use --target-loader "
            "pipeline"
        )
    if loader == "pipeline" and config.apply_layernorm_1p:
        raise UsageError(
            "the final norm of Megatron-DeepSpeed's pipeline model ignores apply_layernorm_1p; use --target-loader "
            "plain or engine"
        )
    return loader


def notes(loader: str, config: ModelConfig, args: Namespace) -> list[str]:
    """How to load the export."""
    flags = [*_SELECTED_BY[loader], "--finetune"]
    if config.has_experts:
        flags.append(saved_args.expert_flags(args))
    for name in _MODEL_FLAGS:
        value = getattr(args, name)
        if value != FLAGS[name].default:
            is_whole = isinstance(value, float) and value.is_integer()  # it parses the rotary base as an int
            flags.append(FLAGS[name].spell(int(value) if is_whole else value))
    result = [f"load it with {' '.join(flags)}"]
    if loader == "plain":
        result.append(
            "with --deepspeed, Megatron-DeepSpeed would not find it and would start from random weights; "
            "for that, convert with --target-loader pipeline, or engine if you give --no-pipeline-parallel"
        )
        result.append(
            "under torch 2.6 or later, set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 there; without it Megatron-DeepSpeed "
            "reads no plain checkpoint, and exits with status 0"
        )
    if loader == "engine":
        result.append("DeepSpeed cannot load it under ZeRO-3, which reads only its own partitions; use a lower stage")
    return result

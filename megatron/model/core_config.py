"""megatron-core's TransformerConfig as a ModelConfig."""

from collections.abc import Callable
from dataclasses import asdict, fields
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from megatron.config import ModelConfig, precision_fields
from megatron.errors import UsageError
from megatron.parallel.mesh import Mesh

_SAME_NAME = [
    "num_layers",
    "hidden_size",
    "num_attention_heads",
    "ffn_hidden_size",
    "kv_channels",
    "hidden_dropout",
    "attention_dropout",
    "layernorm_epsilon",
    "add_bias_linear",
    "qk_layernorm",
    "init_method_std",
    "sequence_parallel",
    "recompute_granularity",
    "recompute_method",
]
_TRANSLATED = [
    "num_query_groups",
    "softmax_scale",
    "add_qkv_bias",
    "layernorm_zero_centered_gamma",
    "gated_linear_unit",
    "activation_func",
    "bias_activation_fusion",
    "normalization",
    "recompute_num_layers",
    "fp16",
    "bf16",
    "params_dtype",
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
]
# Parts of the names of settings that only choose kernels, buffers, timers or the order of the work.
_NO_EFFECT = [
    "fusion",
    "overlap",
    "p2p",
    "tp_comm_",
    "async_",
    "pipeline_dtype",
    "virtual_pipeline",
    "microbatch_group",
    "deallocate",
    "timers",
    "barrier",
    "_layer_norm",
    "use_cpu_initialization",
    "variable_seq_lengths",
    "query_key_layer_scaling",
    "softmax_in_fp32",
    "autocast_dtype",
    "transformer_impl",
    "attention_backend",
    "deterministic_mode",
]

# A TransformerConfig says nothing of the vocabulary or the positions. In a script, the command line does.
flags_config: Callable[[], ModelConfig | None] = lambda: None  # noqa: E731


def resolve_config(config: Any, mesh: Mesh) -> ModelConfig:
    """The ModelConfig of a module that is being built on this mesh, from either kind of config."""
    own = config if isinstance(config, ModelConfig) else _translated(config, mesh)
    mesh.implicit_chunk_size.add_model(own.chunk_size)
    return own


def _translated(config: Any, mesh: Mesh) -> ModelConfig:
    """Attributes that were added to it under the names of our fields count too."""
    if not hasattr(config, "num_query_groups"):
        raise UsageError(f"config must be a ModelConfig or megatron-core's TransformerConfig, not {type(config)}")
    _refuse_the_rest(config, mesh)
    flags, declared = flags_config(), {field.name for field in fields(config)}
    values = {name: getattr(config, name) for name in _SAME_NAME} | {
        "num_key_value_heads": config.num_query_groups,
        "attention_scale": config.softmax_scale,
        "add_qkv_bias": config.add_qkv_bias or None,
        "normalization": config.normalization.lower(),
        "apply_layernorm_1p": config.layernorm_zero_centered_gamma,
        "swiglu": config.gated_linear_unit and config.activation_func is F.silu,
        "geglu": config.gated_linear_unit and config.activation_func is F.gelu,
        "bias_gelu_fusion": config.bias_activation_fusion,
        "openai_gelu": False,
        "recompute_num_layers": config.recompute_num_layers or 1,
        **precision_fields(_dtype(config)),
    }
    added = {field.name for field in fields(ModelConfig)} & set(vars(config)) - declared
    settings: dict[str, Any] = (asdict(flags) if flags else {}) | values
    return ModelConfig(**settings | {name: getattr(config, name) for name in added})


def _dtype(config: Any) -> torch.dtype:
    if config.fp16:
        return torch.float16
    return torch.bfloat16 if config.bf16 else config.params_dtype


def _refuse_the_rest(config: Any, mesh: Mesh) -> None:
    for name, size in (("tensor_model_parallel_size", mesh.tp), ("pipeline_model_parallel_size", mesh.pp)):
        if getattr(config, name) not in (1, size):
            raise UsageError(f"the TransformerConfig has {name}={getattr(config, name)}, but the mesh is {mesh}")
    if config.activation_func not in ((F.gelu, F.silu) if config.gated_linear_unit else (F.gelu,)):
        raise UsageError("the TransformerConfig's activation_func must be F.gelu, or F.silu with gated_linear_unit")
    if config.num_moe_experts is not None:
        raise UsageError(
            "the TransformerConfig sets num_moe_experts, but megatron-core's experts have another balance loss and "
            "capacity limit than Lockstep's; leave it out and give --num-experts, or use a ModelConfig with num_experts"
        )
    # It derives many fields from these, so its defaults are best seen on one that was given nothing else.
    known = [*_SAME_NAME, *_TRANSLATED, "pipeline_dtype"]
    plain = type(config)(**{name: getattr(config, name) for name in known})
    asked = [
        field.name
        for field in fields(config)
        if _comparable(getattr(config, field.name)) != _comparable(getattr(plain, field.name))
        and not any(part in field.name for part in _NO_EFFECT)
    ]
    if asked:
        raise UsageError(f"the TransformerConfig sets {', '.join(asked)}, which Lockstep lacks; leave the default")


def _comparable(value: object) -> object:
    """Two equal `partial`s, such as the default initialisers, do not compare equal themselves."""
    return (value.func, value.args, value.keywords) if isinstance(value, partial) else value

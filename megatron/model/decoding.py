"""Describes a stack of layers to the decoding step, if the step computes exactly what they do.

The step reads the weights and calls no module. Whatever is not listed here makes a model take the layers' own steps.
"""

from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import cache, partial

import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config import RUN_FIELDS, ModelConfig
from megatron.execution.compiled import run_compiled
from megatron.execution.decode_description import LayerDescription, Linear, StackDescription
from megatron.execution.hooks import has_forward_hooks, has_global_hooks
from megatron.execution.steps import run_plainly
from megatron.kernels.decoding import Prologue
from megatron.kernels.elementwise import geglu, swiglu
from megatron.model.attention import ParallelAttention
from megatron.model.layer import ParallelTransformerLayer
from megatron.model.mlp import ParallelMLP
from megatron.model.norm import AllHeadsNorm, HeadNorm, Norm
from megatron.model.transformer import ParallelTransformer
from megatron.parallel.group import Group
from megatron.parallel.heads import Heads, tensor_parallel_heads
from megatron.parallel.layers import ColumnParallelLinear, RowParallelLinear
from megatron.parallel.projection import QueryKeyValueLinear
from megatron.parallel.sequence.strategy import Local

# The architecture fields that may have any value. Add one only when the step computes it, or when it acts outside the
# layers; tests/inference/test_known_layers.py compares the step with the layers for each.
KNOWN_FIELDS = (
    # Sizes.
    "num_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "kv_channels",
    "ffn_hidden_size",
    # The description holds these.
    "normalization",
    "layernorm_epsilon",
    "apply_layernorm_1p",
    "norm_placement",
    "qk_layernorm",
    "qk_layernorm_all_heads",
    "parallel_residual",
    "layers_without_rotary",
    "swiglu",
    "geglu",
    "openai_gelu",
    "bias_gelu_fusion",
    "add_bias_linear",
    "add_qkv_bias",
    "attention_scale",
    "attention_window",
    "attention_window_layers",
    # The context's rotations hold these.
    "use_rotary_position_embeddings",
    "rotary_percent",
    "rope_theta",
    "rope_scaling",
    "rope_scaling_factor",
    "rope_low_freq_factor",
    "rope_high_freq_factor",
    "rope_original_max_position_embeddings",
    "rope_attention_factor",
    "rope_beta_fast",
    "rope_beta_slow",
    "rope_truncate",
    "rope_short_factors",
    "rope_long_factors",
    "rope_local_theta",
    # These act before or after the stack.
    "vocab_size",
    "max_position_embeddings",
    "add_position_embedding",
    "embedding_scale",
    "embedding_padding_id",
    "untie_embeddings_and_output_weights",
)

_Submodules = dict[type[nn.Module], dict[str, type[nn.Module]]]


def _submodules(config: ModelConfig) -> _Submodules:
    """The exact class of each submodule. A class that has no row holds a weight, perhaps a bias, and nothing else."""
    layer: dict[str, type[nn.Module]] = {"self_attention": ParallelAttention, "mlp": ParallelMLP}
    if config.norm_placement in ("before", "both"):
        layer |= {"input_layernorm": Norm, "post_attention_layernorm": Norm}
    if config.norm_placement in ("after", "both"):
        layer |= {"attention_output_layernorm": Norm, "mlp_output_layernorm": Norm}
    attention: dict[str, type[nn.Module]] = {"query_key_value": QueryKeyValueLinear, "dense": RowParallelLinear}
    if config.qk_layernorm_all_heads:
        attention |= {"query_norm": AllHeadsNorm, "key_norm": AllHeadsNorm}
    elif config.qk_layernorm:
        attention |= {"query_norm": HeadNorm, "key_norm": HeadNorm}
    return {
        ParallelTransformer: {"layers": nn.ModuleList, "final_layernorm": Norm},
        ParallelTransformerLayer: layer,
        ParallelAttention: attention,
        ParallelMLP: {"dense_h_to_4h": ColumnParallelLinear, "dense_4h_to_h": RowParallelLinear},
    }


def describe_stack(stack: ParallelTransformer) -> StackDescription | None:
    """None if the step might compute anything other than the stack's own modules do."""
    config, tp_group = stack.config, stack.mesh.tp_group
    if not _is_known_config(config) or has_global_hooks():
        return None
    if not _is_exactly(stack, ParallelTransformer, _submodules(config)):
        return None
    if config.qk_layernorm_all_heads and tp_group.size > 1:  # that norm then needs the other ranks' heads
        return None
    if stack.final_layernorm is None or len(stack.layers) != config.num_layers:
        return None
    heads = tensor_parallel_heads(config, stack.mesh.tp, stack.mesh.sp)[stack.mesh.tp_rank]
    layers = []
    for layer in stack.layers:
        assert isinstance(layer, ParallelTransformerLayer)
        description = _describe_layer(layer)
        if description is None or not _belongs(layer, config, tp_group, heads):
            return None
        layers.append(description)
    return StackDescription(
        layers=tuple(layers),
        final_norm=_describe_norm(stack.final_layernorm),
        heads=heads,
        head_size=config.kv_channels,
        rotary_channels=config.rotary_channels,
        rotations=_count_rotations(config),
        tp_group=tp_group,
        attention_backend=config.attention_backend,
        fused_kernels=config.fused_kernels,
    )


def _is_known_config(config: ModelConfig) -> bool:
    for field in fields(config):
        is_known = field.name in KNOWN_FIELDS or field.name in RUN_FIELDS
        if not is_known and getattr(config, field.name) != field.default:
            return False
    return config.normalization in ("layernorm", "rmsnorm") and not config.sequence_parallel


def _is_exactly(module: nn.Module, kind: type, classes: _Submodules) -> bool:
    """Whether the module and all within it are as their classes build them, and in evaluation mode."""
    if type(module) is not kind or module.training or has_forward_hooks(module):
        return False
    # The instance must hide nothing of its class, such as `forward`.
    if not _class_attributes(kind).isdisjoint(vars(module)):  # type: ignore[arg-type]
        return False
    # The public iterators skip a second name for one object.
    submodules, parameters = _assigned(module._modules), _assigned(module._parameters)
    expected = classes.get(kind, {})
    if kind is nn.ModuleList:
        expected = dict.fromkeys(submodules, ParallelTransformerLayer)
    allowed_parameters = [set()] if expected else [{"weight"}, {"weight", "bias"}]
    if submodules != expected.keys() or parameters not in allowed_parameters or _assigned(module._buffers):
        return False
    return all(_is_exactly(getattr(module, name), expected[name], classes) for name in expected)


@cache
def _class_attributes(kind: type) -> frozenset[str]:
    return frozenset(dir(kind))


def _assigned(table: Mapping[str, object]) -> set[str]:
    return {name for name, value in table.items() if value is not None}


def _belongs(layer: ParallelTransformerLayer, config: ModelConfig, tp_group: Group, heads: Heads) -> bool:
    """A user may have put in a module of the right class that was built for another config or mesh."""
    attention, mlp = layer.self_attention, layer.mlp
    assert isinstance(mlp, ParallelMLP)
    projection = attention.query_key_value
    linears = projection, attention.dense, mlp.dense_h_to_4h, mlp.dense_4h_to_h
    return (
        layer.config == attention.config == config
        and (projection.heads, projection.head_size) == (heads, config.kv_channels)
        and all(linear.group == tp_group for linear in linears)
    )


def _describe_layer(layer: ParallelTransformerLayer) -> LayerDescription | None:
    attention, mlp = layer.self_attention, layer.mlp
    assert isinstance(mlp, ParallelMLP)
    if layer.execution not in (run_plainly, run_compiled) or type(attention.strategy) is not Local:
        return None
    activation = _describe_activation(mlp.activation)
    if activation is None:
        return None
    projection = attention.query_key_value
    return LayerDescription(
        attention_norm=_describe_optional_norm(layer.input_layernorm) or Prologue(),
        query_key_value=_describe_linear(projection),
        split_heads=projection.split,
        shares_heads=projection.is_shared,
        query_norm=_describe_optional_norm(attention.query_norm),
        key_norm=_describe_optional_norm(attention.key_norm),
        rotation=_choose_rotation(layer.config, layer.layer_number - 1),
        window=attention.window,
        scale=attention.scale,
        attention_output=_describe_linear(attention.dense),
        attention_output_norm=_describe_optional_norm(layer.attention_output_layernorm),
        is_parallel=layer.config.parallel_residual,
        mlp_norm=_describe_optional_norm(layer.post_attention_layernorm) or Prologue(),
        mlp_up=_describe_linear(mlp.dense_h_to_4h),
        activation=activation,
        mlp_down=_describe_linear(mlp.dense_4h_to_h),
        mlp_output_norm=_describe_optional_norm(layer.mlp_output_layernorm),
    )


def _count_rotations(config: ModelConfig) -> int:
    if not config.rotary_channels:
        return 0
    return 2 if config.local_rotary_base else 1


def _choose_rotation(config: ModelConfig, layer_index: int) -> int | None:
    """As `Context.rotation_of` does."""
    if not config.rotary_channels or layer_index in config.unrotated_layers:
        return None
    return 1 if config.local_rotary_base and config.window(layer_index) else 0


def _describe_optional_norm(norm: Norm | None) -> Prologue | None:
    return None if norm is None else _describe_norm(norm)


def _describe_norm(norm: Norm) -> Prologue:
    name = "rmsnorm" if norm.bias is None else "layernorm"
    return Prologue(name, norm.weight, norm.bias, norm.epsilon, norm.fused_kernels, norm.is_zero_centred)


def _describe_linear(linear: ColumnParallelLinear | RowParallelLinear) -> Linear:
    return Linear(linear.weight, linear.bias)


def _describe_activation(function: Callable[[Tensor], Tensor]) -> Prologue | None:
    """This looks at the function that the MLP calls and not at the config, since a user may have replaced it."""
    if function is F.gelu:
        return Prologue("gelu")
    if function is geglu:
        return Prologue("geglu")
    if type(function) is not partial or function.args:
        return None
    if function.func is F.gelu and function.keywords == {"approximate": "tanh"}:
        return Prologue("gelu_tanh")
    if function.func is geglu and function.keywords == {"approximate": "tanh"}:
        return Prologue("geglu_tanh")
    if function.func is swiglu and function.keywords.keys() == {"fused_kernels"}:
        return Prologue("swiglu", fused_kernels=function.keywords["fused_kernels"])
    return None

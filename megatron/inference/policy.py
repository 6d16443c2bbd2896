"""Injection policies: how a user says where the weights of a layer class of their own are."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.errors import UsageError

# DeepSpeed's enumerations, which a policy may give by number or by name.
_ACTIVATIONS = {1: "GELU", 2: "ReLU", 3: "GATED_GELU", 4: "GATED_SILU"}
_NORMS = {1: "LayerNorm", 3: "RMSNorm"}
_QKV = ("query", "key", "value")
_NORM_TENSORS = ("mlp_norm.weight", "mlp_norm.bias", "attention_norm.weight", "attention_norm.bias")


class TransformerPolicy(ABC):
    """A subclass is built as `Policy(layer, inference=True)`. The arguments here are DeepSpeed's."""

    def __init__(
        self,
        inference: bool = True,
        linear_layer: bool = True,
        scale_attention: bool = True,
        megatron_v2: bool = False,
        use_mup: bool = False,
        mlp_act_func_type: int | str = "GELU",
        pre_attn_norm: bool = True,
        use_load_prefix: bool = False,
        split_qkv: bool = True,
        norm_type: int | str = "LayerNorm",
    ) -> None:
        self.inference, self.linear_layer, self.scale_attention = inference, linear_layer, scale_attention
        self.is_megatron_v2, self.use_mup, self.pre_attn_norm = megatron_v2, use_mup, pre_attn_norm
        self.mlp_act_func_type, self.norm_type = mlp_act_func_type, norm_type
        self.use_load_prefix, self.split_qkv = use_load_prefix, split_qkv

    @abstractmethod
    def get_hidden_heads(self) -> tuple[Any, ...]:
        """The hidden size and the number of heads. The norms' epsilon and the MLP's width may follow."""

    @abstractmethod
    def attention(self) -> tuple[Any, ...]:
        """The QKV weight and bias, and the output weight and bias."""

    @abstractmethod
    def mlp(self) -> tuple[Any, ...]:
        """The first weight and bias, and the second weight and bias."""

    def layernorm(self) -> tuple[Any, ...]:
        """The weight and bias of the norm before the MLP, and then those of the norm before attention."""
        raise UsageError(f"{type(self).__name__} needs a layernorm method")


@dataclass(frozen=True)
class Description:
    config: ModelConfig  # of a model with this one layer
    activation: str  # one of _ACTIVATIONS
    tensors: Mapping[str, Tensor]  # by logical name; a bias that is None is left out


def describe(policy_class: type, layer: nn.Module) -> Description:
    if hasattr(policy_class, "layerNorm") and inspect.isabstract(policy_class):
        # DeepSpeed's base class has renamed the method, and insists on the new name.
        policy_class = type(policy_class.__name__, (policy_class,), {"layernorm": policy_class.layerNorm})
    takes_inference = {"inference", "kwargs"} & set(inspect.signature(policy_class).parameters)
    policy = policy_class(layer, inference=True) if takes_inference else policy_class(layer)
    try:
        return _describe(policy, layer)
    except UsageError as error:
        raise UsageError(f"the policy {policy_class.__name__}: {error}") from error


def _describe(policy: object, layer: nn.Module) -> Description:
    if not getattr(policy, "pre_attn_norm", True):
        raise UsageError("pre_attn_norm=False is not supported; a layer's norms must come before attention and the MLP")
    activation, norm = _choice(policy, "mlp_act_func_type", _ACTIVATIONS), _choice(policy, "norm_type", _NORMS)
    hidden, heads, *more = _results(policy, "get_hidden_heads", 2, 3, 4)
    attention, mlp = _results(policy, "attention", 4, 7), _results(policy, "mlp", 4, 5)
    norms = _results(policy, "layerNorm" if hasattr(policy, "layerNorm") else "layernorm", 4)
    # DeepSpeed 0.8 returns the switches with the weights; later releases keep them on the policy.
    is_linear = getattr(policy, "linear_layer", True)
    if len(attention) == 4:
        switches = getattr(policy, "scale_attention", True), getattr(policy, "is_megatron_v2", False)
        attention = [is_linear, *attention, *switches]
    *attention, is_scaled, is_interleaved = attention
    qkv, qkv_bias, output, output_bias = _outputs_first(*attention)
    if len(mlp) == 4:
        mlp = [is_linear, *mlp]
    up, up_bias, down, down_bias = _outputs_first(*mlp)

    size = output.size(1) // heads
    key_values = (len(qkv) // max(size, 1) - heads) // 2
    if key_values < 1 or len(qkv) != (heads + 2 * key_values) * size or heads % key_values:
        raise UsageError(f"a QKV weight of shape {list(qkv.shape)} does not hold {heads} heads of {size} with K and V")
    is_gated = activation.startswith("GATED")
    tensors = {
        "attention.output.weight": output,
        "attention.output.bias": output_bias,
        "mlp.down.weight": down,
        "mlp.down.bias": down_bias,
        **dict(zip(_NORM_TENSORS, norms, strict=True)),
    }
    if qkv_bias is not None and len(qkv_bias) != len(qkv):
        raise UsageError(f"the QKV bias has {len(qkv_bias)} entries, but its weight has {len(qkv)} outputs")
    qkv_rows = (heads * size, key_values * size, key_values * size)
    groups = key_values if is_interleaved else 1
    tensors |= _split_qkv(qkv, "weight", qkv_rows, groups) | _split_qkv(qkv_bias, "bias", qkv_rows, groups)
    tensors |= _split_mlp_input(up, "weight", is_gated) | _split_mlp_input(up_bias, "bias", is_gated)
    if not is_scaled:
        scale = 1.0
    elif getattr(policy, "use_mup", False):
        scale = 1 / size
    else:
        scale = None

    config = ModelConfig(
        num_layers=1,
        hidden_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=key_values,
        kv_channels=size,
        ffn_hidden_size=down.size(1),
        normalization=norm.lower(),
        layernorm_epsilon=more[0] if more else _epsilon(layer, norms[0]),
        swiglu=is_gated,
        attention_scale=scale,
        attention_dropout=0,
        hidden_dropout=0,
    )
    present = {f"layers.0.{name}": tensor.detach() for name, tensor in tensors.items() if tensor is not None}
    return Description(config, activation, present)


def _split_qkv(fused: Tensor | None, kind: str, rows: tuple[int, int, int], groups: int) -> dict[str, Tensor]:
    """`fused` is `groups` blocks in a row, each with its share of Q's rows, then of K's, then of V's."""
    if fused is None:
        return {}
    parts = fused.unflatten(0, (groups, -1)).split([count // groups for count in rows], dim=1)
    return {f"attention.{name}.{kind}": part.flatten(0, 1) for name, part in zip(_QKV, parts, strict=True)}


def _split_mlp_input(fused: Tensor | None, kind: str, is_gated: bool) -> dict[str, Tensor]:
    if fused is None:
        return {}
    if not is_gated:
        return {f"mlp.up.{kind}": fused}
    up, gate = fused.chunk(2)  # in DeepSpeed's order
    return {f"mlp.up.{kind}": up, f"mlp.gate.{kind}": gate}


def _results(policy: object, method: str, *counts: int) -> list[Any]:
    if not hasattr(policy, method):
        raise UsageError(f"it has no {method} method")
    with torch.no_grad():
        results = list(getattr(policy, method)())
    if len(results) not in counts:
        raise UsageError(f"{method} returns {len(results)} values, not {' or '.join(map(str, counts))}")
    return results


def _choice(policy: object, name: str, choices: Mapping[int, str]) -> str:
    given: Any = getattr(policy, name, 1)
    chosen = choices.get(given, given)
    if chosen not in choices.values():
        raise UsageError(f"{name} {given!r} is not one of {', '.join(choices.values())}")
    return str(chosen)


def _outputs_first(is_linear: bool, *pairs: Any) -> list[Any]:
    """Two weights, each followed by its bias. Those that are not `nn.Linear`'s lie as [inputs, outputs]."""
    if not all(isinstance(weight, Tensor) and weight.dim() == 2 for weight in pairs[::2]):
        raise UsageError("attention and mlp must each give two matrices, each followed by its bias or None")
    return [tensor if is_linear or index % 2 else tensor.t() for index, tensor in enumerate(pairs)]


def _epsilon(layer: nn.Module, norm_weight: Tensor) -> float:
    """The policy does not say, so the norm that holds the weight is asked."""
    owners = [module for module in layer.modules() if any(own is norm_weight for own in module.parameters(False))]
    found = [getattr(owner, name, None) for owner in owners for name in ("eps", "epsilon", "variance_epsilon")]
    return next((value for value in found if value is not None), 1e-5)

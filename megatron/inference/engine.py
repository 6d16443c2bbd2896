"""`init_inference`, which takes the place of DeepSpeed's."""

import sys
from collections.abc import Mapping
from os import PathLike
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from megatron.config.deepspeed_json import load_document
from megatron.errors import UsageError
from megatron.families import FAMILIES
from megatron.inference.custom_layer import replace_layers
from megatron.inference.injection import inject
from megatron.inference.weights import transformers_models
from megatron.parallel import Mesh, launch, placement

_SYNONYMS = {"tp": "tensor_parallel", "injection_dict": "injection_policy", "tm": "triangular_masking"}
# They choose kernels or size buffers. Our layers always run, and the cache grows as it is needed.
NO_OPS = (
    "replace_with_kernel_inject",
    "kernel_inject",
    "replace_method",
    "enable_cuda_graph",
    "use_triton",
    "triton_autotune",
    "max_out_tokens",
    "max_tokens",
    "min_out_tokens",
    "min_tokens",
    "transposed_mode",
)
# Options that are not supported, each with the value that asks for nothing.
_NEUTRAL = {
    "triangular_masking": True,
    "training_mp_size": 1,
    "ep_size": 1,
    "base_dir": "",
    "moe_experts": [1],
    "moe": False,
    "quant": False,
    "zero": False,
    "set_empty_params": False,
    "keep_module_on_host": False,
}
_DTYPES = {
    torch.float32: ("fp32", "float32", "float"),
    torch.float16: ("fp16", "float16", "half"),
    torch.bfloat16: ("bf16", "bfloat16"),
}


class InferenceEngine(nn.Module):
    """Calls and attributes go to `module`."""

    def __init__(self, module: nn.Module, replaced_layers: int) -> None:
        super().__init__()
        self.module, self.replaced_layers = module, replaced_layers
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Takes the engine's keys or the module's."""
        is_ours = all(key.startswith("module.") for key in state_dict)
        return nn.Module.load_state_dict(self if is_ours else self.module, state_dict, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "module" or name.startswith("__"):
            return super().__getattr__(name)
        return getattr(self.module, name)


def init_inference(
    model: nn.Module, config: Mapping[str, Any] | str | PathLike[str] | None = None, **keywords: Any
) -> InferenceEngine:
    """Makes `model`, in place, run on our layers. `config` may hold any of the keywords; see docs/inference.md."""
    options = _options(config, keywords)
    tp, dtype = _tensor_parallel_size(options), _dtype(options.pop("dtype", None))
    policies, returns_pair = options.pop("injection_policy", None) or {}, options.pop("return_tuple", None)
    backend, fused_kernels = options.pop("attention_backend", "auto"), options.pop("fused_kernels", True)
    _refuse_unsupported(options)
    if not isinstance(model, nn.Module):
        raise UsageError(f"init_inference takes a model, not a {type(model).__name__}")

    theirs = list(transformers_models(model))
    # The layers of a family that we know need no policy, and are called in ways that no policy describes.
    known = [each for each in theirs if each.config.model_type in FAMILIES]
    custom = _described_layers(model, policies, known)
    if policies and not custom and not known:
        raise UsageError(f"the model has no {' or '.join(kind.__name__ for kind in policies)} for injection_policy")
    if not custom and len(theirs) != 1:
        raise UsageError(
            f"{type(model).__name__} holds {len(theirs)} transformers models, not one; "
            "inject them one by one, or describe its layers with injection_policy"
        )
    if custom and (backend != "auto" or not fused_kernels):
        name = "attention_backend" if backend != "auto" else "fused_kernels"
        raise UsageError(f"{name} is for the families that need no injection_policy; leave it out")
    mesh = Mesh(tp) if tp > 1 else Mesh.single()
    placement.choose_gpu()  # a mesh of this process alone has not
    if custom:
        model, layers = replace_layers(model, custom, mesh, dtype, launch.local_device())
        if returns_pair is not None:
            for layer in layers:
                layer.returns_pair = returns_pair
    count = len(custom)
    for each in known if custom else theirs:
        count += inject(each, mesh, dtype, launch.local_device(), backend, fused_kernels)
    if not custom:
        model.to(launch.local_device(), dtype).eval()
    if mesh.world.rank == 0:
        print(f"> Lockstep replaced {count} layers of {type(model).__name__}, at TP {tp}", file=sys.stderr)
    return InferenceEngine(model, count)


def _options(config: Mapping[str, Any] | str | PathLike[str] | None, keywords: Mapping[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, value in (*load_document(config or {}).items(), *keywords.items()):
        if options.setdefault(_SYNONYMS.get(name, name), value) != value:
            raise UsageError(f"init_inference got two different values for {name}; keep one")
    return options


def _refuse_unsupported(options: Mapping[str, object]) -> None:
    for name, value in options.items():
        # A block, such as `quant` or `zero`, says in one of these keys whether it is turned on.
        asked = value.get("enabled", value.get("stage", value)) if isinstance(value, Mapping) else value
        if name not in NO_OPS and asked not in (None, {}, _NEUTRAL.get(name)):
            hint = "load the weights into the model first" if name == "checkpoint" else "leave it out"
            raise UsageError(f"init_inference does not support {name}={value!r}; {hint}")


def _tensor_parallel_size(options: dict[str, Any]) -> int:
    given = options.pop("tensor_parallel", None) or {}
    block = dict(given)
    sizes = [options.pop("mp_size", 1), block.pop("tp_size", 1)]
    is_enabled = block.pop("enabled", True)
    if refused := [name for name, value in block.items() if value is not None and name != "tp_grain_size"]:
        raise UsageError(f"tensor_parallel's {refused[0]} is not supported; give tp_size, and neighbours form a group")
    if not all(isinstance(size, int) and size > 0 for size in sizes) or len(set(sizes) - {1}) > 1:
        raise UsageError(f"mp_size and tensor_parallel's tp_size must be one positive number, not {sizes}")
    return max(sizes) if is_enabled else 1


def _dtype(given: torch.dtype | str | None) -> torch.dtype | None:
    if given is None:
        return None
    for dtype, names in _DTYPES.items():
        if str(given).lower().removeprefix("torch.") in names:
            return dtype
    raise UsageError(f"dtype must be torch.float32, torch.bfloat16 or torch.float16, not {given!r}")


def _described_layers(
    model: nn.Module, policies: Mapping[type, object], known: list[PreTrainedModel]
) -> dict[nn.Module, type]:
    """The policy of each module that has one, for its class or the nearest base class, outside the known models."""
    for key in policies:
        if not isinstance(key, type):
            raise UsageError(f"injection_policy's keys must be layer classes, not {key!r}")
    in_known_models = {module for each in known for module in each.modules()}
    described = {}
    for module in model.modules():
        kind = next((kind for kind in type(module).__mro__ if kind in policies), None)
        if kind is not None and module not in in_known_models:
            described[module] = _policy(kind, policies[kind])
    return described


def _policy(kind: type, given: object) -> type:
    policy = given[0] if isinstance(given, tuple | list) and len(given) == 1 else given
    if not isinstance(policy, type):
        raise UsageError(f"injection_policy must map a layer class to a TransformerPolicy class, not {kind} to {given}")
    return policy

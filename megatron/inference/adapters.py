"""What a module's weight amounts to once peft has wrapped it. peft itself is never imported."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from megatron.errors import UsageError


def is_adapted(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


def base_tensor(module: nn.Module, key: str) -> Tensor | None:
    """The weight or bias that `key` ends in, before adapters. An adapter that is not a sum of weights is refused."""
    layer = _active_module(module)
    if is_adapted(layer):
        variants = [type(variant).__name__ for variant in getattr(layer, "lora_variant", {}).values()]
        if any(getattr(layer, "lora_bias", {}).values()):
            variants.append("lora_bias")
        if variants or not type(layer).__module__.endswith(".lora.layer"):
            kind = variants[0] if variants else f"{type(layer).__module__}.{type(layer).__name__}"
            raise UsageError(f"{key} has an adapter with {kind}; of peft's methods, only plain LoRA is supported")
        layer = layer.get_base_layer()
    return getattr(layer, key.rpartition(".")[2], None)


def current_tensor(module: nn.Module, key: str) -> Tensor:
    """With the active adapters added, in a new tensor: merging in place and back would round the base weights."""
    tensor = base_tensor(module, key)
    assert tensor is not None
    for layer in _wrappers(module, key.rpartition(".")[2]):
        tensor = _with_deltas(tensor, layer)
    return tensor


def _wrappers(module: nn.Module, parameter: str) -> Iterator[Any]:
    """Those that adapt this parameter. peft wraps stacked experts once for each parameter, one around the other."""
    layer = _active_module(module)
    while is_adapted(layer):
        if getattr(layer, "parameter_name", "weight") == parameter:
            yield layer
        layer = layer.base_layer


def _with_deltas(tensor: Tensor, layer: Any) -> Tensor:
    if layer.disable_adapters:
        for name in layer.merged_adapters:
            tensor = tensor.float().sub(layer.get_delta_weight(name))
    elif not layer.merged:
        for name in layer.active_adapters:
            if name in layer.scaling:  # an adapter need not touch every layer
                tensor = tensor.float().add(layer.get_delta_weight(name))
    return tensor


def switches(model: nn.Module) -> str:
    """Everything but weights that decides what the adapters add."""
    names = ("disable_adapters", "active_adapters", "merged_adapters", "scaling")
    adapted = [module for module in model.modules() if hasattr(module, "scaling") or hasattr(module, "original_module")]
    return repr([[getattr(module, name, None) for name in names] for module in adapted if is_adapted(module)])


def _active_module(module: Any) -> Any:
    """`modules_to_save` keeps a trained copy of a module beside the original."""
    if type(module).__name__ != "ModulesToSaveWrapper":
        return module
    if module.disable_adapters:
        return module.original_module
    active = [name for name in module.active_adapters if name in module.modules_to_save]
    return module.modules_to_save[active[0]] if active else module.original_module

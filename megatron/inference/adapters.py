"""What a module's weight amounts to once peft has wrapped it. peft itself is never imported."""

from typing import Any

from torch import Tensor, nn

from megatron.errors import UsageError


def is_adapted(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


def base_tensor(module: Any, key: str) -> Tensor | None:
    """The weight or bias that `key` ends in, before adapters. An adapter that is not a sum of weights is refused."""
    module = _chosen(module)
    if is_adapted(module):
        variants = [type(variant).__name__ for variant in getattr(module, "lora_variant", {}).values()]
        variants += ["lora_bias"] * any(getattr(module, "lora_bias", {}).values())
        if variants or not type(module).__module__.endswith(".lora.layer"):
            kind = variants[0] if variants else f"{type(module).__module__}.{type(module).__name__}"
            raise UsageError(f"{key} has an adapter with {kind}; of peft's methods, only plain LoRA is supported")
        module = module.get_base_layer()
    return getattr(module, key.rpartition(".")[2], None)


def current_tensor(module: Any, key: str) -> Tensor:
    """With the active adapters added, in a new tensor: merging in place and back would round the base weights."""
    tensor, module = base_tensor(module, key), _chosen(module)
    assert tensor is not None
    if not is_adapted(module) or key.endswith(".bias"):
        return tensor
    if module.disable_adapters:
        sign, chosen = -1, module.merged_adapters
    else:
        sign, chosen = 1, [] if module.merged else [name for name in module.active_adapters if name in module.scaling]
    for name in chosen:
        tensor = tensor.float().add(module.get_delta_weight(name), alpha=sign)
    return tensor


def switches(model: nn.Module) -> str:
    """Everything but weights that decides what the adapters add."""
    names = ("disable_adapters", "active_adapters", "merged_adapters", "scaling")
    adapted = [module for module in model.modules() if hasattr(module, "scaling") or hasattr(module, "original_module")]
    return repr([[getattr(module, name, None) for name in names] for module in adapted if is_adapted(module)])


def _chosen(module: Any) -> Any:
    """`modules_to_save` keeps a trained copy of a module beside the original."""
    if type(module).__name__ != "ModulesToSaveWrapper":
        return module
    active = [] if module.disable_adapters else [n for n in module.active_adapters if n in module.modules_to_save]
    return module.modules_to_save[active[0]] if active else module.original_module

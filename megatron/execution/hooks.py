"""Whether a user's code sees what goes into a module and what comes out."""

from collections.abc import Callable, Mapping

from torch import nn
from torch.nn.modules import module as all_modules

# ZeRO-3's hooks only gather and release weights, whatever the arguments are. One is wrapped for DeepSpeed's profiler.
_ZERO_3 = ("deepspeed.runtime.zero.", "deepspeed.utils.nvtx")


def is_watched(module: nn.Module) -> bool:
    return has_own_hooks(module) or has_global_hooks()


def is_stock(module: nn.Module | None, kind: type[nn.Module]) -> bool:
    """Whether it computes what exactly this class does, from its own parameters. It may have hooks."""
    # torch's pruning and `weight_norm` put a computed tensor in a parameter's place.
    return type(module) is kind and all(vars(module).get(name) is None for name in ("forward", "weight", "bias"))


def has_own_hooks(module: nn.Module) -> bool:
    """A `forward` that was set on the instance counts too."""
    # torch has no public list of hooks; tests/kernels/test_fused.py fails if one of these moves.
    return "forward" in vars(module) or _has_users_hook(
        module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    )


def has_forward_hooks(module: nn.Module) -> bool:
    """ZeRO-3's count too, since the weights are only whole within the module's call."""
    return bool(module._forward_pre_hooks or module._forward_hooks)


def has_global_hooks() -> bool:
    return _has_users_hook(
        all_modules._global_forward_pre_hooks,
        all_modules._global_forward_hooks,
        all_modules._global_backward_pre_hooks,
        all_modules._global_backward_hooks,
    )


def _has_users_hook(*registries: Mapping[int, Callable[..., object]]) -> bool:
    origins = (getattr(hook, "__module__", None) or "" for hooks in registries for hook in hooks.values())
    return any(not origin.startswith(_ZERO_3) for origin in origins)

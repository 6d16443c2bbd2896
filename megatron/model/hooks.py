"""Whether a user's code sees what goes into a module and what comes out."""

from torch import nn
from torch.nn.modules import module as all_modules

# ZeRO-3's hooks only gather and release weights, whatever the arguments are. One is wrapped for DeepSpeed's profiler.
_ZERO_3 = ("deepspeed.runtime.zero.", "deepspeed.utils.nvtx")


def is_watched(module: nn.Module) -> bool:
    if "forward" in vars(module):
        return True
    # torch has no public list of hooks; tests/kernels/test_fused.py fails if one of these moves.
    registries = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
        all_modules._global_forward_pre_hooks,
        all_modules._global_forward_hooks,
        all_modules._global_backward_pre_hooks,
        all_modules._global_backward_hooks,
    )
    origins = (getattr(hook, "__module__", None) or "" for hooks in registries for hook in hooks.values())
    return any(not origin.startswith(_ZERO_3) for origin in origins)

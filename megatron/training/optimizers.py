"""The optimizer that DeepSpeed is given: torch's, or NVIDIA apex's FusedAdam."""

import importlib
from typing import Any

import torch
from torch import nn

from megatron.config.run import OptimizerConfig
from megatron.errors import UsageError
from megatron.parallel.slices import parameter_layouts


def check_optimizer(config: OptimizerConfig) -> None:
    if config.optimizer_backend == "apex" and (obstacles := _apex_obstacles(config)):
        raise UsageError(
            f"--optimizer-backend apex cannot run: {'; '.join(obstacles)}. "
            "--optimizer-backend torch makes the same updates and needs nothing more"
        )


def _apex_obstacles(config: OptimizerConfig) -> list[str]:
    obstacles = []
    if config.optimizer != "adam":
        obstacles.append(f"it is an Adam, not --optimizer {config.optimizer}")
    if config.cpu_optimizer:
        obstacles.append("it updates on the GPU, not with --cpu-optimizer")
    if not _has_cuda():
        obstacles.append("it needs a CUDA device, and there is none")
    if _imported("apex.optimizers", "FusedAdam") is None:
        obstacles.append(
            "apex.optimizers.FusedAdam cannot be imported (build github.com/NVIDIA/apex; PyPI's apex is unrelated)"
        )
    elif _imported("amp_C", "multi_tensor_adam") is None:
        obstacles.append("apex's CUDA extension amp_C cannot be imported (build apex with it, for this torch)")
    return obstacles


def _has_cuda() -> bool:
    return torch.cuda.is_available()


def _imported(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None


def build_optimizer(model: nn.Module, config: OptimizerConfig) -> torch.optim.Optimizer:
    """Biases and norms are not decayed. `Engine.step` sets the rates."""
    layouts = list(parameter_layouts(model))
    groups = [
        {"params": [parameter for parameter, layout in layouts if (len(layout.shape) > 1) == decays], "decays": decays}
        for decays in (True, False)
    ]
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups, lr=0.0, momentum=config.sgd_momentum)
    betas = (config.adam_beta1, config.adam_beta2)
    if config.optimizer_backend == "apex":
        fused_adam = _imported("apex.optimizers", "FusedAdam")
        return fused_adam(groups, lr=0.0, betas=betas, eps=config.adam_eps, adam_w_mode=True)
    return torch.optim.AdamW(groups, lr=0.0, betas=betas, eps=config.adam_eps, fused=True)

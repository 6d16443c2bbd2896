"""The optimizer that DeepSpeed is given: torch's, or NVIDIA apex's FusedAdam."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megatron.config.run import OptimizerConfig
from megatron.errors import UsageError
from megatron.parallel import launch
from megatron.parallel.slices import Layout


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


def parameter_groups(model: nn.Module, parameters: Sequence[tuple[Tensor, Layout]]) -> list[dict[str, Any]]:
    """Matrices are decayed; biases, norms and other vectors are not. Frozen parameters are in neither group.

    DeepSpeed fails on an empty group, and hangs if ranks have different numbers of groups. So a rank that has nothing
    for one registers a placeholder on `model`, which never gets a gradient and is not saved.
    """
    groups: list[dict[str, Any]] = []
    for decays in (True, False):
        members = [each for each, layout in parameters if each.requires_grad and _is_matrix(layout) == decays]
        if not members:
            like = parameters[0][0]
            placeholder = nn.Parameter(torch.zeros(1, dtype=like.dtype, device=launch.local_device()))
            model.register_parameter(f"placeholder_{len(groups)}", placeholder)
            members = [placeholder]
        groups.append({"params": members, "decays": decays})
    return groups


def _is_matrix(layout: Layout) -> bool:
    """By the logical tensor, since the experts' biases lie in one parameter of two dimensions."""
    return len(layout.slices[0].shape) > 1


def build_optimizer(groups: list[dict[str, Any]], config: OptimizerConfig) -> torch.optim.Optimizer:
    """`Engine.step` sets the rates."""
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups, lr=0.0, momentum=config.sgd_momentum)
    betas = (config.adam_beta1, config.adam_beta2)
    if config.optimizer_backend == "apex":
        fused_adam = _imported("apex.optimizers", "FusedAdam")
        return fused_adam(groups, lr=0.0, betas=betas, eps=config.adam_eps, adam_w_mode=True)
    return torch.optim.AdamW(groups, lr=0.0, betas=betas, eps=config.adam_eps, fused=True)

"""Refuses a model that cannot fit, before memory and patience are spent on finding that out."""

import psutil
import torch

from megatron.errors import UsageError
from megatron.parallel import Mesh, launch
from megatron.run_config import RunConfig
from megatron.training.logs import flops_per_token


def check_weights_fit(run: RunConfig, mesh: Mesh) -> None:
    """It counts only a rank's share of the matrices, so a model that passes may still be too large."""
    model, device = run.model, launch.local_device()
    weights = flops_per_token(model, seq_length=0) // 6
    if model.learned_positions:
        weights += (model.max_position_embeddings or 0) * model.hidden_size
    sharers = mesh.world.size if run.optimizer.zero_stage == 3 else mesh.weights_group.size
    needed = weights * model.params_dtype.itemsize // sharers
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = psutil.virtual_memory().total + psutil.swap_memory().total
    if needed > memory:
        raise UsageError(
            f"--num-layers {model.num_layers} of --hidden-size {model.hidden_size} and --ffn-hidden-size "
            f"{model.ffn_hidden_size} make {weights / 1e9:,.1f}B weights, which need {needed / 2**30:,.0f} GiB on each "
            f"rank, and the {'GPU' if device.type == 'cuda' else 'machine'} has {memory / 2**30:,.0f} GiB; "
            "check the sizes, or split the model over more ranks"
        )

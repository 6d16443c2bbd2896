"""Points megatron-core's `mpu` and `tensor_parallel` at the default mesh.

Its own lack the sequence-parallel accessors and need CUDA, and its cross-entropy expects logits that are split over TP.
"""

import warnings
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatron.errors import UsageError
from megatron.parallel import Mesh, launch
from megatron.parallel.group import Group
from megatron.parallel.stage import Stage
from megatron.training import zero

# Scripts give the sequence-and-data group to ZeRO-3, which must not partition one rank's experts among the others.
_EXPERT_GROUPS = {"expert_model": "ep_group", "expert_data": "replica_group", "sequence_data": "replica_group"}


def install() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about apex and Transformer Engine, which are not needed
        from megatron.core import mpu, tensor_parallel

    vars(mpu).update(zero.accessors(_mesh), broadcast_data=broadcast_data)
    vars(mpu).update(zero.accessors(_mesh, _EXPERT_GROUPS))
    vars(mpu).update(
        is_initialized=Mesh.has_default,
        model_parallel_is_initialized=Mesh.has_default,
        sequence_parallel_is_initialized=Mesh.has_default,
        is_pipeline_first_stage=lambda ignore_virtual=False, **_: _stage(ignore_virtual).is_first,
        is_pipeline_last_stage=lambda ignore_virtual=False, **_: _stage(ignore_virtual).is_last,
        get_virtual_pipeline_model_parallel_rank=lambda: _stage().index // _mesh().pp if _is_interleaved() else None,
        get_virtual_pipeline_model_parallel_world_size=lambda: (
            _stage().count // _mesh().pp if _is_interleaved() else None
        ),
        get_tensor_model_parallel_src_rank=lambda: _global_rank(_mesh().tp_group, 0),
        get_sequence_parallel_src_rank=lambda: _global_rank(_mesh().sp_group, 0),
        get_data_parallel_src_rank=lambda *_, **__: _global_rank(_mesh().dp_group, 0),
        get_pipeline_model_parallel_first_rank=lambda: _global_rank(_mesh().pp_group, 0),
        get_pipeline_model_parallel_last_rank=lambda: _global_rank(_mesh().pp_group, -1),
        get_pipeline_model_parallel_next_rank=lambda: _global_rank(_mesh().pp_group, _mesh().pp_rank + 1),
        get_pipeline_model_parallel_prev_rank=lambda: _global_rank(_mesh().pp_group, _mesh().pp_rank - 1),
    )
    vars(tensor_parallel).update(
        broadcast_data=broadcast_data, vocab_parallel_cross_entropy=vocab_parallel_cross_entropy
    )


def _mesh() -> Mesh:
    if not Mesh.has_default():
        raise UsageError("the ranks are not arranged yet; call initialize_megatron or pretrain first")
    return Mesh.default()


def _global_rank(group: Group, rank: int) -> int:
    return dist.get_global_rank(group.handle, rank % group.size)


def _stage(ignore_virtual: bool = False) -> Stage:
    mesh = _mesh()
    return Stage(mesh, mesh.pp_rank, mesh.pp) if ignore_virtual else Stage.on(mesh)


def _is_interleaved() -> bool:
    return _stage().count > _mesh().pp


def broadcast_data(keys: Sequence[str], data: Mapping[str, Tensor] | None, datatype: torch.dtype) -> dict[str, Tensor]:
    """These entries of the first rank's batch, on the device of each rank that works on it in this stage."""
    ranks, device = _mesh().model_group, launch.local_device()
    data = data or {}
    described = {key: (data[key].shape, data[key].dtype) for key in keys if key in data}
    found, present = ranks.gather_objects((described, list(data)))[0]
    if missing := [key for key in keys if key not in found]:
        raise UsageError(
            f"broadcast_data needs {missing}, but the first rank's batch has {present}; "
            "use a dataset that gives the keys which the script's batch function reads"
        )
    if wrong := [key for key in keys if found[key][1] != datatype]:
        raise UsageError(f"broadcast_data needs {', '.join(wrong)} as {datatype} in the first rank's batch: {found}")
    if ranks.rank != 0:
        data = {key: torch.empty(shape, dtype=dtype) for key, (shape, dtype) in found.items()}
    return {key: ranks.broadcast(data[key].to(device)) for key in keys}


def vocab_parallel_cross_entropy(vocab_parallel_logits: Tensor, target: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """The loss of each token, from logits that are whole, as GPTModel's are."""
    words = vocab_parallel_logits.size(-1)
    # Megatron spreads the smoothing over the other words, and torch over all.
    smoothing = label_smoothing * words / (words - 1) if label_smoothing else 0.0
    logits = vocab_parallel_logits.flatten(0, -2).float()
    return F.cross_entropy(logits, target.flatten(), reduction="none", label_smoothing=smoothing).view(target.shape)

"""Every private part of DeepSpeed that Lockstep touches. tests/training/test_resume.py fails if one moves."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib import import_module
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.engine import ZERO_OPTIMIZATION, DeepSpeedEngine
from deepspeed.runtime.zero import partitioned_param_coordinator, stage_1_and_2
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor, nn

from megatron.parallel import Mesh, launch
from megatron.training.gradient_norm import gradient_norm

_SCALER_STATE = {
    "scale": "cur_scale",
    "updates": "cur_iter",
    "last_overflow": "last_overflow_iter",
    "hysteresis": "cur_hysteresis",
}


def connect() -> None:
    """Let DeepSpeed use the running process group."""
    # Otherwise it probes the machine for all its ops, and on the CPU spends two minutes compiling a shared-memory one.
    vars(import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None
    # ZeRO-3 would have all ranks confirm that they ran the same modules, which pipeline stages do not.
    partitioned_param_coordinator.assert_ints_same_as_other_ranks = lambda _: None
    if dist.get_backend() == "gloo":
        stage_1_and_2.all_gather_dp_groups = _broadcast_partitions
    # It is DeepSpeed that makes these calls, so a user can do nothing about them.
    warnings.filterwarnings("ignore", r"`torch.distributed.\w+_tensor` is deprecated", FutureWarning)
    deepspeed.init_distributed(dist.get_backend(), verbose=False)


def _broadcast_partitions(
    *, partitioned_param_groups: list[list[Tensor]], dp_process_group: list[dist.ProcessGroup], **_: Any
) -> None:
    """Stages 1 and 2 share their new weights by an all-gather, for which gloo makes a second copy of all of them."""
    for partitions, group in zip(partitioned_param_groups, dp_process_group, strict=True):
        for rank, partition in enumerate(partitions):
            dist.broadcast(partition.detach(), group_src=rank, group=group)


@contextmanager
def on_current_device() -> Iterator[None]:
    """DeepSpeed moves to GPU number LOCAL_RANK, which is wrong when ranks share a GPU or a script has chosen one."""
    index = launch.local_device().index
    names = [name for name in ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK") if name in os.environ and index is not None]
    before = {name: os.environ[name] for name in names}
    os.environ.update(dict.fromkeys(names, str(index)))
    try:
        yield
    finally:
        os.environ.update(before)


def initialize(
    model: nn.Module, optimizer: torch.optim.Optimizer, config: dict[str, Any], mesh: Mesh
) -> DeepSpeedEngine:
    """DeepSpeed's engine, on the ZeRO optimizer of the config's stage."""
    # For bf16 with fp32 sums at stage 1 it would choose its pipeline engine's optimizer, whose partitions and overflow
    # handling are not those that this file knows. Stage 1's own can sum in fp32 too, as it does for fp16.
    wrapper = ZERO_OPTIMIZATION if config["zero_optimization"]["stage"] else None
    with on_current_device(), mock.patch.object(DeepSpeedEngine, "_do_optimizer_sanity_check", return_value=wrapper):
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=optimizer, mpu=mpu(mesh), config=config, dist_init_required=False
        )
    if engine.zero_optimization_stage() == 0:
        # It reduces a flattened copy of the gradients, in pieces of 5e8 elements whatever the config says.
        engine.allreduce_gradients = partial(engine.allreduce_gradients, bucket_size=engine.zero_reduce_bucket_size())
    if engine.zero_optimization_stage() in (1, 2):
        # Its norm counts all parameters where this is 0. It takes the TP rank, which is 0 on all expert-parallel ranks.
        engine.optimizer.model_parallel_rank = mesh.weights_group.rank
    if engine.zero_optimization_stage() == 2:
        _allow_passes_without_gradients(engine.optimizer)
    if getattr(engine.optimizer, "use_grad_accum_attribute", False):
        engine.optimizer._fill_param_grad_accum_attribute = _add_to_fp32_sum
    if engine.zero_optimization_stage() == 3 and launch.local_device().type == "cuda":
        engine.register_forward_pre_hook(_gather_after_earlier_writes)
    if engine.zero_optimization_stage() == 3 and not engine.zero_cpu_offload():
        _let_the_host_run_ahead(engine.optimizer)
    return engine


def _allow_passes_without_gradients(optimizer: Any) -> None:
    """Stage 2 makes its buckets when a pass's first gradient arrives, and a frozen pipeline stage has none."""
    reduce_remaining = optimizer.overlapping_partition_gradients_reduce_epilogue

    def make_buckets_and_reduce() -> None:
        optimizer.setup_buckets()
        reduce_remaining()

    optimizer.overlapping_partition_gradients_reduce_epilogue = make_buckets_and_reduce


def _gather_after_earlier_writes(engine: DeepSpeedEngine, inputs: object) -> None:
    """Stage 3 gathers weights on a stream of its own, which must not overtake an update or a load that is still queued.

    DeepSpeed leaves that to the host's waiting for the GPU in between, and this host does not wait.
    """
    written = torch.cuda.current_stream().record_event()
    engine.optimizer._get_param_coordinator().wait_for_external_allgather_dependencies([written])


def _let_the_host_run_ahead(optimizer: Any) -> None:
    """Stage 3 has the host wait for the GPU after every micro-batch and after the update, for results that only kernels
    read. It is enough that the stream waits.
    """
    if (stream := optimizer.reduce_and_partition_stream) is not None:
        stream.synchronize = lambda: torch.cuda.current_stream().wait_stream(stream)
    small_parameters, post_step = optimizer.persistent_parameters, optimizer._post_step

    def post_step_and_gather(timer_names: set[str]) -> None:
        post_step(timer_names)
        if small_parameters:
            small_parameters[0].all_gather_coalesced(small_parameters).wait()

    optimizer.persistent_parameters, optimizer._post_step = [], post_step_and_gather


def _add_to_fp32_sum(parameter: Any) -> None:
    """As DeepSpeed's own method, without an fp32 copy of each micro-batch's gradient."""
    if parameter.grad is None:
        return
    if parameter.grad_accum is None:
        parameter.grad_accum = parameter.grad.float()
    else:
        parameter.grad_accum.add_(parameter.grad)
    parameter.grad = None


def fp32_sum(parameter: Tensor) -> Tensor | None:
    """The batch's gradient so far, where stage 1 sums it in fp32. The later stages keep only parts of it."""
    return getattr(parameter, "grad_accum", None)


_GROUPS = {
    "model": "weights_group",
    "tensor_model": "tp_group",
    "pipeline_model": "pp_group",
    "data": "dp_group",
    "sequence": "sequence_group",
    "sequence_data": "sequence_data_group",
}
# With expert parallelism, DeepSpeed is told of no sequence ranks, and partitions among the ranks with the same experts.
_GROUPS_WITH_EXPERTS = {name: group for name, group in _GROUPS.items() if "sequence" not in name} | {
    "data": "replica_group"
}


def accessors(mesh: Callable[[], Mesh], groups: Mapping[str, str] = _GROUPS) -> dict[str, Callable[..., Any]]:
    """The mesh as Megatron's `mpu` gives it. Without the sequence-and-data group DeepSpeed is silently wrong."""

    def accessor(path: str) -> Callable[..., Any]:
        return lambda *_, **__: attrgetter(path)(mesh())

    functions = {}
    for name, group in groups.items():
        functions[f"get_{name}_parallel_group"] = accessor(f"{group}.handle")
        functions[f"get_{name}_parallel_rank"] = accessor(f"{group}.rank")
        functions[f"get_{name}_parallel_world_size"] = accessor(f"{group}.size")
    return functions


def mpu(mesh: Mesh) -> SimpleNamespace:
    return SimpleNamespace(**accessors(lambda: mesh, _GROUPS_WITH_EXPERTS if mesh.ep > 1 else _GROUPS))


def extra_divisor(mesh: Mesh) -> float:
    """What turns DeepSpeed's mean over the ranks that `mpu` calls data parallel into a mean over the true ones."""
    return mesh.dp / mesh.replica_group.size if mesh.ep > 1 else 1


def forget_mpu() -> None:
    """DeepSpeed keeps the last `mpu` that it was given, and an engine without one would take that layout's groups."""
    deepspeed.utils.groups.mpu = None


def partitioned_construction(mesh: Mesh, config: dict[str, Any], dtype: torch.dtype) -> AbstractContextManager[None]:
    """Stage 3: each module's parameters are partitioned as soon as it is built, over Ulysses ranks too."""
    group = mesh.replica_group.handle
    # At its first use, `with torch.device(...)` notes for good which functions make tensors. Within zero.Init it would
    # note DeepSpeed's replacements, and from then on ignore torch's own.
    with torch.device("cpu"):
        torch.empty(0)
    with on_current_device():
        return deepspeed.zero.Init(data_parallel_group=group, config_dict_or_path=config, mpu=mpu(mesh), dtype=dtype)


def gathered(parameters: Iterable[Any], modifies: bool = False) -> AbstractContextManager[None]:
    """Stage 3's parameters, whole for a while. Those that the caller or the engine has gathered stay so."""
    absent = [each for each in parameters if getattr(each, "ds_status", None) is ZeroParamStatus.NOT_AVAILABLE]
    return deepspeed.zero.GatheredParameters(absent, modifier_rank=0 if modifies else None)


def is_partitioned(tensor: Tensor) -> bool:
    return hasattr(tensor, "ds_tensor")


def whole(tensor: Tensor) -> Tensor:
    """A copy of its values. All ranks with the same model call this."""
    with gathered([tensor]):
        return tensor.detach().clone()


def overwrite(tensor: Any, values: Tensor) -> None:
    """Set the model's tensor, but not the optimizer's fp32 copy of it. Every rank gives all the values."""
    if is_partitioned(tensor):
        partition = tensor.ds_tensor.data
        start = dist.get_rank(tensor.ds_process_group) * len(partition)
        own = values.flatten()[start : start + len(partition)]
        partition[: len(own)] = own
    if not is_partitioned(tensor) or tensor.ds_status is ZeroParamStatus.AVAILABLE:
        tensor.data.copy_(values.view(tensor.shape))


def skip_bad_steps(engine: DeepSpeedEngine, mesh: Mesh) -> None:
    """Make stages 1-3 skip every step with a gradient that is not finite, and leave it to the loop to give up."""
    engine.optimizer.loss_scaler.raise_error_at_min_scale = False
    if engine.zero_cpu_offload():
        _check_offloaded_gradients(engine, has_copies=mesh.tp * mesh.ep > 1)
    else:
        _go_by_the_norm(engine, mesh)


def _go_by_the_norm(engine: DeepSpeedEngine, mesh: Mesh) -> None:
    """DeepSpeed reads the gradients once for overflow and again, copied to float64, for their norm, and it waits for
    the GPU several times. One norm on the host tells it both things.
    """
    optimizer, is_stage_3 = engine.optimizer, engine.zero_optimization_stage() == 3

    def norm() -> Tensor:
        pairs: list[tuple[Tensor, Tensor]] = []
        for index, parameters in enumerate(optimizer.fp16_groups if is_stage_3 else optimizer.params_in_partition):
            parts = [part for part in optimizer.averaged_gradients[index] if not getattr(part, "_zero_padding", False)]
            pairs += zip(parameters, parts, strict=False)
        return torch.tensor(gradient_norm(pairs, mesh.world), dtype=torch.float64, device="cpu")

    optimizer.check_overflow = lambda *_, **__: None
    if is_stage_3:
        optimizer._get_norm_groups = lambda: [norm()]
    else:
        optimizer.check_grad_overflow = True  # without it, bf16 applies a step whose norm is not finite
        optimizer.scaled_global_norm = norm


def _check_offloaded_gradients(engine: DeepSpeedEngine, has_copies: bool) -> None:
    optimizer = engine.optimizer
    # Outside fp16 they may go by the norm alone, which leaves out TP's copies of a parameter.
    if has_copies and engine.zero_optimization_stage() < 3:
        optimizer.check_grad_overflow = True
    elif has_copies:
        norms = optimizer._get_norm_groups
        optimizer._get_norm_groups = lambda: (
            [norm * torch.nan for norm in norms()] if optimizer.has_overflow() else norms()
        )


class Fragment(NamedTuple):
    """The stretch of a flattened parameter that this rank updates, and where it lies in a tensor of the optimizer's."""

    span: slice
    master: Tensor
    offset: int

    def within(self, tensor: Tensor) -> Tensor:
        """`tensor` is `master` or one of its moments."""
        return tensor.detach().view(-1).narrow(0, self.offset, self.span.stop - self.span.start)


class Partitions:
    """How an engine has spread the fp32 weights and the optimizer's state over the ranks with the same model."""

    def __init__(self, engine: DeepSpeedEngine, mesh: Mesh) -> None:
        self.stage: int = engine.zero_optimization_stage()
        self._engine = engine
        self._zero = engine.optimizer
        self._rank = mesh.replica_group.rank

    def masters(self) -> list[Tensor]:
        """The tensors that the torch optimizer updates."""
        if self.stage == 0:
            return [each for group in self._zero.param_groups for each in group["params"]]
        if self.stage == 3:
            return self._zero.fp32_partitioned_groups_flat
        return self._zero.single_partition_of_fp32_groups

    def weights(self) -> list[Tensor]:
        """What this rank holds of the model's weights between steps."""
        return [getattr(each, "ds_tensor", each) for each in self._engine.module.parameters()]

    def gradients(self) -> list[Tensor]:
        """What it holds of the batch's gradient before the step. Each stage keeps that elsewhere."""
        found = [each for weight in self._engine.module.parameters() for each in (weight.grad, fp32_sum(weight))]
        if self.stage == 3:
            found += self._zero.grad_partitions_flat_buffers.values()
        elif self.stage:
            found += [each for group in self._zero.all_grad_tensors.values() for each in group or ()]
        return [each for each in found if each is not None]

    def fragment(self, parameter: Any) -> Fragment | None:
        if self.stage == 0:
            return Fragment(slice(0, parameter.numel()), parameter, 0)
        if self.stage == 3:
            index, offset, size = self._zero.grad_position[self._zero.get_param_id(parameter)]
            start, stop = self._rank * size, min((self._rank + 1) * size, parameter.ds_numel)
            return Fragment(slice(start, stop), self.masters()[index], offset) if start < stop else None
        mapping = parameter._hp_mapping
        if mapping is None:
            return None
        start, size = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
        master = self.masters()[mapping.param_group_index]
        return Fragment(slice(start, start + size), master, mapping.hp_fragment_address.start)

    def publish(self) -> None:
        """Copy the fp32 weights into the model's, as a step does."""
        if self.stage == 3:
            self._zero._partition_all_parameters()
            for index in range(len(self.masters())):
                self._zero._reassign_or_swap_out_partitioned_parameters(index)
        elif self.stage:
            self._zero.update_lp_params()

    @property
    def loss_scale(self) -> float:
        return float(self._zero.loss_scaler.cur_scale) if self.stage else 1.0

    def scaler_state(self) -> dict[str, float] | None:
        """None unless the loss scale is dynamic."""
        if not self.stage or not self._zero.loss_scaler.dynamic:
            return None
        return {name: getattr(self._zero.loss_scaler, attribute) for name, attribute in _SCALER_STATE.items()}

    def load_scaler_state(self, state: dict[str, float] | None) -> None:
        if state and self.scaler_state():
            for name, attribute in _SCALER_STATE.items():
                setattr(self._zero.loss_scaler, attribute, state[name])

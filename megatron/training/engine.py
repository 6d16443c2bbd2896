"""The one adapter to DeepSpeed, which owns data parallelism, ZeRO, offload and loss scaling."""

import copy
import math
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import set_z3_leaf_modules
from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.config.run import OptimizerConfig
from megatron.errors import UsageError
from megatron.execution.compiled import require_compiler
from megatron.execution.heap import release_freed_memory
from megatron.kernels import backends
from megatron.model.transformer import ParallelTransformerLayer
from megatron.parallel import Mesh, launch
from megatron.parallel.experts import Experts
from megatron.parallel.slices import Reader
from megatron.training import memory, zero
from megatron.training.gradient_norm import gradient_norm
from megatron.training.model_tensors import ModelTensors, cast_own_parameters
from megatron.training.optimizer_state import OptimizerState
from megatron.training.optimizers import build_optimizer, check_optimizer, parameter_groups
from megatron.training.own_gradients import OwnGradients
from megatron.training.tied import TiedEmbeddings


class Update(NamedTuple):
    grad_norm: float  # before clipping
    skipped: bool  # because a gradient was not finite
    loss_scale: float


def check_supported(model_config: ModelConfig, config: OptimizerConfig) -> None:
    """Refuse what this machine cannot run."""
    if model_config.fp16 and not get_accelerator().is_fp16_supported():
        raise UsageError("DeepSpeed cannot train with --fp16 on this processor; use --bf16, or neither for fp32")
    if model_config.compile:
        require_compiler()
    check_optimizer(config)
    backends.require(
        model_config.attention_backend, launch.local_device(), model_config.params_dtype, model_config.kv_channels
    )


class Engine:
    """Call it and `backward` for each micro-batch, then `step` once."""

    def __init__(
        self, build: Callable[[], nn.Module], model_config: ModelConfig, config: OptimizerConfig, mesh: Mesh
    ) -> None:
        check_supported(model_config, config)
        self.mesh, self._clip = mesh, config.clip_grad
        dtype = model_config.params_dtype
        options = deepspeed_config(config, dtype, mesh)
        stage = options["zero_optimization"]["stage"]
        zero.connect()
        construction = zero.partitioned_construction(mesh, options, dtype) if stage == 3 else nullcontext()
        with torch.device(launch.local_device()), construction:
            self.model = build()
        if stage == 3 and model_config.compile:
            # A graph cannot hold the hooks that gather each module's weights, so a layer's are gathered at once.
            set_z3_leaf_modules(self.model, [ParallelTransformerLayer])
        cast_own_parameters(self.model, dtype)
        self._tied = TiedEmbeddings(self.model, mesh)
        self.tensors = ModelTensors(self.model, mesh)
        self.tensors.refuse_split()
        self.tensors.make_alike()
        self._own_gradients = OwnGradients(self.tensors, mesh)
        for parameter, layout in self.tensors.parameters():
            # DeepSpeed's gradient norm counts an unmarked parameter on the first rank of the first stage only.
            is_counted = layout.is_first_holder(mesh.tp_rank, mesh.ep_rank)
            parameter.tensor_model_parallel = is_counted  # type: ignore[attr-defined]
            if mesh.ep > 1 and parameter.requires_grad and not layout.is_expert:
                parameter.register_hook(self._sum_over_expert_ranks)

        for module in self.model.modules():
            if isinstance(module, Experts):
                module.is_known_to_engine = True

        self.optimizer = build_optimizer(parameter_groups(self.model, self.tensors.parameters()), config)
        options["zero_optimization"] = memory.zero_buffer_sizes(self.model) | options["zero_optimization"]
        self._engine = zero.initialize(self.model, self.optimizer, options, mesh)
        self.partitions = zero.Partitions(self._engine, mesh)
        release_freed_memory()  # of the weights as they were before DeepSpeed partitioned or flattened them
        # Taking the pages anew costs time in every step, so only a run that partitions to save memory does it.
        is_partitioned = stage > 0 and mesh.replica_group.size > 1
        is_on_cpu = launch.local_device().type == "cpu"
        self._releases_memory = is_partitioned and is_on_cpu and memory.is_large(self.model)
        saves_activations = model_config.ds_sequence_parallel_fpdt or model_config.recompute_granularity == "full"
        self._keeps_memory = is_on_cpu and not self._releases_memory and not saves_activations
        if self._keeps_memory:
            memory.keep_freed_memory()
        self.state = OptimizerState(self.tensors, self.optimizer, self.partitions, mesh)
        self._plain_norm = math.nan
        if stage == 0:
            self.optimizer.register_step_pre_hook(self._clip_or_skip)
        else:
            zero.skip_bad_steps(self._engine, mesh)
        self._tied.update_copy()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._engine(*args, **kwargs)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @property
    def loss_scale(self) -> float:
        return self.partitions.loss_scale

    @property
    def keeps_plain_gradients(self) -> bool:
        """Whether the batch's gradients so far are the parameters' `grad`, and nothing else."""
        return self.partitions.stage == 0

    def scaled(self, loss: Tensor) -> Tensor:
        """For a script that calls the result's own `backward`, and has divided by the number of micro-batches."""
        loss = loss / zero.extra_divisor(self.mesh)
        return loss if self.keeps_plain_gradients else self._engine.scale(loss)

    def load(self, readers: Mapping[str, Reader], kept: Collection[str] = ()) -> None:
        """Set the kinds of tensor that `readers` has. The tensors named in `kept` stay as they are."""
        self.state.load(readers, kept)
        self._tied.update_copy()

    def backward(self, loss: Tensor, micro_batches: int, is_last: bool = False) -> None:
        """A pipeline says which call is this rank's last before the step."""
        if is_last:
            self._tied.before_last_backward()
        self._engine.backward(loss / (micro_batches * zero.extra_divisor(self.mesh)), scale_wrt_gas=False)

    def _sum_over_expert_ranks(self, grad: Tensor) -> Tensor:
        """To DeepSpeed they are model-parallel ranks, so it sums no gradient over them. An expert's needs no sum."""
        return self.mesh.ep_group.all_reduce(grad.float()).to(grad.dtype)

    def _backward_unscaled(self, loss: Tensor) -> None:
        self._engine.backward(loss / self.partitions.loss_scale, scale_wrt_gas=False)

    def step(self, learning_rate: float, weight_decay: float) -> Update:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
            group["weight_decay"] = weight_decay if group["decays"] else 0.0
        self._tied.send_gradient()
        self._own_gradients.before_step(self._backward_unscaled)
        if self._releases_memory:
            release_freed_memory()  # of the activations and the gathered weights
        self._engine.step()
        if not self._tied.is_frozen:
            self._tied.update_copy()
        self._own_gradients.after_step()
        if self.partitions.stage == 0:
            norm = self._plain_norm
        elif self._engine.was_step_applied():
            norm = float(self._engine.get_global_grad_norm())
        else:
            norm = math.inf
        is_skipped = not math.isfinite(norm)
        if not is_skipped:
            self.state.steps += 1
        return Update(norm, is_skipped, self.partitions.loss_scale)

    def close(self) -> None:
        self._engine.destroy()
        if self._keeps_memory:
            memory.stop_keeping_freed_memory()

    def _clip_or_skip(self, *hook_arguments: object) -> None:
        """At stage 0 DeepSpeed reports no norm and applies gradients that are not finite."""
        gradients = [(each, each.grad) for each in self.model.parameters() if each.grad is not None]
        self._plain_norm = gradient_norm(gradients, self.mesh.weights_group)
        if not math.isfinite(self._plain_norm):
            self.model.zero_grad(set_to_none=True)
        elif 0 < self._clip < self._plain_norm + 1e-6:
            for _, grad in gradients:
                grad.mul_(self._clip / (self._plain_norm + 1e-6))


def deepspeed_config(config: OptimizerConfig, dtype: torch.dtype, mesh: Mesh) -> dict[str, Any]:
    stage, is_half = config.zero_stage, dtype != torch.float32
    if stage == 0 and (is_half or config.cpu_optimizer):
        stage = 1  # in half precision, stage 0 takes an extra Adam step and gets the TP norm wrong

    options = copy.deepcopy(dict(config.deepspeed_options))
    # Summed in half precision, a step would depend on how its batch is cut into micro-batches.
    asks_for_half = options.get("data_types", {}).get("grad_accum_dtype", "fp32") != "fp32"
    fp32_gradients = is_half and (config.accumulate_allreduce_grads_in_fp32 or not asks_for_half)
    if not is_half:
        options.pop("data_types", None)  # as when `verify` repeats a half-precision run in fp32
    partitioning = {**options.get("zero_optimization", {}), "stage": stage}
    if config.cpu_optimizer:
        partitioning["offload_optimizer"] = {**partitioning.get("offload_optimizer", {}), "device": "cpu"}
    if stage < 2:
        partitioning["overlap_comm"] = False  # there is nothing to overlap: gradients are reduced in the step
    else:
        options.pop("prescale_gradients", None)  # it only orders a division, and these stages refuse it
    if stage == 3 and mesh.weights_group.size > 1:
        partitioning["sub_group_size"] = 2**62  # ranks with different numbers of sub-groups would hang
    if fp32_gradients:
        options |= {"data_types": {"grad_accum_dtype": "fp32"}, "communication_data_type": "fp32"}
    return options | {
        # The loop counts micro-batches itself, since their number may grow.
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": config.clip_grad if stage else 0.0,
        "zero_optimization": partitioning,
        "timers": {"throughput": {"enabled": False}},  # it waits for the GPU before every micro-batch
        # DeepSpeed's own optimizers would each be compiled first.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {
            **options.get("fp16", {}),
            "enabled": dtype == torch.float16,
            "loss_scale": config.loss_scale or 0,
            "initial_scale_power": round(math.log2(config.initial_loss_scale)),
            "min_loss_scale": int(config.min_loss_scale),
            "loss_scale_window": int(config.loss_scale_window),
            "hysteresis": config.hysteresis,
        },
    }

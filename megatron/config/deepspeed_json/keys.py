"""Every key of a DeepSpeed JSON that Lockstep knows, by its dotted name, and how it is treated."""

from collections.abc import Mapping
from typing import Any

ZERO = "zero_optimization."
OFFLOAD = ZERO + "offload_optimizer."
PARAMS = "optimizer.params."
ACCUMULATION_DTYPE = "data_types.grad_accum_dtype"
COMMUNICATION_DTYPE = "communication_data_type"

# DeepSpeed takes these with "stage3_" in front, or without.
_STAGE_3_NAMES = (
    "prefetch_bucket_size",
    "param_persistence_threshold",
    "model_persistence_threshold",
    "max_live_parameters",
    "max_reuse_distance",
    "gather_16bit_weights_on_model_save",
    "module_granularity_threshold",
    "use_all_reduce_for_fetch_params",
    "allgather_sequential",
)
ALIASES = {ZERO + name: f"{ZERO}stage3_{name}" for name in _STAGE_3_NAMES}

# Keys that say what a flag says: the flag's dest, and the key's type.
FLAG_KEYS: Mapping[str, tuple[str, type]] = {
    "train_batch_size": ("global_batch_size", int),
    "train_micro_batch_size_per_gpu": ("micro_batch_size", int),
    "gradient_clipping": ("clip_grad", float),
    "activation_checkpointing.cpu_checkpointing": ("checkpoint_in_cpu", bool),
    "fp16.enabled": ("fp16", bool),
    "fp16.loss_scale": ("loss_scale", float),
    "fp16.loss_scale_window": ("loss_scale_window", int),
    "fp16.hysteresis": ("hysteresis", int),
    "fp16.min_loss_scale": ("min_loss_scale", int),
    "bf16.enabled": ("bf16", bool),
    ZERO + "stage": ("zero_stage", int),
    ZERO + "cpu_offload": ("cpu_optimizer", bool),
    ZERO + "reduce_scatter": ("zero_reduce_scatter", bool),
    ZERO + "contiguous_gradients": ("zero_contigious_gradients", bool),
    ZERO + "reduce_bucket_size": ("zero_reduce_bucket_size", int),
    ZERO + "allgather_bucket_size": ("zero_allgather_bucket_size", int),
    PARAMS + "lr": ("lr", float),
    PARAMS + "eps": ("adam_eps", float),
    PARAMS + "weight_decay": ("weight_decay", float),
    PARAMS + "momentum": ("sgd_momentum", float),
}

# The flags among those that have no field. They only tune ZeRO, so DeepSpeed gets their values under these keys.
TUNING_FLAGS = (
    "zero_reduce_scatter",
    "zero_contigious_gradients",
    "zero_reduce_bucket_size",
    "zero_allgather_bucket_size",
)

# Keys that name one of a few things: the flag's dest, and its value for each of them.
CHOICE_KEYS: Mapping[str, tuple[str, Mapping[str, Any]]] = {
    "optimizer.type": ("optimizer", {"adam": "adam", "adamw": "adam", "sgd": "sgd"}),
    OFFLOAD + "device": ("cpu_optimizer", {"cpu": True, "none": False}),
    ACCUMULATION_DTYPE: ("accumulate_allreduce_grads_in_fp32", {"fp32": True, "bf16": False, "fp16": False}),
}

# Keys that only tune DeepSpeed, which gets them as they are.
PASSED_KEYS: Mapping[str, type] = {
    "steps_per_print": int,
    "wall_clock_breakdown": bool,
    "memory_breakdown": bool,
    "dump_state": bool,
    "prescale_gradients": bool,
    "fp16.consecutive_hysteresis": bool,
    ZERO + "overlap_comm": bool,
    ZERO + "allgather_partitions": bool,
    ZERO + "stage3_prefetch_bucket_size": int,
    ZERO + "stage3_param_persistence_threshold": int,
    ZERO + "stage3_model_persistence_threshold": int,
    ZERO + "stage3_max_live_parameters": int,
    ZERO + "stage3_max_reuse_distance": int,
    OFFLOAD + "pin_memory": bool,
}

# Keys and sections that cannot change results here.
NO_OP_KEYS = (
    # Lockstep owns the optimizer, the loop, the loader and the checkpoints.
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
    "optimizer.legacy_fusion",
    *(PARAMS + key for key in ("torch_adam", "set_grad_none", "foreach", "fused")),
    "managed_gradient_accumulation",
    "dataloader_drop_last",
    "checkpoint",
    ZERO + "elastic_checkpoint",
    ZERO + "load_from_fp32_weights",
    ZERO + "pipeline_loading_checkpoint",
    ZERO + "stage3_gather_16bit_weights_on_model_save",
    ZERO + "stage3_gather_fp16_weights_on_model_save",
    # DeepSpeed's reports and checks. The log line has the TFLOPs.
    "flops_profiler",
    "comms_logger",
    "timers",
    "log_level",
    "vocabulary_size",
    ZERO + "log_trace_cache_warnings",
    ZERO + "enable_sanity_checks",
    ZERO + "ignore_unused_parameters",
    # DeepSpeed's own recomputation, pipeline and experts, which do not run.
    "activation_checkpointing.partition_activations",
    "activation_checkpointing.contiguous_memory_optimization",
    "activation_checkpointing.number_checkpoints",
    "activation_checkpointing.synchronize_checkpoint_boundary",
    "activation_checkpointing.profile",
    "pipeline",
    "use_data_before_expert_parallelism",
    # The model's inputs are ids and masks, and bf16 has no loss scale.
    "fp16.auto_cast",
    *("bf16." + key for key in ("auto_cast", "loss_scale", "initial_scale_power", "loss_scale_window")),
    *("bf16." + key for key in ("hysteresis", "consecutive_hysteresis", "min_loss_scale")),
    # Where tensors lie, and when and in what pieces they travel.
    "bf16.immediate_grad_update",
    "disable_allgather",
    "disable_python_gc",
    ZERO + "sub_group_size",
    ZERO + "use_multi_rank_bucket_allreduce",
    ZERO + "retain_gpu_grad_partition_until_step",
    ZERO + "memory_efficient_linear",
    ZERO + "override_module_apply",
    ZERO + "parameter_alignment",
    ZERO + "leaf_module",
    ZERO + "stage3_module_granularity_threshold",
    ZERO + "stage3_use_all_reduce_for_fetch_params",
    ZERO + "stage3_allgather_sequential",
    # With it, DeepSpeed reports wrong places for the parameters in its partitions, which would scramble checkpoints.
    ZERO + "round_robin_gradients",
    # Partial and NVMe offload, and settings of features that are refused.
    "aio",
    *(OFFLOAD + key for key in ("ratio", "nvme_path", "buffer_count", "pipeline_read", "pipeline_write", "fast_init")),
    OFFLOAD + "cpuadam_cores_perc",
    ZERO + "cpu_offload_use_pin_memory",
    ZERO + "save_muon_momentum_buffer_in_memory",
)

# Keys of features that are not built, and the one value that leaves each of them off.
NEUTRAL_VALUES: Mapping[str, Any] = {
    "gradient_predivide_factor": 1,
    "gradient_allreduce_op": "mean",
    "sparse_gradients": False,
    "graph_harvesting": False,
    "seq_parallel_communication_data_type": "fp32",
    "fp16.fp16_master_weights_and_grads": False,
    "bf16.check_grad_overflow": True,
    "bf16.bf16_master_weights_and_grads": False,
    "bf16.bf16_optimizer_states": False,
    PARAMS + "adam_w_mode": True,
    PARAMS + "bias_correction": True,
    PARAMS + "fp32_optimizer_states": True,
    PARAMS + "amsgrad": False,
    PARAMS + "nesterov": False,
    PARAMS + "dampening": 0,
    ZERO + "compute_grad_norm": True,
    ZERO + "legacy_stage1": False,
    ZERO + "cpu_offload_param": False,
    ZERO + "cpu_offload_params": False,
    ZERO + "mics_shard_size": -1,
    ZERO + "mics_hierarchical_params_gather": False,
    ZERO + "zero_hpz_partition_size": 1,
    ZERO + "zero_quantized_weights": False,
    ZERO + "zero_quantized_nontrainable_weights": False,
    ZERO + "zero_quantized_gradients": False,
    OFFLOAD + "super_offload": False,
}

KNOWN_KEYS = (
    *FLAG_KEYS,
    *CHOICE_KEYS,
    *PASSED_KEYS,
    *NO_OP_KEYS,
    *NEUTRAL_VALUES,
    COMMUNICATION_DTYPE,
    "gradient_accumulation_steps",
    "fp16.initial_scale_power",
    PARAMS + "betas",
    "scheduler",
    "curriculum_learning",
)


def _sections_of(key: str) -> list[str]:
    """`a.b.c` lies in the sections `a` and `a.b`."""
    parts = key.split(".")
    return [".".join(parts[:depth]) for depth in range(1, len(parts))]


SECTIONS = {section for key in KNOWN_KEYS for section in _sections_of(key)} | {"bfloat16"}
SECTIONS_OF_PARTS = ("data_efficiency", "compression_training")  # these do nothing while all their parts are off
# Sections that are off unless the named entry turns them on.
SWITCHES = {
    **dict.fromkeys(("tensorboard", "wandb", "csv_monitor", "comet", "autotuning", "elasticity"), "enabled"),
    **dict.fromkeys(("amp", "torch_autocast", "hybrid_engine"), "enabled"),
    **dict.fromkeys(("curriculum_learning", "progressive_layer_drop"), "enabled"),
    ZERO + "offload_param": "device",
}
WAYS_OUT = {
    "data_efficiency": "remove it; the section curriculum_learning shortens the samples",
    "tensorboard": "remove it, and use --tensorboard-dir",
    "wandb": "remove it, and use --wandb-project",
    "compile": "remove it, and use --compile",
    "tensor_parallel": "remove it, and use --tensor-model-parallel-size",
    PARAMS + "max_grad_norm": "remove it, and use gradient_clipping",
    ZERO + "offload_param": 'set its device to "none"; offload_optimizer is built',
}


def usual_name(key: str) -> str:
    """The spelling that the tables use, for a key that DeepSpeed takes in two."""
    if key.startswith("bfloat16."):
        return "bf16." + key.removeprefix("bfloat16.")
    return ALIASES.get(key, key)

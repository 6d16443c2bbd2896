"""What a training run is. Fields are named as Megatron-DeepSpeed names its parsed flags."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from megatron.config import ModelConfig


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    world_size: int = 1
    tensor_model_parallel_size: int = 1
    ds_sequence_parallel_size: int = 1
    distributed_backend: str | None = None  # None: NCCL where there is CUDA, else gloo
    distributed_timeout_minutes: float = 10

    @property
    def data_parallel_size(self) -> int:
        return self.world_size // (self.tensor_model_parallel_size * self.ds_sequence_parallel_size)


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig:
    tokenizer_type: str
    vocab_file: str | None = None
    merge_file: str | None = None
    tokenizer_model: str | None = None
    vocab_size: int | None = None
    vocab_extra_ids: int = 0
    trust_remote_code: bool = False


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    seq_length: int
    data_path: tuple[str, ...] = ()
    split: str = "969, 30, 1"
    train_data_path: tuple[str, ...] = ()
    valid_data_path: tuple[str, ...] = ()
    test_data_path: tuple[str, ...] = ()
    data_cache_path: str | None = None
    dataloader_type: str = "single"
    data_sharding: bool = True
    num_workers: int = 2
    reset_position_ids: bool = False
    reset_attention_mask: bool = False
    eod_mask_loss: bool = False


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    optimizer: str = "adam"
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_eps: float = 1e-8
    sgd_momentum: float = 0.9
    clip_grad: float = 1.0

    loss_scale: float | None = None  # None: dynamic
    initial_loss_scale: float = 2**32
    min_loss_scale: float = 1.0
    loss_scale_window: int = 1000
    hysteresis: int = 2
    accumulate_allreduce_grads_in_fp32: bool = False

    zero_stage: int = 0
    cpu_optimizer: bool = False
    # What is left of the DeepSpeed JSON once the fields above have been taken from it. DeepSpeed gets it as it is.
    deepspeed_options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig:
    """The run's length, its batch size, and its learning rate and weight decay over time."""

    micro_batch_size: int
    global_batch_size: int
    rampup_batch_size: tuple[int, int, int] | None = None
    train_iters: int | None = None
    train_samples: int | None = None
    train_tokens: int | None = None

    lr: float
    min_lr: float = 0.0
    lr_decay_style: str = "linear"
    lr_decay_iters: int | None = None
    lr_decay_samples: int | None = None
    lr_decay_tokens: int | None = None
    lr_warmup_fraction: float | None = None
    lr_warmup_iters: int = 0
    lr_warmup_samples: int = 0
    lr_warmup_tokens: int | None = None
    weight_decay: float = 0.01
    start_weight_decay: float | None = None
    end_weight_decay: float | None = None
    weight_decay_incr_style: str = "constant"
    override_opt_param_scheduler: bool = False
    use_checkpoint_opt_param_scheduler: bool = False


@dataclass(frozen=True, kw_only=True)
class LoopConfig:
    seed: int = 1234
    eval_iters: int = 100
    eval_interval: int = 1000
    skip_train: bool = False
    exit_interval: int | None = None
    exit_duration_in_mins: float | None = None
    exit_signal_handler: bool = False
    kill_switch_file: str | None = None


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    save: str | None = None
    save_interval: int | None = None
    no_save_optim: bool = False
    no_save_rng: bool = False
    load: str | None = None
    load_tag: str | None = None
    no_load_optim: bool = False
    no_load_rng: bool = False
    no_load_lr_state: bool = False
    finetune: bool = False
    exit_on_missing_checkpoint: bool = False


@dataclass(frozen=True, kw_only=True)
class LoggingConfig:
    log_interval: int = 100
    log_params_norm: bool = False
    tensorboard_dir: str | None = None
    tensorboard_log_interval: int = 1
    tensorboard_queue_size: int = 1000
    log_timers_to_tensorboard: bool = False
    log_batch_size_to_tensorboard: bool = False
    log_learning_rate_to_tensorboard: bool = True
    log_loss_scale_to_tensorboard: bool = True
    log_validation_ppl_to_tensorboard: bool = False
    log_optimizer_states_to_tensorboard: bool = False
    log_memory_to_tensorboard: bool = False
    log_world_size_to_tensorboard: bool = False


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    model: ModelConfig  # its vocab_size is None: the tokenizer decides it
    parallel: ParallelConfig
    tokenizer: TokenizerConfig
    data: DataConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    loop: LoopConfig
    checkpoint: CheckpointConfig
    logging: LoggingConfig

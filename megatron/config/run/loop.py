"""What the loop does between updates: validation, stopping, checkpoints and logs."""

from dataclasses import dataclass
from typing import Annotated

from megatron.config.rules import Config, NotNegative, Positive, Rule, flag, one_of
from megatron.errors import UsageError

# The orders in which releases of Megatron-DeepSpeed stored the fused QKV matrix.
QKV_LAYOUTS = ("interleaved", "concatenated", "by-channel")


@dataclass(frozen=True, kw_only=True)
class LoopConfig(Config):
    seed: Annotated[int, Rule(f"from 0 to {2**32 - 1}", lambda seed: 0 <= seed < 2**32)] = 1234
    eval_iters: NotNegative[int] = 100
    eval_interval: Positive[int] = 1000
    skip_train: bool = False
    exit_interval: Positive[int | None] = None
    exit_duration_in_mins: Positive[float | None] = None
    exit_signal_handler: bool = False
    kill_switch_file: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.skip_train and not self.eval_iters:
            raise UsageError("--skip-train with --eval-iters 0 leaves nothing to do; remove one")


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig(Config):
    save: str | None = None
    save_interval: Positive[int | None] = None
    keep_checkpoints: Positive[int | None] = None
    async_save: bool = False
    no_save_optim: bool = False
    no_save_rng: bool = False
    load: str | None = None
    load_tag: str | None = None
    no_load_optim: bool = False
    no_load_rng: bool = False
    no_load_lr_state: bool = False
    finetune: bool = False
    qkv_layout: Annotated[str | None, one_of(*QKV_LAYOUTS)] = None
    exit_on_missing_checkpoint: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.finetune and not self.load:
            raise UsageError("--finetune has no weights to start from; add --load FOLDER, or remove it")
        for name in ("load_tag", "qkv_layout", "exit_on_missing_checkpoint"):
            if getattr(self, name) and not self.load:
                raise UsageError(f"{flag(name)} needs --load FOLDER; add that, or remove it")


@dataclass(frozen=True, kw_only=True)
class LoggingConfig(Config):
    log_interval: Positive[int] = 100
    log_params_norm: bool = False
    tensorboard_dir: str | None = None
    tensorboard_log_interval: Positive[int] = 1
    tensorboard_queue_size: Positive[int] = 1000
    log_timers_to_tensorboard: bool = False
    log_batch_size_to_tensorboard: bool = False
    log_learning_rate_to_tensorboard: bool = True
    log_loss_scale_to_tensorboard: bool = True
    log_validation_ppl_to_tensorboard: bool = False
    log_optimizer_states_to_tensorboard: bool = False
    log_memory_to_tensorboard: bool = False
    log_world_size_to_tensorboard: bool = False
    timing_log_level: Annotated[int, one_of(0, 1, 2)] = 0
    timing_log_option: Annotated[str, one_of("max", "minmax", "all")] = "minmax"
    wandb_project: str = ""
    wandb_exp_name: str = ""
    wandb_save_dir: str = ""

    @property
    def uses_wandb(self) -> bool:
        return bool(self.wandb_project or self.wandb_exp_name)

    @property
    def writes_scalars(self) -> bool:
        """Whether scalars go to TensorBoard or to Weights & Biases."""
        return bool(self.tensorboard_dir) or self.uses_wandb

"""What a training run is. Fields are named as Megatron-DeepSpeed names its parsed flags."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from megatron.config.model import ModelConfig
from megatron.config.rules import flag
from megatron.errors import UsageError


def _require(config: object, names: str, test: Callable[[Any], bool], wanted: str) -> None:
    """Checks each of the named fields that has a value."""
    for name in names.split():
        value = getattr(config, name)
        if value is not None and not test(value):
            raise UsageError(f"{flag(name)} must be {wanted}, not {value}")


def _positive(config: object, names: str) -> None:
    _require(config, names, lambda value: 0 < value < math.inf, "positive")


def _not_negative(config: object, names: str) -> None:
    _require(config, names, lambda value: 0 <= value < math.inf, "0 or more")


def _fraction(config: object, names: str) -> None:
    _require(config, names, lambda value: 0 <= value < 1, "at least 0 and below 1")


def _one_of(config: object, name: str, *choices: object) -> None:
    _require(config, name, lambda value: value in choices, f"one of {', '.join(map(str, choices))}")


def _given(config: object, names: str) -> list[str]:
    """Those of the named fields that are set, as they are typed."""
    return [f"{flag(name)} {getattr(config, name)}" for name in names.split() if getattr(config, name)]


def _multiples_near(value: int, unit: int) -> str:
    below = value // unit * unit
    return f"{below} or {below + unit}" if below else str(unit)


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    world_size: int = 1
    tensor_model_parallel_size: int = 1
    ds_sequence_parallel_size: int = 1
    pipeline_model_parallel_size: int = 1
    num_layers_per_virtual_pipeline_stage: int | None = None
    distributed_backend: str | None = None  # None: NCCL if each rank has a GPU of its own, else gloo
    distributed_timeout_minutes: float = 10

    def __post_init__(self) -> None:
        _positive(self, "world_size tensor_model_parallel_size ds_sequence_parallel_size distributed_timeout_minutes")
        _positive(self, "pipeline_model_parallel_size num_layers_per_virtual_pipeline_stage")
        _one_of(self, "distributed_backend", "nccl", "gloo")
        if self.world_size % self.ranks_per_replica:
            raise UsageError(
                f"the world size {self.world_size} is not a multiple of {self.describe_replica()}; start "
                f"{_multiples_near(self.world_size, self.ranks_per_replica)} processes with torchrun or deepspeed, "
                "or lower those sizes"
            )

    @property
    def ranks_per_stage(self) -> int:
        return self.tensor_model_parallel_size * self.ds_sequence_parallel_size

    @property
    def ranks_per_replica(self) -> int:
        return self.ranks_per_stage * self.pipeline_model_parallel_size

    def describe_stage(self) -> str:
        return " x ".join(_given(self, "tensor_model_parallel_size ds_sequence_parallel_size"))

    def describe_replica(self) -> str:
        stages = self.pipeline_model_parallel_size
        return self.describe_stage() + f" x --pipeline-model-parallel-size {stages}" * (stages > 1)

    def stages_per_rank(self, num_layers: int) -> int:
        """Layers that are left over lengthen the first stages."""
        ranks, length = self.pipeline_model_parallel_size, self.num_layers_per_virtual_pipeline_stage
        return max(1, num_layers // (ranks * length)) if length and ranks > 1 else 1

    @property
    def data_parallel_size(self) -> int:
        return self.world_size // self.ranks_per_replica


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig:
    tokenizer_type: str
    vocab_file: str | None = None
    merge_file: str | None = None
    tokenizer_model: str | None = None
    vocab_size: int | None = None
    vocab_extra_ids: int = 0
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        _positive(self, "vocab_size")
        _not_negative(self, "vocab_extra_ids")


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
    calculate_per_token_loss: bool = False

    def __post_init__(self) -> None:
        _positive(self, "seq_length")
        _not_negative(self, "num_workers")
        _one_of(self, "dataloader_type", "single", "cyclic")


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    optimizer: str = "adam"
    optimizer_backend: str = "torch"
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

    def __post_init__(self) -> None:
        _one_of(self, "optimizer", "adam", "sgd")
        _one_of(self, "optimizer_backend", "torch", "apex")
        _one_of(self, "zero_stage", 0, 1, 2, 3)
        _fraction(self, "adam_beta1 adam_beta2 sgd_momentum")
        _not_negative(self, "adam_eps clip_grad")
        _positive(self, "loss_scale initial_loss_scale min_loss_scale loss_scale_window hysteresis")
        _require(self, "loss_scale_window", lambda value: value == int(value), "a whole number")
        object.__setattr__(self, "loss_scale_window", int(self.loss_scale_window))
        if self.cpu_optimizer and not self.zero_stage:
            raise UsageError("--cpu-optimizer needs ZeRO, but --zero-stage 0 turns it off; use stage 1, 2 or 3")
        if self.zero_stage >= 2 and self.deepspeed_options.get("prescale_gradients"):
            raise UsageError(
                f"prescale_gradients true does not work with ZeRO stage {self.zero_stage}; set it to false"
            )

    def check_dynamic_loss_scale(self) -> None:
        """DeepSpeed takes the initial scale as an exponent, and the minimum as an integer."""
        initial, least = self.initial_loss_scale, self.min_loss_scale
        power = max(0, math.floor(math.log2(initial)))
        if initial != 2**power:
            raise UsageError(f"--initial-loss-scale {initial} is not a power of two; use {2**power} or {2 * 2**power}")
        if least != int(least):
            raise UsageError(f"--min-loss-scale {least} is not a whole number; use {math.ceil(least)}")
        if least > initial:
            raise UsageError(f"--min-loss-scale {least} is above --initial-loss-scale {initial}; lower it")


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

    def __post_init__(self) -> None:
        _positive(self, "micro_batch_size global_batch_size train_iters train_samples train_tokens")
        _positive(self, "lr_decay_iters lr_decay_samples lr_decay_tokens")
        _not_negative(self, "lr min_lr lr_warmup_iters lr_warmup_samples lr_warmup_tokens")
        _not_negative(self, "weight_decay start_weight_decay end_weight_decay")
        _fraction(self, "lr_warmup_fraction")
        _one_of(self, "lr_decay_style", "constant", "linear", "cosine", "inverse-square-root")
        _one_of(self, "weight_decay_incr_style", "constant", "linear", "cosine")
        if self.min_lr > self.lr:
            raise UsageError(f"--min-lr {self.min_lr} is above --lr {self.lr}; lower it")
        if self.override_opt_param_scheduler and self.use_checkpoint_opt_param_scheduler:
            raise UsageError(
                "--override-opt_param-scheduler and --use-checkpoint-opt_param-scheduler exclude each other; keep one"
            )
        self._check_rampup()
        self._check_units()
        self._check_weight_decay()

    def _check_rampup(self) -> None:
        if self.rampup_batch_size is None:
            return
        if len(self.rampup_batch_size) != 3 or min(self.rampup_batch_size) < 1:
            raise UsageError(f"{self._rampup} must be three positive numbers: START STEP SAMPLES")
        start, step, _ = self.rampup_batch_size
        if start > self.global_batch_size or (self.global_batch_size - start) % step:
            raise UsageError(
                f"{self._rampup} cannot reach --global-batch-size {self.global_batch_size} from {start} in steps of "
                f"{step}; change the start or the step"
            )

    @property
    def _rampup(self) -> str:
        return " ".join(["--rampup-batch-size", *map(str, self.rampup_batch_size or ())])

    def _check_units(self) -> None:
        if not _given(self, "train_iters train_samples train_tokens"):
            raise UsageError("the run has no length; give --train-iters, --train-samples or --train-tokens")
        for what, names in (
            ("the run's length", "train_iters train_samples"),
            ("the end of the decay", "lr_decay_iters lr_decay_samples lr_decay_tokens"),
            ("the warm-up", "lr_warmup_fraction lr_warmup_iters lr_warmup_samples lr_warmup_tokens"),
        ):
            if len(given := _given(self, names)) > 1:
                raise UsageError(f"{' and '.join(given)} each set {what}; keep one")
        by_iterations = _given(self, "train_iters lr_decay_iters lr_warmup_iters")
        by_samples = _given(self, "train_samples lr_decay_samples lr_warmup_samples")
        by_samples += [self._rampup] if self.rampup_batch_size else []
        if by_iterations and by_samples:
            raise UsageError(
                f"{by_iterations[0]} counts iterations but {by_samples[0]} counts samples; use one unit "
                f"(an iteration at the full batch is {self.global_batch_size} samples)"
            )
        first_batch = self.rampup_batch_size[0] if self.rampup_batch_size else self.global_batch_size
        if self.train_samples and self.train_samples < first_batch:
            raise UsageError(f"--train-samples {self.train_samples} is less than one batch; use {first_batch} or more")

    def _check_weight_decay(self) -> None:
        start, end, style = self.start_weight_decay, self.end_weight_decay, self.weight_decay_incr_style
        if style == "constant":
            if start is not None or end is not None:
                raise UsageError(
                    "--start-weight-decay and --end-weight-decay need --weight-decay-incr-style linear or cosine; "
                    "add that, or use --weight-decay"
                )
        elif start is None or end is None:
            raise UsageError(f"--weight-decay-incr-style {style} needs --start-weight-decay and --end-weight-decay")
        elif start > end:
            raise UsageError(f"--start-weight-decay {start} is above --end-weight-decay {end}; it can only rise")

    def check_fit(self, seq_length: int, data_parallel_size: int) -> None:
        """The checks that need numbers from the other configs."""
        self._check_batches(data_parallel_size)
        self._check_warmup(seq_length)

    def _check_batches(self, data_parallel_size: int) -> None:
        sizes = {f"--global-batch-size {self.global_batch_size}": self.global_batch_size}
        if self.rampup_batch_size and self.rampup_batch_size[0] < self.global_batch_size:
            start, step, _ = self.rampup_batch_size
            sizes |= {f"--rampup-batch-size's start {start}": start, f"--rampup-batch-size's step {step}": step}
        unit = self.micro_batch_size * data_parallel_size
        for what, size in sizes.items():
            if size % unit:
                raise UsageError(
                    f"{what} is not a multiple of --micro-batch-size {self.micro_batch_size} x {data_parallel_size} "
                    f"data-parallel ranks; use {_multiples_near(size, unit)}"
                )

    def _check_warmup(self, seq_length: int) -> None:
        # A warm-up in tokens does not shorten a decay in samples, so it may be of any length.
        if self.lr_decay_style == "constant" or (self.lr_warmup_tokens and not self.lr_decay_tokens):
            return
        unit_tokens = {"iters": self.global_batch_size * seq_length, "samples": seq_length, "tokens": 1}

        def tokens(stem: str) -> dict[str, int]:
            counts = {unit: getattr(self, f"{stem}_{unit}") for unit in unit_tokens}
            return {
                f"{flag(stem)}-{unit} {count}": count * unit_tokens[unit] for unit, count in counts.items() if count
            }

        decay, decay_tokens = next(iter((tokens("lr_decay") or tokens("train")).items()))
        for warmup, warmup_tokens in tokens("lr_warmup").items():
            if warmup_tokens >= decay_tokens:
                raise UsageError(f"{warmup} leaves no room for a decay that ends at {decay}; shorten the warm-up")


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

    def __post_init__(self) -> None:
        _require(self, "seed", lambda seed: 0 <= seed < 2**32, f"from 0 to {2**32 - 1}")
        _not_negative(self, "eval_iters")
        _positive(self, "eval_interval exit_interval exit_duration_in_mins")
        if self.skip_train and not self.eval_iters:
            raise UsageError("--skip-train with --eval-iters 0 leaves nothing to do; remove one")


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    save: str | None = None
    save_interval: int | None = None
    keep_checkpoints: int | None = None
    async_save: bool = False
    no_save_optim: bool = False
    no_save_rng: bool = False
    load: str | None = None
    load_tag: str | None = None
    no_load_optim: bool = False
    no_load_rng: bool = False
    no_load_lr_state: bool = False
    finetune: bool = False
    qkv_layout: str | None = None
    exit_on_missing_checkpoint: bool = False

    def __post_init__(self) -> None:
        _positive(self, "save_interval keep_checkpoints")
        if self.finetune and not self.load:
            raise UsageError("--finetune has no weights to start from; add --load FOLDER, or remove it")
        for name in ("load_tag", "qkv_layout", "exit_on_missing_checkpoint"):
            if getattr(self, name) and not self.load:
                raise UsageError(f"{flag(name)} needs --load FOLDER; add that, or remove it")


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
    timing_log_level: int = 0
    timing_log_option: str = "minmax"
    wandb_project: str = ""
    wandb_exp_name: str = ""
    wandb_save_dir: str = ""

    @property
    def uses_wandb(self) -> bool:
        return bool(self.wandb_project or self.wandb_exp_name)

    @property
    def draws(self) -> bool:
        return bool(self.tensorboard_dir) or self.uses_wandb

    def __post_init__(self) -> None:
        _one_of(self, "timing_log_level", 0, 1, 2)
        _one_of(self, "timing_log_option", "max", "minmax", "all")
        _positive(self, "log_interval tensorboard_log_interval tensorboard_queue_size")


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

    def __post_init__(self) -> None:
        model, seq_length = self.model, self.data.seq_length
        if self.parallel.pipeline_model_parallel_size > model.num_layers:
            raise UsageError(
                f"--pipeline-model-parallel-size {self.parallel.pipeline_model_parallel_size} is more than "
                f"--num-layers {model.num_layers}; each stage needs a layer, so lower it"
            )
        if self.parallel.ranks_per_stage > model.num_attention_heads:
            raise UsageError(
                f"{self.parallel.describe_stage()} is {self.parallel.ranks_per_stage} ranks, more than "
                f"--num-attention-heads {model.num_attention_heads}; each rank needs a head, so lower those sizes"
            )
        if model.max_position_embeddings and seq_length > model.max_position_embeddings:
            raise UsageError(
                f"--seq-length {seq_length} is above --max-position-embeddings {model.max_position_embeddings}; "
                "shorten the first or raise the second"
            )
        self.schedule.check_fit(seq_length, self.parallel.data_parallel_size)
        if model.fp16 and self.optimizer.loss_scale is None:
            self.optimizer.check_dynamic_loss_scale()

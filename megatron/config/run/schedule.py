"""The run's length, its batch size, and its learning rate and weight decay over time."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

from megatron.config.rules import Config, Fraction, NotNegative, Positive, flag, multiples_near, one_of
from megatron.config.run.curriculum import Curriculum
from megatron.config.run.deepspeed_scheduler import DeepSpeedScheduler
from megatron.errors import UsageError


class _Length(NamedTuple):
    spelling: str  # as it was typed
    tokens: int


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig(Config):
    micro_batch_size: Positive[int]
    global_batch_size: Positive[int]
    rampup_batch_size: tuple[int, int, int] | None = None
    train_iters: Positive[int | None] = None
    train_samples: Positive[int | None] = None
    train_tokens: Positive[int | None] = None

    lr: NotNegative[float]
    min_lr: NotNegative[float] = 0.0
    lr_decay_style: Annotated[str, one_of("constant", "linear", "cosine", "inverse-square-root")] = "linear"
    lr_decay_iters: Positive[int | None] = None
    lr_decay_samples: Positive[int | None] = None
    lr_decay_tokens: Positive[int | None] = None
    lr_warmup_fraction: Fraction[float | None] = None
    lr_warmup_iters: NotNegative[int] = 0
    lr_warmup_samples: NotNegative[int] = 0
    lr_warmup_tokens: NotNegative[int | None] = None
    weight_decay: NotNegative[float] = 0.01
    start_weight_decay: NotNegative[float | None] = None
    end_weight_decay: NotNegative[float | None] = None
    weight_decay_incr_style: Annotated[str, one_of("constant", "linear", "cosine")] = "constant"
    override_opt_param_scheduler: bool = False
    use_checkpoint_opt_param_scheduler: bool = False

    # From the DeepSpeed JSON. The scheduler takes the place of the warm-up and decay above.
    deepspeed_scheduler: DeepSpeedScheduler | None = None
    deepspeed_curriculum: Curriculum | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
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
            raise UsageError(f"{self._rampup_flag} must be three positive numbers: START STEP SAMPLES")
        start, step, _ = self.rampup_batch_size
        if start > self.global_batch_size or (self.global_batch_size - start) % step:
            raise UsageError(
                f"{self._rampup_flag} cannot reach --global-batch-size {self.global_batch_size} from {start} "
                f"in steps of {step}; change the start or the step"
            )

    @property
    def _rampup_flag(self) -> str:
        return " ".join(["--rampup-batch-size", *map(str, self.rampup_batch_size or ())])

    def _check_units(self) -> None:
        if not self.as_flags("train_iters", "train_samples", "train_tokens"):
            raise UsageError("the run has no length; give --train-iters, --train-samples or --train-tokens")
        for what, names in (
            ("the run's length", ("train_iters", "train_samples")),
            ("the end of the decay", ("lr_decay_iters", "lr_decay_samples", "lr_decay_tokens")),
            ("the warm-up", ("lr_warmup_fraction", "lr_warmup_iters", "lr_warmup_samples", "lr_warmup_tokens")),
        ):
            given = self.as_flags(*names)
            if len(given) > 1:
                raise UsageError(f"{' and '.join(given)} each set {what}; keep one")
        by_iterations = self.as_flags("train_iters", "lr_decay_iters", "lr_warmup_iters")
        by_samples = self.as_flags("train_samples", "lr_decay_samples", "lr_warmup_samples")
        if self.rampup_batch_size:
            by_samples.append(self._rampup_flag)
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

    def largest_batch(self, consumed_samples: int) -> int:
        return self.global_batch_size

    def check_fit(self, seq_length: int, data_parallel_size: int) -> None:
        """The checks that need numbers from the other configs."""
        self._check_batches(data_parallel_size)
        self._check_warmup(seq_length)
        if self.deepspeed_curriculum and (longest := self.deepspeed_curriculum.longest) > seq_length:
            raise UsageError(
                f"curriculum_learning rises to {longest} tokens, above --seq-length {seq_length}; "
                "lower its max_difficulty"
            )

    def _check_batches(self, data_parallel_size: int) -> None:
        sizes = {f"--global-batch-size {self.global_batch_size}": self.global_batch_size}
        if self.rampup_batch_size and self.rampup_batch_size[0] < self.global_batch_size:
            start, step, _ = self.rampup_batch_size
            sizes[f"--rampup-batch-size's start {start}"] = start
            sizes[f"--rampup-batch-size's step {step}"] = step
        unit = self.micro_batch_size * data_parallel_size
        for what, size in sizes.items():
            if size % unit:
                raise UsageError(
                    f"{what} is not a multiple of --micro-batch-size {self.micro_batch_size} x {data_parallel_size} "
                    f"data-parallel ranks; use {multiples_near(size, unit)}"
                )

    def _check_warmup(self, seq_length: int) -> None:
        if self.deepspeed_scheduler:
            return
        if self.deepspeed_curriculum:  # a warm-up in samples may then hold as few tokens as this makes
            seq_length = self.deepspeed_curriculum.length(1)
        # A warm-up in tokens does not shorten a decay in samples, so it may be of any length.
        if self.lr_decay_style == "constant" or (self.lr_warmup_tokens and not self.lr_decay_tokens):
            return
        decay = self._length("lr_decay", seq_length) or self._length("train", seq_length)
        warmup = self._length("lr_warmup", seq_length)
        if warmup and decay and warmup.tokens >= decay.tokens:
            raise UsageError(
                f"{warmup.spelling} leaves no room for a decay that ends at {decay.spelling}; shorten the warm-up"
            )

    def _length(self, stem: str, seq_length: int) -> _Length | None:
        """The first that is set of the fields `stem_iters`, `stem_samples` and `stem_tokens`."""
        tokens_per_unit = {"iters": self.global_batch_size * seq_length, "samples": seq_length, "tokens": 1}
        for unit, tokens in tokens_per_unit.items():
            name = f"{stem}_{unit}"
            if count := getattr(self, name):
                return _Length(f"{flag(name)} {count}", count * tokens)
        return None

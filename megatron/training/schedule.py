"""A run's length, and its batch size, learning rate and weight decay over time, as Megatron-DeepSpeed computes them."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from megatron.config.run import ScheduleConfig
from megatron.config.run.deepspeed_scheduler import DeepSpeedScheduler
from megatron.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class _Curves:
    """The two curves. Checkpoints hold these fields by name. A length that has no effect is None."""

    lr: float
    min_lr: float
    lr_decay_style: str
    lr_warmup_samples: float
    lr_warmup_tokens: int | None
    lr_decay_samples: int | None
    lr_decay_tokens: int | None
    start_weight_decay: float
    end_weight_decay: float
    weight_decay_incr_style: str
    weight_decay_incr_samples: int | None
    deepspeed_scheduler: Mapping[str, Any] | None = None  # its fields. It takes the place of the warm-up and decay


def _curves(config: ScheduleConfig, train_samples: int, train_iters: int) -> _Curves:
    batch = config.global_batch_size
    decay_samples = config.lr_decay_samples or (config.lr_decay_iters or 0) * batch or train_samples
    warmup_samples = config.lr_warmup_samples or config.lr_warmup_iters * batch
    scheduler = config.deepspeed_scheduler
    decays = config.lr_decay_style != "constant" and not scheduler
    start, end = config.start_weight_decay, config.end_weight_decay
    return _Curves(
        lr=config.lr,
        min_lr=config.min_lr,
        lr_decay_style=scheduler.type if scheduler else config.lr_decay_style,
        lr_warmup_samples=warmup_samples or (config.lr_warmup_fraction or 0) * decay_samples,
        lr_warmup_tokens=config.lr_warmup_tokens,
        lr_decay_samples=decay_samples if decays and not config.lr_decay_tokens else None,
        lr_decay_tokens=config.lr_decay_tokens if decays else None,
        start_weight_decay=config.weight_decay if start is None else start,
        end_weight_decay=config.weight_decay if end is None else end,
        weight_decay_incr_style=config.weight_decay_incr_style,
        weight_decay_incr_samples=None if config.weight_decay_incr_style == "constant" else train_samples,
        deepspeed_scheduler=asdict(scheduler.for_run(train_iters)) if scheduler else None,
    )


def _divide_up(total: int, size: int) -> int:
    return (total + size - 1) // size


def _falling(style: str, progress: float) -> float:
    """From 1 to 0 as the progress goes from 0 to 1."""
    return 1 - progress if style == "linear" else 0.5 * (math.cos(math.pi * progress) + 1)


class Schedule:
    """`train_iters` is the run's length, and `train_samples` is what it asks of the training set."""

    def __init__(self, config: ScheduleConfig, seq_length: int, data_parallel_size: int) -> None:
        config.check_fit(seq_length, data_parallel_size)
        self._config, self._seq_length = config, seq_length
        if config.train_iters:
            self.train_iters = config.train_iters
            self.train_samples = config.train_iters * config.global_batch_size
        elif config.train_samples:
            self.train_samples = config.train_samples
            self.train_iters, consumed = self._reach(config.train_samples)
            if consumed > config.train_samples:
                self.train_iters -= 1  # a last batch that does not fit is dropped
        else:
            self.train_iters, self.train_samples = self._reach_tokens(config.train_tokens or 0)
        self._curves = _curves(config, self.train_samples, self.train_iters)
        self._updates = 0
        self._samples = 0
        self._tokens = 0
        self._first_token = 0  # how many the run had consumed when this schedule began
        self._warmup_end_tokens = 0  # where a decay in tokens starts after a warm-up in samples

    def _reach_tokens(self, tokens: int) -> tuple[int, int]:
        """The fewest iterations that consume this many tokens, and how many samples they consume."""
        curriculum, iterations, consumed = self._config.deepspeed_curriculum, 0, 0
        while curriculum and tokens > 0 and (length := curriculum.length(iterations + 1)) < curriculum.longest:
            batch = self.batch_size(consumed)
            iterations, consumed, tokens = iterations + 1, consumed + batch, tokens - batch * length
        samples = consumed + _divide_up(tokens, self.sample_length(iterations + 1))
        return self._reach(samples, iterations, consumed)

    def _reach(self, samples: int, iterations: int = 0, consumed: int = 0) -> tuple[int, int]:
        """The fewest iterations that consume this many samples, and how many they do consume."""
        full = self._config.global_batch_size
        while consumed < samples and (batch := self.batch_size(consumed)) < full:
            iterations, consumed = iterations + 1, consumed + batch
        rest = max(0, _divide_up(samples - consumed, full))
        return iterations + rest, consumed + rest * full

    def batch_size(self, consumed_samples: int) -> int:
        """The global batch that follows this many samples."""
        full = self._config.global_batch_size
        start, step, samples = self._config.rampup_batch_size or (full, 1, 0)
        if start == full or consumed_samples > samples:
            return self._config.largest_batch(consumed_samples)
        # In floating point, as Megatron-DeepSpeed has it, so that the batch grows at the same sample.
        samples_per_step = samples / ((full - start) // step)
        return start + int(consumed_samples / samples_per_step) * step

    def sample_length(self, iteration: int) -> int:
        """The tokens of each sample that this iteration trains on. The first is 1, and skipped ones count."""
        curriculum = self._config.deepspeed_curriculum
        return curriculum.length(iteration) if curriculum else self._seq_length

    def finished(self, iteration: int, consumed_tokens: int) -> bool:
        return iteration >= self.train_iters or consumed_tokens >= (self._config.train_tokens or math.inf)

    def begin_at(self, consumed_tokens: int) -> None:
        """Start the curves in a run that is under way."""
        self._first_token = consumed_tokens

    def advance(self, samples: int, consumed_tokens: int) -> None:
        """Counts an update that was applied: its batch size, and the tokens consumed before its batch."""
        self._updates += 1
        self._samples += samples
        self._tokens = consumed_tokens - self._first_token
        if self._samples <= self._curves.lr_warmup_samples:
            self._warmup_end_tokens = self._tokens

    @property
    def learning_rate(self) -> float:
        """The rate for the next update."""
        curves = self._curves
        if curves.deepspeed_scheduler:
            return DeepSpeedScheduler(**curves.deepspeed_scheduler).rate(curves.lr, self._updates)
        for position, warmup in ((self._samples, curves.lr_warmup_samples), (self._tokens, curves.lr_warmup_tokens)):
            if warmup and position <= warmup:
                return curves.lr * position / warmup
        if curves.lr_decay_style == "constant":
            return curves.lr
        start: float
        if curves.lr_decay_tokens:
            position, start, end = self._tokens, self._warmup_tokens(), curves.lr_decay_tokens
        else:
            position, start, end = self._samples, curves.lr_warmup_samples, curves.lr_decay_samples or 0
        if position > end or start >= end:
            return curves.min_lr
        if curves.lr_decay_style == "inverse-square-root":
            return max(curves.min_lr, curves.lr * self._inverse_square_root())
        progress = (position - start) / (end - start)
        return curves.min_lr + _falling(curves.lr_decay_style, progress) * (curves.lr - curves.min_lr)

    def _warmup_tokens(self) -> int:
        return self._warmup_end_tokens if self._curves.lr_warmup_samples else self._curves.lr_warmup_tokens or 0

    def _inverse_square_root(self) -> float:
        curves = self._curves
        if curves.lr_warmup_samples:
            by_tokens = curves.lr_decay_tokens is not None
        else:
            by_tokens = curves.lr_warmup_tokens is not None
        warmup, now = (self._warmup_tokens(), self._tokens) if by_tokens else (curves.lr_warmup_samples, self._samples)
        return math.sqrt(max(warmup, 1) / max(now, 1))

    @property
    def weight_decay(self) -> float:
        """The weight decay for the next update."""
        curves = self._curves
        if not curves.weight_decay_incr_samples or self._samples > curves.weight_decay_incr_samples:
            return curves.end_weight_decay
        risen = _falling(curves.weight_decay_incr_style, 1 - self._samples / curves.weight_decay_incr_samples)
        return curves.start_weight_decay + risen * (curves.end_weight_decay - curves.start_weight_decay)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "samples": self._samples,
            "tokens": self._tokens,
            "first_token": self._first_token,
            "warmup_end_tokens": self._warmup_end_tokens,
            "curves": asdict(self._curves),
        }
        if self._curves.deepspeed_scheduler:
            state["updates"] = self._updates
        else:
            del state["curves"]["deepspeed_scheduler"]
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes the saved position. The saved curves must equal the flags', unless a flag says which of them hold."""
        ours = asdict(self._curves)
        stored: dict[str, Any] = {"deepspeed_scheduler": None, **state["curves"]}
        saved = {name: stored[name] for name in ours}
        if self._config.use_checkpoint_opt_param_scheduler:
            self._curves = _Curves(**saved)
        elif saved != ours and not self._config.override_opt_param_scheduler:
            differences = "; ".join(
                f"{name} is {ours[name]} by the flags but {saved[name]} in the checkpoint"
                for name in ours
                if ours[name] != saved[name]
            )
            raise UsageError(
                f"the schedule has changed: {differences}. Add --override-opt_param-scheduler to follow the flags, "
                "or --use-checkpoint-opt_param-scheduler to follow the checkpoint"
            )
        self._samples, self._tokens = state["samples"], state["tokens"]
        self._updates = state["updates"] if "updates" in state else self._reach(self._samples)[0]
        self._first_token, self._warmup_end_tokens = state["first_token"], state["warmup_end_tokens"]

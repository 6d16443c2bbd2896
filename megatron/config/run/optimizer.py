"""The optimizer, loss scaling and ZeRO."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from megatron.config.rules import Config, Fraction, NotNegative, Positive, one_of
from megatron.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Config):
    optimizer: Annotated[str, one_of("adam", "sgd")] = "adam"
    optimizer_backend: Annotated[str, one_of("torch", "apex")] = "torch"
    adam_beta1: Fraction[float] = 0.9
    adam_beta2: Fraction[float] = 0.999
    adam_eps: NotNegative[float] = 1e-8
    sgd_momentum: Fraction[float] = 0.9
    clip_grad: NotNegative[float] = 1.0

    loss_scale: Positive[float | None] = None  # None: dynamic
    initial_loss_scale: Positive[float] = 2**32
    min_loss_scale: Positive[float] = 1.0
    loss_scale_window: Positive[int] = 1000
    hysteresis: Positive[int] = 2
    accumulate_allreduce_grads_in_fp32: bool = False

    zero_stage: Annotated[int, one_of(0, 1, 2, 3)] = 0
    cpu_optimizer: bool = False
    # What is left of the DeepSpeed JSON once the fields above have been taken from it. DeepSpeed gets it as it is.
    deepspeed_options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss_scale_window != int(self.loss_scale_window):
            raise UsageError(f"--loss-scale-window must be a whole number, not {self.loss_scale_window}")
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

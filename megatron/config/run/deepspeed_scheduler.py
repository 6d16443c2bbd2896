"""DeepSpeed's warm-up and decay schedules. The fields are named as their parameters are."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

_SHARED = ("warmup_num_steps", "warmup_type")
PARAMETERS = {
    "WarmupLR": (*_SHARED, "warmup_min_lr", "warmup_max_lr"),
    "WarmupDecayLR": (*_SHARED, "warmup_min_lr", "warmup_max_lr", "total_num_steps"),
    "WarmupCosineLR": (*_SHARED, "warmup_min_ratio", "cos_min_ratio", "total_num_steps"),
}


@dataclass(frozen=True, kw_only=True)
class DeepSpeedScheduler:
    """The peak rate is not here: `warmup_max_lr` is --lr."""

    type: str
    warmup_num_steps: int = 1000
    warmup_type: str = "log"
    warmup_min_lr: float = 0.0
    warmup_min_ratio: float = 0.0
    cos_min_ratio: float = 0.0001
    total_num_steps: int = 0  # 0: the run's length

    def for_run(self, train_iters: int) -> "DeepSpeedScheduler":
        if self.total_num_steps or "total_num_steps" not in PARAMETERS[self.type]:
            return self
        return replace(self, total_num_steps=train_iters)

    def section(self, peak: float | None) -> dict[str, Any]:
        """As DeepSpeed takes it."""
        values = asdict(self) | {"warmup_max_lr": peak}
        return {"type": self.type, "params": {name: values[name] for name in PARAMETERS[self.type]}}

    def rate(self, peak: float, updates: int) -> float:
        """For the update that follows so many. DeepSpeed counts from -1, so its step 0 is the second update."""
        step, warmup = updates - 1, max(2, self.warmup_num_steps)
        is_cosine = self.type == "WarmupCosineLR"
        start = peak * self.warmup_min_ratio if is_cosine else self.warmup_min_lr
        if step < 0:
            return 0.0 if is_cosine else start
        if step < warmup:
            risen = math.log(step + 1) / math.log(warmup) if self.warmup_type == "log" else step / warmup
            return start + risen * (peak - start)
        if self.type == "WarmupLR":
            return peak
        decay = max(1, self.total_num_steps - warmup)
        if not is_cosine:
            return start + max(0, self.total_num_steps - step) / decay * (peak - start)
        left = (1 + math.cos(math.pi * min(1, (updates - warmup) / decay))) / 2
        return peak * (self.cos_min_ratio + left * (1 - self.cos_min_ratio))

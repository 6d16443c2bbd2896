"""Reads the sections `scheduler` and `curriculum_learning`."""

import json
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from megatron.config.deepspeed_json.values import checked
from megatron.config.run.curriculum import Curriculum, DiscreteCurriculum, RootCurriculum
from megatron.config.run.deepspeed_scheduler import PARAMETERS, DeepSpeedScheduler
from megatron.errors import UsageError

_DEFAULT_PEAK = 0.001  # of WarmupDecayLR, whatever the optimizer's rate
_CURRICULUM_KEYS = ("enabled", "curriculum_type", "min_difficulty", "max_difficulty", "schedule_type")
_SCHEDULE_KEYS = {
    "fixed_linear": ("total_curriculum_step", "difficulty_step"),
    "fixed_root": ("total_curriculum_step", "difficulty_step", "root_degree"),
    "fixed_discrete": ("difficulty", "max_step"),
}


class SchedulerSection(NamedTuple):
    scheduler: DeepSpeedScheduler
    peak: float | None  # None: --lr
    takes_warmup_flag: bool  # warmup_num_steps is "auto"


class _Section:
    """One whose errors name its keys in full."""

    def __init__(self, name: str, content: Any) -> None:
        if not isinstance(content, dict):
            raise UsageError(f"{name} must be a section in braces, not {json.dumps(content)}")
        self.name = name
        self.automatic = {key for key, value in content.items() if value == "auto"}
        self.given: Mapping[str, Any] = {key: value for key, value in content.items() if value not in (None, "auto")}

    def allow_only(self, *keys: str) -> None:
        if unknown := [f"{self.name}.{key}" for key in self.given if key not in keys]:
            raise UsageError(f"{', '.join(unknown)} is unknown here; remove it, or use one of {', '.join(keys)}")

    def value(self, key: str) -> Any:
        if key not in self.given:
            raise UsageError(f"{self.name}.{key} is missing; give it a value")
        return self.given[key]

    def choice(self, key: str, choices: Sequence[str]) -> str:
        if (value := self.value(key)) not in choices:
            raise UsageError(f"{self.name}.{key} {json.dumps(value)} is not built; use {' or '.join(choices)}")
        return value

    def number(self, key: str, kind: type = int, least: int = 1) -> Any:
        return checked(f"{self.name}.{key}", self.value(key), kind, least)

    def rising_numbers(self, key: str) -> tuple[int, ...]:
        name, values = f"{self.name}.{key}", self.value(key)
        numbers = tuple(checked(name, each, int, least=1) for each in values) if isinstance(values, list) else ()
        if not numbers or any(earlier > later for earlier, later in pairwise(numbers)):
            raise UsageError(f"{name} must be a list of numbers that do not fall, not {json.dumps(values)}")
        return numbers


def read_scheduler(content: Any) -> SchedulerSection:
    section = _Section("scheduler", content)
    section.allow_only("type", "params")
    kind = section.choice("type", list(PARAMETERS))
    params = _Section("scheduler.params", section.given.get("params", {}))
    params.allow_only(*PARAMETERS[kind], "last_batch_iteration")
    values: dict[str, Any] = {}
    for key, value in params.given.items():
        if key == "last_batch_iteration":
            if value != -1:
                raise UsageError(f"scheduler.params.{key} {value} is not built; remove it, since --load restores it")
        elif key == "warmup_type":
            values[key] = params.choice(key, ("log", "linear"))
        else:
            values[key] = params.number(key) if key.endswith("_steps") else params.number(key, float, least=0)
    if "total_num_steps" in PARAMETERS[kind] and "total_num_steps" not in params.automatic:
        params.value("total_num_steps")
    has_default_peak = kind == "WarmupDecayLR" and "warmup_max_lr" not in params.automatic
    peak = values.pop("warmup_max_lr", _DEFAULT_PEAK if has_default_peak else None)
    return SchedulerSection(DeepSpeedScheduler(type=kind, **values), peak, "warmup_num_steps" in params.automatic)


def read_curriculum(content: Any) -> Curriculum:
    section = _Section("curriculum_learning", content)
    section.allow_only(*_CURRICULUM_KEYS, "schedule_config")
    section.number("enabled", bool)
    section.choice("curriculum_type", ["seqlen"])
    kind = section.choice("schedule_type", list(_SCHEDULE_KEYS))
    shortest = section.number("min_difficulty")
    longest = section.number("max_difficulty", least=shortest)
    config = _Section("curriculum_learning.schedule_config", section.value("schedule_config"))
    config.allow_only(*_SCHEDULE_KEYS[kind])
    if kind == "fixed_discrete":
        return _discrete(config, shortest, longest)
    curriculum = RootCurriculum(
        shortest=shortest,
        longest=longest,
        iterations=config.number("total_curriculum_step"),
        multiple=config.number("difficulty_step"),
        degree=config.number("root_degree", float) if kind == "fixed_root" else 1,
    )
    if not curriculum.length(1):
        raise UsageError(
            f"curriculum_learning.min_difficulty {shortest} rounds down to no tokens at difficulty_step "
            f"{curriculum.multiple}; raise it to {curriculum.multiple}"
        )
    return curriculum


def _discrete(config: _Section, shortest: int, longest: int) -> DiscreteCurriculum:
    stages, ends = config.rising_numbers("difficulty"), config.rising_numbers("max_step")
    if len(stages) != len(ends) + 1:
        raise UsageError(
            f"{config.name} has {len(stages)} difficulties and {len(ends)} values of max_step; "
            "give one for each difficulty but the last"
        )
    if stages[0] < shortest or stages[-1] > longest:
        raise UsageError(
            f"{config.name}.difficulty {list(stages)} is not within min_difficulty {shortest} and max_difficulty "
            f"{longest}; make them agree"
        )
    return DiscreteCurriculum(stages=stages, ends=ends)

"""What a DeepSpeed JSON says about flags, and what of it DeepSpeed may be given as it is."""

import difflib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from megatron.config.deepspeed_json.document import load_document
from megatron.config.deepspeed_json.entries import active_entries
from megatron.config.deepspeed_json.keys import (
    ACCUMULATION_DTYPE,
    CHOICE_KEYS,
    COMMUNICATION_DTYPE,
    FLAG_KEYS,
    KNOWN_KEYS,
    NEUTRAL_VALUES,
    OFFLOAD,
    PARAMS,
    PASSED_KEYS,
    SECTIONS,
    TUNING_FLAGS,
    WAYS_OUT,
    usual_name,
)
from megatron.config.deepspeed_json.schedules import SchedulerSection, read_curriculum, read_scheduler
from megatron.config.deepspeed_json.values import as_boolean, as_number, checked, checked_dtype
from megatron.config.rules import flag
from megatron.config.run.curriculum import Curriculum
from megatron.errors import UsageError


@dataclass(frozen=True)
class Setting:
    """A value for a flag, and the words that gave it."""

    dest: str
    value: Any
    source: str


@dataclass
class DeepSpeedJson:
    settings: list[Setting] = field(default_factory=list)
    accumulation: Setting | None = None  # gradient_accumulation_steps, which has no flag
    half_gradients: Setting | None = None  # the precision that grad_accum_dtype takes the model to have
    passed: dict[str, Any] = field(default_factory=dict)  # by dotted key
    scheduler: SchedulerSection | None = None
    curriculum: Curriculum | None = None


def read_deepspeed_json(config: Mapping[str, Any] | str) -> DeepSpeedJson:
    """Reads the file or dictionary, and reports every key in it that cannot be used."""
    result, problems = DeepSpeedJson(), []
    path = "deepspeed_config" if isinstance(config, Mapping) else config
    for key, value in active_entries(load_document(config)).items():
        try:
            _read_entry(result, usual_name(key), value, source=f"{key} {json.dumps(value)} in {path}")
        except UsageError as problem:
            problems.append(f"{path}: {problem}")
    if problems:
        raise UsageError("\n".join(problems))
    return result


def deepspeed_options(passed: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The tuning keys in DeepSpeed's nested form. `flags` holds the values that were typed or read from the file."""
    entries = dict(passed)
    for key, (dest, kind) in FLAG_KEYS.items():
        if dest not in TUNING_FLAGS or dest not in flags:
            continue
        is_default_size = kind is int and not flags[dest]  # a bucket size of 0 stands for the default
        if not is_default_size:
            entries[key] = checked(flag(dest), flags[dest], kind)
    options: dict[str, Any] = {}
    for key, value in entries.items():
        if key.startswith(OFFLOAD) and not flags.get("cpu_optimizer"):
            continue
        *sections, name = key.split(".")
        section = options
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
    return options


def _read_entry(result: DeepSpeedJson, key: str, value: Any, source: str) -> None:
    if key == "steps_per_print" and as_number(value) == math.inf:
        return  # never, which is the default
    if key in PASSED_KEYS:
        result.passed[key] = checked(key, value, PASSED_KEYS[key], least=1 if key == "steps_per_print" else 0)
    elif key == "gradient_accumulation_steps":
        result.accumulation = Setting(key, checked(key, value, int, least=1), source)
    elif key == "curriculum_learning":
        result.curriculum = read_curriculum(value)
    elif key == "scheduler":
        result.scheduler = read_scheduler(value)
        if (peak := result.scheduler.peak) is not None:
            result.settings.append(Setting("lr", peak, f"the warmup_max_lr {peak} of {source}"))
    elif key in NEUTRAL_VALUES:
        if NEUTRAL_VALUES[key] not in (as_boolean(value), as_number(value), str(value).lower()):
            raise UsageError(f"{key} {json.dumps(value)} is not built; use {json.dumps(NEUTRAL_VALUES[key])}")
    elif key in (ACCUMULATION_DTYPE, COMMUNICATION_DTYPE):
        _read_gradient_dtype(result, key, checked_dtype(key, value), source)
    else:
        for dest, flag_value in _flag_values(key, value).items():
            result.settings.append(Setting(dest, flag_value, source))


def _read_gradient_dtype(result: DeepSpeedJson, key: str, dtype: str, source: str) -> None:
    """Gradients that travel in half precision are summed in it too, which is DeepSpeed's default."""
    if key == COMMUNICATION_DTYPE and dtype == "fp32":
        result.passed[key] = dtype
        return
    dest, values = CHOICE_KEYS[ACCUMULATION_DTYPE]
    result.settings.append(Setting(dest, values[dtype], source))
    if dtype != "fp32":
        earlier = result.half_gradients
        if earlier and earlier.dest != dtype:
            raise UsageError(f"{earlier.source} contradicts {source}; make them agree, or remove one")
        result.half_gradients = Setting(dtype, True, source)
        result.passed[ACCUMULATION_DTYPE] = dtype


def _flag_values(key: str, value: Any) -> dict[str, Any]:
    """What one entry means, as values of flags."""
    if key in FLAG_KEYS:
        dest, kind = FLAG_KEYS[key]
        flag_value = checked(key, value, kind)
        if dest in ("fp16", "bf16") and flag_value:
            return {"fp16": dest == "fp16", "bf16": dest == "bf16"}  # one precision turns the other off
        return {dest: flag_value}
    if key in CHOICE_KEYS:
        dest, choices = CHOICE_KEYS[key]
        choice = str(value).lower()
        if choice not in choices:
            raise UsageError(f"{key} {json.dumps(value)} is not built; use {' or '.join(choices)}")
        return {dest: choices[choice]}
    if key == "fp16.initial_scale_power":
        power = checked(key, value, int)
        if power > 127:
            raise UsageError(f"{key} {value} is too large; it is an exponent, so 16 gives a scale of 65536")
        return {"initial_loss_scale": 2**power}
    if key == PARAMS + "betas":
        if not isinstance(value, list) or len(value) != 2:
            raise UsageError(f"{key} must be two numbers, such as [0.9, 0.95], not {json.dumps(value)}")
        return {f"adam_beta{n}": checked(key, beta, float) for n, beta in enumerate(value, 1) if beta != "auto"}
    raise UsageError(_refusal(key, value))


def _refusal(key: str, value: Any) -> str:
    if key in WAYS_OUT:
        return f"{key} is not built; {WAYS_OUT[key]}"
    if key in SECTIONS:
        return f"{key} must be a section in braces, not {json.dumps(value)}"
    cutoff = 0.9 if "." in key else 0.75  # the keys of one section all begin alike
    if close := difflib.get_close_matches(key, [*KNOWN_KEYS, *SECTIONS], n=1, cutoff=cutoff):
        return f"{key} is unknown or not built; remove it, or did you mean {close[0]}?"
    switch = ', or set "enabled": false in it' if isinstance(value, dict) and "enabled" in value else ""
    return f"{key} is unknown or not built; remove it{switch}"

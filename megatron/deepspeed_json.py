"""Reads a DeepSpeed JSON file: what it says about flags, and what DeepSpeed may be given as it is."""

import difflib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import hjson

from megatron import text_files
from megatron.config import flag
from megatron.errors import UsageError

_ZERO = "zero_optimization."
_OFFLOAD = _ZERO + "offload_optimizer."
_PARAMS = "optimizer.params."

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
    "bfloat16.enabled": ("bf16", bool),
    _ZERO + "stage": ("zero_stage", int),
    _ZERO + "cpu_offload": ("cpu_optimizer", bool),
    _ZERO + "reduce_scatter": ("zero_reduce_scatter", bool),
    _ZERO + "contiguous_gradients": ("zero_contigious_gradients", bool),
    _ZERO + "reduce_bucket_size": ("zero_reduce_bucket_size", int),
    _ZERO + "allgather_bucket_size": ("zero_allgather_bucket_size", int),
    _PARAMS + "lr": ("lr", float),
    _PARAMS + "eps": ("adam_eps", float),
    _PARAMS + "weight_decay": ("weight_decay", float),
    _PARAMS + "momentum": ("sgd_momentum", float),
}

# Keys that name one of a few things: the flag's dest, and its value for each of them.
CHOICE_KEYS: Mapping[str, tuple[str, Mapping[str, Any]]] = {
    "optimizer.type": ("optimizer", {"adam": "adam", "adamw": "adam", "sgd": "sgd"}),
    _OFFLOAD + "device": ("cpu_optimizer", {"cpu": True, "none": False}),
    "data_types.grad_accum_dtype": ("accumulate_allreduce_grads_in_fp32", {"fp32": True, "bf16": False, "fp16": False}),
}

# Keys that only tune DeepSpeed, which gets them as they are.
PASSED_KEYS: Mapping[str, type] = {
    "steps_per_print": int,
    "wall_clock_breakdown": bool,
    "memory_breakdown": bool,
    "dump_state": bool,
    "prescale_gradients": bool,
    _ZERO + "overlap_comm": bool,
    _ZERO + "allgather_partitions": bool,
    _ZERO + "stage3_prefetch_bucket_size": int,
    _ZERO + "stage3_param_persistence_threshold": int,
    _ZERO + "stage3_model_persistence_threshold": int,
    _ZERO + "stage3_max_live_parameters": int,
    _ZERO + "stage3_max_reuse_distance": int,
    _OFFLOAD + "pin_memory": bool,
}

# Keys and sections that cannot change results here: Lockstep owns the optimizer, the loader and the checkpoints, and
# the rest are settings of partial or NVMe offload or of DeepSpeed's own recomputation.
NO_OP_KEYS = (
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
    "dataloader_drop_last",
    "checkpoint.load_universal",
    "aio",
    "flops_profiler",  # the log line has the TFLOPs
    "activation_checkpointing.contiguous_memory_optimization",
    "activation_checkpointing.number_checkpoints",
    "activation_checkpointing.synchronize_checkpoint_boundary",
    "bf16.immediate_grad_update",
    _PARAMS + "torch_adam",
    _ZERO + "sub_group_size",
    # With it, DeepSpeed reports wrong places for the parameters in its partitions, which would scramble checkpoints.
    _ZERO + "round_robin_gradients",
    _ZERO + "stage3_gather_16bit_weights_on_model_save",
    _ZERO + "stage3_gather_fp16_weights_on_model_save",
    *(_OFFLOAD + key for key in ("ratio", "nvme_path", "buffer_count", "pipeline_read", "pipeline_write", "fast_init")),
)

# Keys of features that are not built, and the one value that leaves each of them off.
NEUTRAL_VALUES: Mapping[str, Any] = {
    "gradient_predivide_factor": 1,
    "sparse_gradients": False,
    "activation_checkpointing.partition_activations": False,
    "activation_checkpointing.profile": False,
    "fp16.auto_cast": False,
    "fp16.consecutive_hysteresis": False,
    "fp16.fp16_master_weights_and_grads": False,
    _PARAMS + "adam_w_mode": True,
    _PARAMS + "bias_correction": True,
    _PARAMS + "amsgrad": False,
    _PARAMS + "nesterov": False,
    _ZERO + "cpu_offload_param": False,
    _ZERO + "zero_hpz_partition_size": 1,
    _ZERO + "zero_quantized_weights": False,
    _ZERO + "zero_quantized_nontrainable_weights": False,
    _ZERO + "zero_quantized_gradients": False,
}

_KNOWN_KEYS = (
    *FLAG_KEYS,
    *CHOICE_KEYS,
    *PASSED_KEYS,
    *NO_OP_KEYS,
    *NEUTRAL_VALUES,
    "gradient_accumulation_steps",
    "fp16.initial_scale_power",
    _PARAMS + "betas",
)
_SECTIONS = {key[:dot] for key in _KNOWN_KEYS for dot, letter in enumerate(key) if letter == "."}
_SECTIONS_OF_PARTS = ("data_efficiency", "compression_training")  # these do nothing while all their parts are off
_WAYS_OUT = {
    # Even the linear ones differ from the flags' schedules, since they count from -1.
    "scheduler": "remove it, and use --lr, --lr-warmup-iters and --lr-decay-style",
    "tensorboard": "remove it, and use --tensorboard-dir",
    _ZERO + "offload_param": 'set its device to "none"; offload_optimizer is built',
}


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


def read_deepspeed_json(config: Mapping[str, Any] | str) -> DeepSpeedJson:
    """Reads the file or dictionary, and reports every key in it that cannot be used."""
    result, problems = DeepSpeedJson(), []
    path = "deepspeed_config" if isinstance(config, Mapping) else config
    for key, value in _entries(load_document(config)):
        try:
            _take(result, key, value, source=f"{key} {json.dumps(value)} in {path}")
        except UsageError as problem:
            problems.append(f"{path}: {problem}")
    if problems:
        raise UsageError("\n".join(problems))
    return result


def deepspeed_options(passed: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The tuning keys in DeepSpeed's nested form. `flags` holds the values that were typed or read from the file."""
    entries = dict(passed)
    for key, (dest, kind) in FLAG_KEYS.items():
        tuning = dest.startswith("zero_") and dest != "zero_stage"
        if tuning and dest in flags and (kind is bool or flags[dest]):
            entries[key] = _checked(flag(dest), flags[dest], kind)
    options: dict[str, Any] = {}
    for key, value in entries.items():
        if key.startswith(_OFFLOAD) and not flags.get("cpu_optimizer"):
            continue
        *sections, name = key.split(".")
        section = options
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
    return options


def load_document(config: Mapping[str, Any] | str | PathLike[str]) -> dict[str, Any]:
    """A config that is given as a dictionary or as a file, unchecked."""
    return dict(config) if isinstance(config, Mapping) else _load(str(config))


def _load(path: str) -> dict[str, Any]:
    try:
        with text_files.open_bytes(Path(path)) as file:
            content = file.read()
    except UsageError as error:
        raise UsageError(f"--deepspeed_config: {error}") from error
    try:
        text = content.decode("utf-8-sig")
        document = hjson.loads(text, object_pairs_hook=_without_duplicates)
    except (ValueError, IndexError, OverflowError) as error:  # hjson raises the last two on some broken files
        raise UsageError(f"--deepspeed_config {path} is not valid UTF-8 JSON: {error}") from error
    if not text.strip():  # what a script leaves when its template is missing
        raise UsageError(f"--deepspeed_config {path} is empty; write the config, or remove the flag")
    if not isinstance(document, dict):
        raise UsageError(f"--deepspeed_config {path} must hold one JSON object, not {json.dumps(document)[:40]}")
    return document


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    section: dict[str, Any] = {}
    for key, value in pairs:
        if key in section:
            raise ValueError(f"{key} is given twice, as {json.dumps(section[key])} and {json.dumps(value)}; keep one")
        section[key] = value
    return section


def _entries(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The entries that ask for something, by dotted key. A section that is not known comes whole."""
    for name, value in section.items():
        key = prefix + name
        if value in (None, "auto", {}) or key in NO_OP_KEYS:
            continue
        if not isinstance(value, dict):
            yield key, value
        elif key in _SECTIONS:
            switch = {name: value[name] for name in ("enabled", "device") if name in value}
            yield from _entries(switch if _is_off(value) else value, key + ".")
        elif not (_is_off(value) or (key in _SECTIONS_OF_PARTS and not _any_part_is_on(value))):
            yield key, value


def _is_off(section: Mapping[str, Any]) -> bool:
    return section.get("enabled") is False or section.get("device") == "none"


def _any_part_is_on(section: Mapping[str, Any]) -> bool:
    parts = [part for part in section.values() if isinstance(part, dict) and not _is_off(part)]
    return any("enabled" in part or _any_part_is_on(part) for part in parts)


def _take(result: DeepSpeedJson, key: str, value: Any, source: str) -> None:
    if key in PASSED_KEYS:
        result.passed[key] = _checked(key, value, PASSED_KEYS[key], least=int(key == "steps_per_print"))
    elif key == "gradient_accumulation_steps":
        result.accumulation = Setting(key, _checked(key, value, int, least=1), source)
    elif key in NEUTRAL_VALUES:
        if value != NEUTRAL_VALUES[key]:
            raise UsageError(f"{key} {json.dumps(value)} is not built; use {json.dumps(NEUTRAL_VALUES[key])}")
    else:
        result.settings += [Setting(dest, meant, source) for dest, meant in _flag_values(key, value).items()]
        if key == "data_types.grad_accum_dtype" and value.lower() != "fp32":
            result.half_gradients = Setting(value.lower(), True, source)
            result.passed[key] = value.lower()


def _flag_values(key: str, value: Any) -> dict[str, Any]:
    """What one entry means, as values of flags."""
    if key in FLAG_KEYS:
        dest, kind = FLAG_KEYS[key]
        values = {dest: _checked(key, value, kind)}
        return {"fp16": False, "bf16": False, **values} if dest in ("fp16", "bf16") and value else values
    if key in CHOICE_KEYS:
        dest, choices = CHOICE_KEYS[key]
        choice = str(value).lower()
        if choice not in choices:
            raise UsageError(f"{key} {json.dumps(value)} is not built; use {' or '.join(choices)}")
        return {dest: choices[choice]}
    if key == "fp16.initial_scale_power":
        if _checked(key, value, int) > 127:
            raise UsageError(f"{key} {value} is too large; it is an exponent, so 16 gives a scale of 65536")
        return {"initial_loss_scale": 2 ** int(value)}
    if key == _PARAMS + "betas":
        if not isinstance(value, list) or len(value) != 2:
            raise UsageError(f"{key} must be two numbers, such as [0.9, 0.95], not {json.dumps(value)}")
        return {f"adam_beta{n}": _checked(key, beta, float) for n, beta in enumerate(value, 1) if beta != "auto"}
    raise UsageError(_refusal(key, value))


def _refusal(key: str, value: Any) -> str:
    if key in _WAYS_OUT:
        return f"{key} is not built; {_WAYS_OUT[key]}"
    if key in _SECTIONS:
        return f"{key} must be a section in braces, not {json.dumps(value)}"
    if close := difflib.get_close_matches(key, [*_KNOWN_KEYS, *_SECTIONS], n=1, cutoff=0.75 if "." not in key else 0.9):
        return f"{key} is unknown or not built; remove it, or did you mean {close[0]}?"
    switch = ', or set "enabled": false in it' if isinstance(value, dict) and "enabled" in value else ""
    return f"{key} is unknown or not built; remove it{switch}"


def _checked(key: str, value: Any, kind: type, least: int = 0) -> Any:
    if kind is bool:
        fits = isinstance(value, bool)
    else:
        fits = type(value) in (int, float) and least <= value < math.inf and kind(value) == value
    if not fits:
        expected = "true or false" if kind is bool else f"a {'whole ' if kind is int else ''}number, {least} or more"
        raise UsageError(f"{key} must be {expected}, not {json.dumps(value)}")
    return kind(value)

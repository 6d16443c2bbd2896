"""Reads a DeepSpeed JSON file: what it says about flags, and what DeepSpeed may be given as it is."""

import difflib
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import hjson

from megatron.config import text_files
from megatron.config.rules import flag
from megatron.errors import UsageError

_ZERO = "zero_optimization."
_OFFLOAD = _ZERO + "offload_optimizer."
_PARAMS = "optimizer.params."
_SUMS = "data_types.grad_accum_dtype"
_COMMUNICATION = "communication_data_type"

# DeepSpeed takes these with "stage3_" in front, or without.
_STAGE_3_NAMES = (
    "prefetch_bucket_size",
    "param_persistence_threshold",
    "model_persistence_threshold",
    "max_live_parameters",
    "max_reuse_distance",
    "gather_16bit_weights_on_model_save",
    "module_granularity_threshold",
    "use_all_reduce_for_fetch_params",
    "allgather_sequential",
)
_ALIASES = {_ZERO + name: f"{_ZERO}stage3_{name}" for name in _STAGE_3_NAMES}
_DTYPE_NAMES = {
    "fp32": ("float32", "torch.float32", "float"),
    "bf16": ("bfloat16", "torch.bfloat16"),
    "fp16": ("float16", "torch.float16", "half"),
}
# The words that DeepSpeed's config classes read as booleans.
_TRUE_WORDS = ("true", "t", "yes", "y", "on", "1")
_FALSE_WORDS = ("false", "f", "no", "n", "off", "0")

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
    _SUMS: ("accumulate_allreduce_grads_in_fp32", {"fp32": True, "bf16": False, "fp16": False}),
}

# Keys that only tune DeepSpeed, which gets them as they are.
PASSED_KEYS: Mapping[str, type] = {
    "steps_per_print": int,
    "wall_clock_breakdown": bool,
    "memory_breakdown": bool,
    "dump_state": bool,
    "prescale_gradients": bool,
    "fp16.consecutive_hysteresis": bool,
    _ZERO + "overlap_comm": bool,
    _ZERO + "allgather_partitions": bool,
    _ZERO + "stage3_prefetch_bucket_size": int,
    _ZERO + "stage3_param_persistence_threshold": int,
    _ZERO + "stage3_model_persistence_threshold": int,
    _ZERO + "stage3_max_live_parameters": int,
    _ZERO + "stage3_max_reuse_distance": int,
    _OFFLOAD + "pin_memory": bool,
}

# Keys and sections that cannot change results here.
NO_OP_KEYS = (
    # Lockstep owns the optimizer, the loop, the loader and the checkpoints.
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
    "optimizer.legacy_fusion",
    *(_PARAMS + key for key in ("torch_adam", "set_grad_none", "foreach", "fused")),
    "managed_gradient_accumulation",
    "dataloader_drop_last",
    "checkpoint",
    _ZERO + "elastic_checkpoint",
    _ZERO + "load_from_fp32_weights",
    _ZERO + "pipeline_loading_checkpoint",
    _ZERO + "stage3_gather_16bit_weights_on_model_save",
    _ZERO + "stage3_gather_fp16_weights_on_model_save",
    # DeepSpeed's reports and checks. The log line has the TFLOPs.
    "flops_profiler",
    "comms_logger",
    "timers",
    "log_level",
    "vocabulary_size",
    _ZERO + "log_trace_cache_warnings",
    _ZERO + "enable_sanity_checks",
    _ZERO + "ignore_unused_parameters",
    # DeepSpeed's own recomputation, pipeline and experts, which do not run.
    "activation_checkpointing.partition_activations",
    "activation_checkpointing.contiguous_memory_optimization",
    "activation_checkpointing.number_checkpoints",
    "activation_checkpointing.synchronize_checkpoint_boundary",
    "activation_checkpointing.profile",
    "pipeline",
    "use_data_before_expert_parallelism",
    # The model's inputs are ids and masks, and bf16 has no loss scale.
    "fp16.auto_cast",
    *("bf16." + key for key in ("auto_cast", "loss_scale", "initial_scale_power", "loss_scale_window")),
    *("bf16." + key for key in ("hysteresis", "consecutive_hysteresis", "min_loss_scale")),
    # Where tensors lie, and when and in what pieces they travel.
    "bf16.immediate_grad_update",
    "disable_allgather",
    "disable_python_gc",
    _ZERO + "sub_group_size",
    _ZERO + "use_multi_rank_bucket_allreduce",
    _ZERO + "retain_gpu_grad_partition_until_step",
    _ZERO + "memory_efficient_linear",
    _ZERO + "override_module_apply",
    _ZERO + "parameter_alignment",
    _ZERO + "leaf_module",
    _ZERO + "stage3_module_granularity_threshold",
    _ZERO + "stage3_use_all_reduce_for_fetch_params",
    _ZERO + "stage3_allgather_sequential",
    # With it, DeepSpeed reports wrong places for the parameters in its partitions, which would scramble checkpoints.
    _ZERO + "round_robin_gradients",
    # Partial and NVMe offload, and settings of features that are refused.
    "aio",
    *(_OFFLOAD + key for key in ("ratio", "nvme_path", "buffer_count", "pipeline_read", "pipeline_write", "fast_init")),
    _OFFLOAD + "cpuadam_cores_perc",
    _ZERO + "cpu_offload_use_pin_memory",
    _ZERO + "save_muon_momentum_buffer_in_memory",
)

# Keys of features that are not built, and the one value that leaves each of them off.
NEUTRAL_VALUES: Mapping[str, Any] = {
    "gradient_predivide_factor": 1,
    "gradient_allreduce_op": "mean",
    "sparse_gradients": False,
    "graph_harvesting": False,
    "seq_parallel_communication_data_type": "fp32",
    "fp16.fp16_master_weights_and_grads": False,
    "bf16.check_grad_overflow": True,
    "bf16.bf16_master_weights_and_grads": False,
    "bf16.bf16_optimizer_states": False,
    _PARAMS + "adam_w_mode": True,
    _PARAMS + "bias_correction": True,
    _PARAMS + "fp32_optimizer_states": True,
    _PARAMS + "amsgrad": False,
    _PARAMS + "nesterov": False,
    _PARAMS + "dampening": 0,
    _ZERO + "compute_grad_norm": True,
    _ZERO + "legacy_stage1": False,
    _ZERO + "cpu_offload_param": False,
    _ZERO + "cpu_offload_params": False,
    _ZERO + "mics_shard_size": -1,
    _ZERO + "mics_hierarchical_params_gather": False,
    _ZERO + "zero_hpz_partition_size": 1,
    _ZERO + "zero_quantized_weights": False,
    _ZERO + "zero_quantized_nontrainable_weights": False,
    _ZERO + "zero_quantized_gradients": False,
    _OFFLOAD + "super_offload": False,
}

_KNOWN_KEYS = (
    *FLAG_KEYS,
    *CHOICE_KEYS,
    *PASSED_KEYS,
    *NO_OP_KEYS,
    *NEUTRAL_VALUES,
    _COMMUNICATION,
    "gradient_accumulation_steps",
    "fp16.initial_scale_power",
    _PARAMS + "betas",
)
_SECTIONS = {key[:dot] for key in _KNOWN_KEYS for dot, letter in enumerate(key) if letter == "."} | {"bfloat16"}
_SECTIONS_OF_PARTS = ("data_efficiency", "compression_training")  # these do nothing while all their parts are off
# Sections that are off unless the named entry turns them on.
_SWITCHES = {
    **dict.fromkeys(("tensorboard", "wandb", "csv_monitor", "comet", "autotuning", "elasticity"), "enabled"),
    **dict.fromkeys(("amp", "torch_autocast", "hybrid_engine"), "enabled"),
    **dict.fromkeys(("curriculum_learning", "progressive_layer_drop"), "enabled"),
    _ZERO + "offload_param": "device",
}
_WAYS_OUT = {
    # Even the linear ones differ from the flags' schedules, since they count from -1.
    "scheduler": "remove it, and use --lr, --lr-warmup-iters and --lr-decay-style",
    "tensorboard": "remove it, and use --tensorboard-dir",
    "wandb": "remove it, and use --wandb-project",
    "compile": "remove it, and use --compile",
    "tensor_parallel": "remove it, and use --tensor-model-parallel-size",
    _PARAMS + "max_grad_norm": "remove it, and use gradient_clipping",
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
    entries = dict(_entries(_with_zero_section(load_document(config))))
    for key, value in entries.items():
        if _is_overruled(key, entries):
            continue
        try:
            _take(result, _usual_name(key), value, source=f"{key} {json.dumps(value)} in {path}")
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


def _with_zero_section(document: dict[str, Any]) -> dict[str, Any]:
    """In DeepSpeed's first format, `zero_optimization` is a switch for stage 1, with `allgather_size` beside it."""
    if not isinstance(switch := document.get("zero_optimization"), bool):
        return document
    section = {"stage": int(switch), "allgather_bucket_size": document.pop("allgather_size", None)}
    return document | {"zero_optimization": section}


def _usual_name(key: str) -> str:
    if key.startswith("bfloat16."):
        return "bf16." + key.removeprefix("bfloat16.")
    return _ALIASES.get(key, key)


def _entries(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The entries that ask for something, by dotted key. A section that is not known comes whole."""
    for name, value in section.items():
        key = prefix + name
        if value in (None, "auto", {}) or _usual_name(key) in NO_OP_KEYS:
            continue
        if not isinstance(value, dict):
            yield key, value
        elif key in _SECTIONS:
            switch = {name: value[name] for name in ("enabled", "device") if name in value}
            yield from _entries(switch if _is_off(value) else value, key + ".")
        elif key in _SWITCHES and value.get(_SWITCHES[key]) in (None, "auto"):
            continue
        elif not (_is_off(value) or (key in _SECTIONS_OF_PARTS and not _any_part_is_on(value))):
            yield key, value


def _is_overruled(key: str, entries: Mapping[str, Any]) -> bool:
    """Whether DeepSpeed, given the other entries, takes no notice of this one."""
    if key == _PARAMS + "adam_w_mode":
        return str(entries.get("optimizer.type")).lower() == "adamw"
    if key in (_ZERO + "offload_param", _ZERO + "cpu_offload_param", _ZERO + "cpu_offload_params"):
        return _as_number(entries.get(_ZERO + "stage")) in (0, 1, 2)
    return False


def _is_off(section: Mapping[str, Any]) -> bool:
    return _as_boolean(section.get("enabled")) is False or section.get("device") == "none"


def _any_part_is_on(section: Mapping[str, Any]) -> bool:
    parts = [part for part in section.values() if isinstance(part, dict) and not _is_off(part)]
    return any("enabled" in part or _any_part_is_on(part) for part in parts)


def _take(result: DeepSpeedJson, key: str, value: Any, source: str) -> None:
    if key == "steps_per_print" and _as_number(value) == math.inf:
        return  # never, which is the default
    if key in PASSED_KEYS:
        result.passed[key] = _checked(key, value, PASSED_KEYS[key], least=int(key == "steps_per_print"))
    elif key == "gradient_accumulation_steps":
        result.accumulation = Setting(key, _checked(key, value, int, least=1), source)
    elif key in NEUTRAL_VALUES:
        if NEUTRAL_VALUES[key] not in (_as_boolean(value), _as_number(value), str(value).lower()):
            raise UsageError(f"{key} {json.dumps(value)} is not built; use {json.dumps(NEUTRAL_VALUES[key])}")
    elif key in (_SUMS, _COMMUNICATION):
        _take_gradient_dtype(result, key, _dtype(key, value), source)
    else:
        result.settings += [Setting(dest, meant, source) for dest, meant in _flag_values(key, value).items()]


def _take_gradient_dtype(result: DeepSpeedJson, key: str, dtype: str, source: str) -> None:
    """Gradients that travel in half precision are summed in it too, which is DeepSpeed's default."""
    if key == _COMMUNICATION and dtype == "fp32":
        result.passed[key] = dtype
        return
    dest, values = CHOICE_KEYS[_SUMS]
    result.settings.append(Setting(dest, values[dtype], source))
    if dtype != "fp32":
        if (earlier := result.half_gradients) and earlier.dest != dtype:
            raise UsageError(f"{earlier.source} contradicts {source}; make them agree, or remove one")
        result.half_gradients = Setting(dtype, True, source)
        result.passed[_SUMS] = dtype


def _dtype(key: str, value: Any) -> str:
    for dtype, other_names in _DTYPE_NAMES.items():
        if str(value).lower() in (dtype, *other_names):
            return dtype
    raise UsageError(f"{key} {json.dumps(value)} is not built; use {' or '.join(_DTYPE_NAMES)}")


def _flag_values(key: str, value: Any) -> dict[str, Any]:
    """What one entry means, as values of flags."""
    if key in FLAG_KEYS:
        dest, kind = FLAG_KEYS[key]
        values = {dest: _checked(key, value, kind)}
        return {"fp16": False, "bf16": False, **values} if dest in ("fp16", "bf16") and values[dest] else values
    if key in CHOICE_KEYS:
        dest, choices = CHOICE_KEYS[key]
        choice = str(value).lower()
        if choice not in choices:
            raise UsageError(f"{key} {json.dumps(value)} is not built; use {' or '.join(choices)}")
        return {dest: choices[choice]}
    if key == "fp16.initial_scale_power":
        if (power := _checked(key, value, int)) > 127:
            raise UsageError(f"{key} {value} is too large; it is an exponent, so 16 gives a scale of 65536")
        return {"initial_loss_scale": 2**power}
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
    meant = _as_boolean(value) if kind is bool else _as_number(value)
    if kind is bool:
        fits = isinstance(meant, bool)
    else:
        fits = type(meant) in (int, float) and least <= meant < math.inf and kind(meant) == meant
    if not fits:
        expected = "true or false" if kind is bool else f"a {'whole ' if kind is int else ''}number, {least} or more"
        raise UsageError(f"{key} must be {expected}, not {json.dumps(value)}")
    return kind(meant)


def _as_boolean(value: Any) -> Any:
    """True or False for each of their spellings, and any other value as it is."""
    if value == 1 or str(value).lower() in _TRUE_WORDS:
        return True
    if value == 0 or str(value).lower() in _FALSE_WORDS:
        return False
    return value


def _as_number(value: Any) -> Any:
    """The number that a string holds, and any other value as it is."""
    if isinstance(value, str):
        with suppress(ValueError):
            return int(value) if value.isdecimal() else float(value)
    return value

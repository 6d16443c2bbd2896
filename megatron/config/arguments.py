"""Turns a command line, and the DeepSpeed JSON that it names, into the configs of a run."""

import argparse
import difflib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, TypeVar, get_type_hints

from megatron.config import limits
from megatron.config.deepspeed_json import DeepSpeedJson, Setting, deepspeed_options, read_deepspeed_json
from megatron.config.experts import EXPERT_FIELDS
from megatron.config.flags import FLAGS
from megatron.config.flags.script_flags import LEFT_TO_SCRIPTS, ExtraArgsProvider, script_parser
from megatron.config.longer_context import refuse_unread_flags
from megatron.config.lora import refuse_flags_without_rank
from megatron.config.model import ModelConfig
from megatron.config.rules import Config
from megatron.config.run import (
    DEFAULT_TOKENIZER,
    CheckpointConfig,
    OptimizerConfig,
    ParallelConfig,
    RunConfig,
)
from megatron.config.run.deepspeed_scheduler import DeepSpeedScheduler
from megatron.errors import UsageError

SYNONYMS = {
    "encoder_num_layers": "num_layers",
    "encoder_seq_length": "seq_length",
    "checkpoint_num_layers": "recompute_num_layers",
    "rotary_base": "rope_theta",
    "rotary_scaling_factor": "rope_scaling_factor",
    "deepscale": "deepspeed",
    "deepscale_config": "deepspeed_config",
}
SHORTHANDS = {
    "checkpoint_activations": ("recompute_granularity", "full"),
    "recompute_activations": ("recompute_granularity", "selective"),
    "use_rope_scaling": ("rope_scaling", "llama3"),
}
_USE_ROPE_SCALING_FACTOR = 8.0  # Megatron-LM's default
_REQUIRED = ("num_layers", "hidden_size", "num_attention_heads", "seq_length", "micro_batch_size", "lr")
_LOSS_SCALING = ("loss_scale", "initial_loss_scale", "min_loss_scale", "loss_scale_window", "hysteresis")
_RATE_SCHEDULE = ("min_lr", *(dest for dest in FLAGS if dest.startswith(("lr_decay_", "lr_warmup_"))))
_NOT_TYPED = object()
_Section = TypeVar("_Section", bound=Config)


def parse_run(argv: Sequence[str], world_size: int = 1) -> RunConfig:
    """The validated configs of the pretraining program."""
    return run_config_from_args(parse_pretrain_args(argv, world_size))


def parse_pretrain_args(argv: Sequence[str], world_size: int = 1) -> argparse.Namespace:
    return parse_args(argv, world_size, args_defaults={"tokenizer_type": DEFAULT_TOKENIZER})


def parse_args(
    argv: Sequence[str],
    world_size: int = 1,
    *,
    extra_args_provider: ExtraArgsProvider | None = None,
    args_defaults: Mapping[str, Any] | None = None,
    external_args: Mapping[str, Any] | None = None,
    ignore_unknown_args: bool = False,
) -> argparse.Namespace:
    """Every flag's value: as typed, else from the JSON, else its default, else (if that is None) `args_defaults`.

    `external_args` count as typed, and replace what was.
    The result also has `world_size`, `data_parallel_size`, `deepspeed_options`, `deepspeed_scheduler`,
    `deepspeed_curriculum`, and the names that were `given`.
    """
    parser, script_dests = script_parser(extra_args_provider)
    dests = [dest for dest in FLAGS if dest not in script_dests]
    # argparse leaves an attribute that is already there alone, which tells typed flags from defaults.
    args, unknown = parser.parse_known_args(argv, argparse.Namespace(**dict.fromkeys(dests, _NOT_TYPED)))
    if external_args:
        without_flag = [dest for dest in external_args if not hasattr(args, dest)]
        if without_flag:
            raise UsageError(f"external_args has {', '.join(without_flag)}, which no flag sets; see --help")
        vars(args).update(external_args)
    typed = {dest: getattr(args, dest) for dest in dests if getattr(args, dest) is not _NOT_TYPED}
    given = _with_aliases(typed)
    document = _read_json(given)

    given_values = {dest: setting.value for dest, setting in given.items()}
    for dest in dests:
        setattr(args, dest, given_values.get(dest, parser.get_default(dest)))
    for dest, value in (args_defaults or {}).items():
        if getattr(args, dest, None) is None:
            setattr(args, dest, value)
    _refuse_unknown_and_unbuilt(args, [] if ignore_unknown_args else unknown)

    args.world_size = world_size
    args.given = set(given)
    args.left_to_script = script_dests & LEFT_TO_SCRIPTS
    args.data_parallel_size = section(ParallelConfig, args, moe_expert_parallel_size=1).data_parallel_size
    args.deepspeed_options = deepspeed_options(document.passed, given_values)
    args.deepspeed_scheduler = _resolve_scheduler(document, given)
    args.deepspeed_curriculum = document.curriculum
    _resolve_batch_sizes(args, given, document.accumulation)
    _resolve_zero_stage(args, given)
    _resolve_data_folder(args)
    for dest in dests:
        limits.check(dest, getattr(args, dest))
    if args.loss_scale == 0:
        args.loss_scale = None  # dynamic
    if args.recompute_granularity == "full" and args.recompute_method is None:
        args.recompute_method = "uniform"
    return args


def checkpoint_config(args: argparse.Namespace) -> CheckpointConfig:
    return _build_config(CheckpointConfig, vars(args))


def section(config: type[_Section], args: argparse.Namespace, **changes: Any) -> _Section:
    """One config, from the flags that are named as its fields."""
    return _build_config(config, _for_configs(args) | changes)


def padded_vocab_size(args: argparse.Namespace) -> int | None:
    """Megatron-DeepSpeed's number of rows, over all TP ranks."""
    words = getattr(args, "true_vocab_size", None)
    if words is None:
        return None
    multiple = args.make_vocab_size_divisible_by * args.tensor_model_parallel_size
    return (words + multiple - 1) // multiple * multiple


def core_transformer_config_from_args(args: argparse.Namespace) -> ModelConfig:
    """The model that the flags describe. A `padded_vocab_size` that the script has set itself is all words."""
    padded = getattr(args, "padded_vocab_size", None)
    is_derived = padded is not None and padded == padded_vocab_size(args)
    return model_config(args, vocab_size=args.true_vocab_size if is_derived else padded)


def run_config_from_args(args: argparse.Namespace) -> RunConfig:
    return RunConfig(**sections_from_args(args))


def sections_from_args(args: argparse.Namespace) -> dict[str, Any]:
    """Gives each of a run's configs the flags that are named as its fields."""
    _check_required(args)
    # --vocab-size is an option of the tokenizer, and the tokenizer decides the model's vocabulary.
    model = model_config(args, vocab_size=None)
    others = {name: section(config, args) for name, config in get_type_hints(RunConfig).items() if name != "model"}
    return {"model": model, **others}


def model_config(args: argparse.Namespace, vocab_size: int | None) -> ModelConfig:
    """Flags that a checkpoint may complete are checked here, since it has been adopted by now."""
    values: dict[str, Any] = _for_configs(args) | {"vocab_size": vocab_size}
    given = values.get("given", ())  # a script may have made the namespace itself
    refuse_unread_flags(given, values.get("rope_scaling"), has_window=values.get("attention_window") is not None)
    refuse_flags_without_rank(given, values.get("lora_rank"))
    if values.get("rope_scaling") and values.get("rope_scaling_factor") is None:
        if not values.get("use_rope_scaling"):
            raise UsageError(
                f"--rope-scaling {args.rope_scaling} needs --rope-scaling-factor, since no model is loaded whose "
                "length would give it"
            )
        values["rope_scaling_factor"] = _USE_ROPE_SCALING_FACTOR
    if (period := values.get("no_rope_freq")) is not None:
        if "layers_without_rotary" in given:
            raise UsageError("--no-rope-freq and --layers-without-rotary each choose those layers; keep one")
        if not 1 <= period <= args.num_layers:
            raise UsageError(f"--no-rope-freq must be from 1 to --num-layers {args.num_layers}, not {period}")
        values["layers_without_rotary"] = tuple(range(period - 1, args.num_layers, period))
    return _build_config(ModelConfig, values)


def _add_setting(given: dict[str, Setting], setting: Setting) -> None:
    """A flag may be given in several ways, as long as they agree."""
    earlier = given.setdefault(setting.dest, setting)
    if earlier.value != setting.value:
        raise UsageError(f"{earlier.source} contradicts {setting.source}; make them agree, or remove one")


def _with_aliases(typed: Mapping[str, Any]) -> dict[str, Setting]:
    given = {dest: Setting(dest, value, FLAGS[dest].spell(value)) for dest, value in typed.items()}
    for alias, value in typed.items():
        if alias in SYNONYMS:
            _add_setting(given, Setting(SYNONYMS[alias], value, given[alias].source))
        elif alias in SHORTHANDS:
            _add_setting(given, Setting(*SHORTHANDS[alias], given[alias].source))
    # In Megatron-LM, --use-rope-scaling is an option of the type "rope".
    if typed.get("rope_type") == "yarn":
        _add_setting(given, Setting("rope_scaling", "yarn", given["rope_type"].source))
    elif typed.get("rope_type") == "rope" and "use_rope_scaling" not in typed:
        _add_setting(given, Setting("rope_scaling", None, given["rope_type"].source))
    return given


def _read_json(given: dict[str, Setting]) -> DeepSpeedJson:
    """Reads the JSON, if there is one, and adds its values to `given`."""
    if "deepspeed_config" not in given:
        return DeepSpeedJson()
    document = read_deepspeed_json(given["deepspeed_config"].value)
    fp16 = any(setting.dest == "fp16" and setting.value for setting in (*given.values(), *document.settings))
    contradictions = []
    for setting in document.settings:
        if setting.dest in _LOSS_SCALING and not fp16:
            continue
        if setting.dest in _LOSS_SCALING and "deepspeed" in given and given["deepspeed"].value:
            _overrule(given, setting)
        try:
            _add_setting(given, setting)
        except UsageError as contradiction:
            contradictions.append(str(contradiction))
    if contradictions:
        raise UsageError("\n".join(dict.fromkeys(contradictions)))
    half = document.half_gradients
    if half and not (half.dest in given and given[half.dest].value):
        raise UsageError(f'{half.source} needs --{half.dest}; add that, or use "fp32"')
    return document


def _overrule(given: dict[str, Setting], setting: Setting) -> None:
    """With --deepspeed, Megatron-DeepSpeed scales the loss as its JSON says, whatever the flags do."""
    typed = given.pop(setting.dest, setting)
    if typed.value != setting.value:
        warnings.warn(f"{setting.source} overrules {typed.source}, as in Megatron-DeepSpeed", stacklevel=1)


def _refuse_unknown_and_unbuilt(args: argparse.Namespace, unknown: Sequence[str]) -> None:
    """One error lists them all."""
    names = [name for flag in FLAGS.values() for name in flag.names]
    problems = []
    unknown_flags = [word.partition("=")[0] for word in unknown if word.startswith("--")]
    for name in unknown_flags:
        close = difflib.get_close_matches(name, names, n=1, cutoff=0.7)
        hint = f"did you mean {close[0]}?" if close else "see --help"
        problems.append(f"{name} is not a flag; {hint}")
    if unknown and not problems:
        problems.append(f"{' '.join(unknown)!r} belongs to no flag; see --help")
    for dest, flag in FLAGS.items():
        value = getattr(args, dest)
        if feature := flag.missing_feature(value):
            problems.append(f"{flag.spell(value)} is not built ({feature}); {feature.way_out}")
    if problems:
        raise UsageError("\n".join(problems))


def _resolve_batch_sizes(args: argparse.Namespace, given: Mapping[str, Setting], accumulation: Setting | None) -> None:
    """Global batch = micro-batch x accumulation steps x data-parallel ranks; any two of the first three will do."""
    steps = accumulation.value if accumulation else 1
    micro_batches = steps * args.data_parallel_size
    if accumulation and args.micro_batch_size is not None:  # a size that is only a default gives way
        if "global_batch_size" not in given:
            args.global_batch_size = None
        elif "micro_batch_size" not in given:
            args.micro_batch_size = None
    if args.global_batch_size is None:
        if args.micro_batch_size is not None:
            args.global_batch_size = args.micro_batch_size * micro_batches
        return
    if accumulation is None:
        return
    if args.micro_batch_size is None:
        args.micro_batch_size = max(1, args.global_batch_size // micro_batches)
    implied = args.micro_batch_size * micro_batches
    if implied != args.global_batch_size:
        setting = given.get("global_batch_size")
        source = setting.source if setting else f"a batch of {args.global_batch_size}"
        raise UsageError(
            f"{source} contradicts {accumulation.source}, which with --micro-batch-size {args.micro_batch_size} x "
            f"{args.data_parallel_size} data-parallel ranks makes {implied}; make them agree, or remove one"
        )


def _resolve_scheduler(document: DeepSpeedJson, given: Mapping[str, Setting]) -> DeepSpeedScheduler | None:
    """The rate has one schedule: the JSON's or the flags'."""
    if document.scheduler is None:
        return None
    scheduler, _, takes_warmup_flag = document.scheduler
    typed = {dest: given[dest] for dest in _RATE_SCHEDULE if dest in given}
    warmup = typed.pop("lr_warmup_iters", None) if takes_warmup_flag else None
    if typed:
        flags = ", ".join(each.source for each in typed.values())
        raise UsageError(
            f"the scheduler in {given['deepspeed_config'].value} and {flags} "
            "each set the learning rate's schedule; keep one. Megatron-DeepSpeed follows the flags, so remove the "
            "section to keep the rates of a job from there"
        )
    if takes_warmup_flag and warmup is None:
        raise UsageError('scheduler.params.warmup_num_steps "auto" needs --lr-warmup-iters; add that, or give a number')
    return replace(scheduler, warmup_num_steps=max(1, warmup.value)) if warmup else scheduler


def _resolve_zero_stage(args: argparse.Namespace, given: Mapping[str, Setting]) -> None:
    needing_zero = [dest for dest in ("cpu_optimizer", "use_distributed_optimizer") if getattr(args, dest)]
    if args.zero_stage is None:
        args.zero_stage = 1 if args.deepspeed or needing_zero else OptimizerConfig.zero_stage
    elif needing_zero and args.zero_stage == 0 and "zero_stage" in given:
        dest = needing_zero[0]
        source = given[dest].source if dest in given else FLAGS[dest].names[0]
        raise UsageError(f"{source} needs ZeRO, but {given['zero_stage'].source} turns it off; use stage 1, 2 or 3")


def _resolve_data_folder(args: argparse.Namespace) -> None:
    folder = args.aml_data_download_path
    if folder is None:
        return
    if not args.data_path:
        raise UsageError(f"--aml-data-download-path {folder} applies only to --data-path; give that, or remove it")
    args.data_path = list(args.data_path)
    is_blend = len(args.data_path) > 1 and _is_number(args.data_path[0])
    paths = slice(1, None, 2) if is_blend else slice(None)
    args.data_path[paths] = [f"{folder}/{path}" for path in args.data_path[paths]]


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


def _check_required(args: argparse.Namespace) -> None:
    missing = [FLAGS[dest].names[0] for dest in (*_REQUIRED, "tokenizer_type") if getattr(args, dest) is None]
    learned_positions = args.add_position_embedding and not args.use_rotary_position_embeddings
    if learned_positions and args.max_position_embeddings is None:
        missing.append("--max-position-embeddings")
    if args.train_iters is None and args.train_samples is None and args.train_tokens is None:
        missing.append("one of --train-iters, --train-samples and --train-tokens")
    if missing:
        hint = ""
        if args.load and not args.finetune and args.num_layers is None:
            hint = f". --load {args.load} holds no checkpoint to take them from; for a model on the hub, add --finetune"
        raise UsageError(f"required flags are missing: {', '.join(missing)}{hint}")
    # ModelConfig reads 0 as "derive it".
    for dest in ("num_key_value_heads", "kv_channels", "ffn_hidden_size", "max_position_embeddings"):
        if getattr(args, dest) == 0:
            raise UsageError(f"{FLAGS[dest].names[0]} must be a positive whole number, not 0")


def _for_configs(args: argparse.Namespace) -> dict[str, Any]:
    """The values, without a script's own flags that only share a name with ours, or the experts' in a dense model."""
    left_out = set(getattr(args, "left_to_script", ()))  # a script may have made the namespace itself
    if getattr(args, "num_experts", None) is None or set(_as_list(args.num_experts)) == {1}:
        left_out |= {*EXPERT_FIELDS, "moe_expert_parallel_size"}
    return {dest: value for dest, value in vars(args).items() if dest not in left_out}


def _as_list(value: int | Sequence[int]) -> list[int]:
    return [value] if isinstance(value, int) else list(value)


def _build_config(config: type[_Section], values: Mapping[str, Any]) -> _Section:
    """Builds a config from the values that are named as its fields. None leaves a field's own default."""
    chosen = {}
    for field in fields(config):
        value = values.get(field.name)
        if value is not None:
            chosen[field.name] = tuple(value) if isinstance(value, list) else value
    return config(**chosen)

"""Turns a command line, and the DeepSpeed JSON that it names, into the configs of a run."""

import argparse
import copy
import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any, TypeVar, get_type_hints

from megatron.config import limits
from megatron.config.deepspeed_json import DeepSpeedJson, Setting, deepspeed_options, read_deepspeed_json
from megatron.config.flags import FLAGS, SECTIONS, Flag, Kind
from megatron.config.model import EXECUTION_FIELDS, ModelConfig
from megatron.config.rules import Config
from megatron.config.run import DEFAULT_TOKENIZER, CheckpointConfig, ParallelConfig, RunConfig, TokenizerConfig
from megatron.errors import Parser, UsageError

ExtraArgsProvider = Callable[[argparse.ArgumentParser], argparse.ArgumentParser | None]

SYNONYMS = {
    "encoder_num_layers": "num_layers",
    "encoder_seq_length": "seq_length",
    "checkpoint_num_layers": "recompute_num_layers",
    "deepscale": "deepspeed",
    "deepscale_config": "deepspeed_config",
}
SHORTHANDS = {
    "checkpoint_activations": ("recompute_granularity", "full"),
    "recompute_activations": ("recompute_granularity", "selective"),
}
_REQUIRED = ("num_layers", "hidden_size", "num_attention_heads", "seq_length", "micro_batch_size", "lr")
_LOSS_SCALING = ("loss_scale", "initial_loss_scale", "min_loss_scale", "loss_scale_window", "hysteresis")
# How and in what precision a model is computed is the run's own choice, and the tokenizer has a say in the vocabulary.
_NOT_ADOPTED = (*EXECUTION_FIELDS, "fp16", "bf16", "make_vocab_size_divisible_by", "vocab_size")
_UNTYPED = object()
_Section = TypeVar("_Section", bound=Config)


def parse_run(argv: Sequence[str], world_size: int = 1) -> RunConfig:
    """The validated configs of the pretraining program."""
    return run_config_from_args(parse_pretrain_args(argv, world_size))


def parse_pretrain_args(argv: Sequence[str], world_size: int = 1) -> argparse.Namespace:
    return parse_args(argv, world_size, args_defaults={"tokenizer_type": DEFAULT_TOKENIZER})


def adopt(args: argparse.Namespace, model: ModelConfig, tokenizer: TokenizerConfig | None) -> str:
    """Take from a checkpoint what the flags leave unsaid about the model, and its tokenizer unless they name one.

    The result tells the user what was taken.
    """
    stored = {name: value for name, value in asdict(model).items() if name not in _NOT_ADOPTED}
    if "hidden_dropout" in args.given:
        del stored["embedding_dropout"]  # which has no flag, and then follows that one
    if model.rotary_channels and (model.max_position_embeddings or 0) < (args.seq_length or 0):
        stored["max_position_embeddings"] = args.seq_length  # rotary has no table that could end
    if tokenizer and not args.given & {"tokenizer_type", "vocab_file", "merge_file", "tokenizer_model"}:
        stored |= asdict(tokenizer)
    taken = {name: value for name, value in stored.items() if name not in args.given}
    vars(args).update(taken)
    return _describe_adopted(taken)


def _describe_adopted(taken: Mapping[str, Any]) -> str:
    """The dropout, and whatever else differs from its default."""
    defaults = {field.name: field.default for config in (ModelConfig, TokenizerConfig) for field in fields(config)}
    shown = [
        FLAGS[name].spell(value) if name in FLAGS else f"{name}={value}"
        for name, value in taken.items()
        if value != defaults[name] or name in ("attention_dropout", "hidden_dropout")
    ]
    return f"taken from the checkpoint: {' '.join(shown) or 'nothing, since the flags say it all'}"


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
    The result also has `world_size`, `data_parallel_size`, `deepspeed_options`, and the names that were `given`.
    """
    parser = build_parser()
    if extra_args_provider:
        parser = extra_args_provider(parser) or parser
    # argparse leaves an attribute that is already there alone, which tells typed flags from defaults.
    args, unknown = parser.parse_known_args(argv, argparse.Namespace(**dict.fromkeys(FLAGS, _UNTYPED)))
    if external_args:
        without_flag = [dest for dest in external_args if not hasattr(args, dest)]
        if without_flag:
            raise UsageError(f"external_args has {', '.join(without_flag)}, which no flag sets; see --help")
        vars(args).update(external_args)
    typed = {dest: getattr(args, dest) for dest in FLAGS if getattr(args, dest) is not _UNTYPED}
    given = _with_aliases(typed)
    document = _read_json(given)

    vars(args).update({dest: given[dest].value if dest in given else parser.get_default(dest) for dest in FLAGS})
    for dest, value in (args_defaults or {}).items():
        if getattr(args, dest, None) is None:
            setattr(args, dest, value)
    _refuse(args, [] if ignore_unknown_args else unknown)

    args.world_size, args.given = world_size, set(given)
    args.data_parallel_size = _fill(ParallelConfig, vars(args)).data_parallel_size
    args.deepspeed_options = deepspeed_options(document.passed, {dest: given[dest].value for dest in given})
    _settle_batch_sizes(args, given, document.accumulation)
    _settle_zero_stage(args, given)
    for dest in FLAGS:
        limits.check(dest, getattr(args, dest))
    args.loss_scale = args.loss_scale or None
    if args.recompute_granularity == "full":
        args.recompute_method = args.recompute_method or "uniform"
    return args


def checkpoint_config(args: argparse.Namespace) -> CheckpointConfig:
    return _fill(CheckpointConfig, vars(args))


def section(config: type[_Section], args: argparse.Namespace, **changes: Any) -> _Section:
    """One config, from the flags that are named as its fields."""
    return _fill(config, vars(args) | changes)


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
    return section(ModelConfig, args, vocab_size=args.true_vocab_size if is_derived else padded)


def run_config_from_args(args: argparse.Namespace) -> RunConfig:
    """Gives each config the flags that are named as its fields."""
    _check_required(args)
    # --vocab-size is an option of the tokenizer, and the tokenizer decides the model's vocabulary.
    model = section(ModelConfig, args, vocab_size=None)
    others = {name: section(config, args) for name, config in get_type_hints(RunConfig).items() if name != "model"}
    return RunConfig(model=model, **others)


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(usage="%(prog)s FLAGS", description="Train a GPT or Llama model.", allow_abbrev=False)
    for title, flags in SECTIONS.items():
        group = parser.add_argument_group(title)
        for flag in flags:
            if flag.type is None:
                options: dict[str, Any] = {"action": "store_const", "const": not flag.default}
            else:
                metavar = None if flag.choices else flag.type.__name__.upper()
                options = {"type": flag.type, "nargs": flag.nargs, "choices": flag.choices, "metavar": metavar}
            group.add_argument(
                *flag.names, dest=flag.dest, default=copy.copy(flag.default), help=_help(flag), **options
            )
    return parser


def show_only(parser: argparse.ArgumentParser, dests: Sequence[str]) -> None:
    """Leave the other flags out of --help. argparse has no public list of them."""
    for action in parser._actions:
        if action.dest in FLAGS and action.dest not in dests:
            action.help = argparse.SUPPRESS


def _help(flag: Flag) -> str:
    default = "" if flag.type is None or flag.default in (None, "") else f" (default: {flag.default})"
    return {
        Kind.BUILT: f"{flag.note}{default}",
        Kind.NO_OP: f"No effect. {flag.note}",
        Kind.SETTING: f"No effect. A setting of {flag.note}",
        Kind.REFUSED: f"Not built: {flag.note}",
    }[flag.kind]


def _give(given: dict[str, Setting], setting: Setting) -> None:
    earlier = given.setdefault(setting.dest, setting)
    if earlier.value != setting.value:
        raise UsageError(f"{earlier.source} contradicts {setting.source}; make them agree, or remove one")


def _with_aliases(typed: Mapping[str, Any]) -> dict[str, Setting]:
    given = {dest: Setting(dest, value, FLAGS[dest].spell(value)) for dest, value in typed.items()}
    for alias, value in typed.items():
        if alias in SYNONYMS:
            _give(given, Setting(SYNONYMS[alias], value, given[alias].source))
        elif alias in SHORTHANDS:
            _give(given, Setting(*SHORTHANDS[alias], given[alias].source))
    return given


def _read_json(given: dict[str, Setting]) -> DeepSpeedJson:
    """Reads the JSON, if there is one, and adds its values to `given`."""
    if "deepspeed_config" not in given:
        return DeepSpeedJson()
    document = read_deepspeed_json(given["deepspeed_config"].value)
    fp16 = any(setting.dest == "fp16" and setting.value for setting in (*given.values(), *document.settings))
    contradictions = []
    for setting in document.settings:
        try:
            if fp16 or setting.dest not in _LOSS_SCALING:
                _give(given, setting)
        except UsageError as contradiction:
            contradictions.append(str(contradiction))
    if contradictions:
        raise UsageError("\n".join(dict.fromkeys(contradictions)))
    half = document.half_gradients
    if half and not (half.dest in given and given[half.dest].value):
        raise UsageError(f'{half.source} needs --{half.dest}; add that, or use "fp32"')
    return document


def _refuse(args: argparse.Namespace, unknown: Sequence[str]) -> None:
    """Reports every flag that is unknown or not built."""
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


def _settle_batch_sizes(args: argparse.Namespace, given: Mapping[str, Setting], accumulation: Setting | None) -> None:
    """Global batch = micro-batch x accumulation steps x data-parallel ranks; any two of the first three will do."""
    micro, whole, ranks = args.micro_batch_size, args.global_batch_size, args.data_parallel_size
    micro_batches = ranks * (accumulation.value if accumulation else 1)
    if whole is None:
        args.global_batch_size = None if micro is None else micro * micro_batches
    elif accumulation:
        if micro is None:
            args.micro_batch_size = micro = max(1, whole // micro_batches)
        if micro * micro_batches != whole:
            source = given["global_batch_size"].source if "global_batch_size" in given else f"a batch of {whole}"
            raise UsageError(
                f"{source} contradicts {accumulation.source}, which with --micro-batch-size {micro} x {ranks} "
                f"data-parallel ranks makes {micro * micro_batches}; make them agree, or remove one"
            )


def _settle_zero_stage(args: argparse.Namespace, given: Mapping[str, Setting]) -> None:
    switches = [dest for dest in ("cpu_optimizer", "use_distributed_optimizer") if getattr(args, dest)]
    needs = [given[dest].source if dest in given else FLAGS[dest].names[0] for dest in switches]
    if args.zero_stage is None:
        args.zero_stage = 1 if args.deepspeed or needs else 0
    elif needs and args.zero_stage == 0 and "zero_stage" in given:
        raise UsageError(f"{needs[0]} needs ZeRO, but {given['zero_stage'].source} turns it off; use stage 1, 2 or 3")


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


def _fill(config: type[_Section], values: Mapping[str, Any]) -> _Section:
    """Builds a config from the values that are named as its fields. None leaves a field's own default."""
    chosen = {}
    for field in fields(config):
        value = values.get(field.name)
        if value is not None:
            chosen[field.name] = tuple(value) if isinstance(value, list) else value
    return config(**chosen)

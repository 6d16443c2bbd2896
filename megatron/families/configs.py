"""Translates transformers' configs to ModelConfig and back. Here is the part that is the same for all families."""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.families import FAMILIES, find_family, gpt_style, rotary
from megatron.families.family import Family, Fields
from megatron.families.settings import Settings, require

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_RENAMED = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "num_hidden_layers": "num_layers",
    "num_attention_heads": "num_attention_heads",
    "max_position_embeddings": "max_position_embeddings",
    "initializer_range": "init_method_std",
}
_SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# transformers acts on these in a config of any family. With the values here they change nothing.
_NEUTRAL: Mapping[str, tuple[object, ...]] = {
    "quantization_config": (None,),
    "is_causal": (None, True),
    "is_encoder_decoder": (None, False),
    "add_cross_attention": (None, False),
    "tie_last_hidden_states": (None, True),
    "pruned_heads": (None, {}),
    "kv_sharing_modes": (None,),
}
_CACHE_WINDOWS = ("sliding_window", "attention_chunk_size")
# An export does not inherit these: they may contradict its context, or name code that it does not hold.
_NOT_INHERITED = (*rotary.TOP_LEVEL_KEYS, *_CACHE_WINDOWS, "auto_map")


def parse(document: Mapping[str, Any]) -> "PreTrainedConfig":
    """transformers' own reading of a config.json, which knows the defaults and the older spellings."""
    _refuse_multimodal(document)
    find_family(document.get("model_type"))
    from transformers import AutoConfig  # slow to import

    try:
        return AutoConfig.for_model(**copy.deepcopy(dict(document)))  # it edits the nested settings
    except Exception as error:  # its validators raise many kinds
        raise UsageError(f"transformers rejects the config: {str(error).splitlines()[-1].strip()}") from error


def _refuse_multimodal(document: Mapping[str, Any]) -> None:
    text_config = document.get("text_config")
    text_type = text_config.get("model_type") if isinstance(text_config, Mapping) else None
    if str(text_type) in FAMILIES and str(document.get("model_type")) not in FAMILIES:
        raise UsageError(
            f"model_type {document.get('model_type')!r} is not supported, but its {text_type} text model is; save that "
            "alone with transformers' AutoModel.from_pretrained(SOURCE).language_model.save_pretrained(FOLDER), "
            "and save the tokenizer there too"
        )


def read_config(theirs: "PreTrainedConfig", *, refuse_unknown: bool = True) -> ModelConfig:
    """The same model in our terms. A setting that Lockstep cannot follow is refused by name."""
    if getattr(theirs, "is_heterogeneous", False):
        raise UsageError("per_layer_config is not supported; Lockstep's layers share their settings")
    settings = Settings(theirs)
    values = read_fields(find_family(theirs.model_type), settings)
    if refuse_unknown:
        settings.refuse_unknown()
    return ModelConfig(**{name: value for name, value in values.items() if value is not None})


def read_fields(family: Family, settings: Settings) -> Fields:
    """A value of None stands for the default of ModelConfig's field."""
    settings.accept(*family.harmless, *family.untrainable)
    for name, neutral in _NEUTRAL.items():
        settings.require(name, *neutral)
    _refuse_custom_code(family, settings)
    values = {ours: settings.get(name) for name, ours in {**_RENAMED, **family.renamed}.items()}
    values["untie_embeddings_and_output_weights"] = not settings["tie_word_embeddings"]
    values |= family.read(settings)
    if values.get("embedding_dropout") == values.get("hidden_dropout"):
        values["embedding_dropout"] = None
    _refuse_cache_windows(settings)
    return values


def _refuse_custom_code(family: Family, settings: Settings) -> None:
    """An entry of auto_map reads MODULE.CLASS, or REPOSITORY--MODULE.CLASS."""
    auto_map = settings.get("auto_map") or {}
    if isinstance(auto_map, Mapping):
        entries = [str(entry) for name, entry in auto_map.items() if name != "AutoTokenizer"]
        if all(entry.rpartition("--")[2].partition(".")[0] in family.adopted_code for entry in entries):
            return
    raise UsageError(f"auto_map {auto_map!r} is not supported; Lockstep does not run a model's own code")


def _refuse_cache_windows(settings: Settings) -> None:
    """transformers' cache drops old keys by these settings, even in a family whose attention has no window."""
    family_reads_layer_types = settings.is_known("layer_types")
    layer_types = settings.get("layer_types")
    if layer_types is not None:  # it overrides the other two settings
        if not family_reads_layer_types:
            for kind in layer_types:
                require("layer_types", kind, "full_attention")
        return
    for name in _CACHE_WINDOWS:
        if settings.is_known(name):
            continue
        size = settings.get(name)
        if size and size < settings["max_position_embeddings"]:
            raise UsageError(
                f"{name} {size} is not supported: in this family transformers applies it to the cache but not to "
                "attention; remove it from the config"
            )


def untrainable_settings(document: Mapping[str, Any]) -> list[str]:
    """Each setting of a config.json that Lockstep cannot follow in training, with its value."""
    family = FAMILIES.get(str(document.get("model_type")))
    return [f"{name} {document[name]!r}" for name in family.untrainable if document.get(name)] if family else []


def _check_scaling(family: Family, config: ModelConfig) -> None:
    if config.rope_scaling not in (None, *family.scalings):
        raise UsageError(
            f"{family.model_class} cannot state rope_scaling {config.rope_scaling}, only {', '.join(family.scalings)}"
        )


def write_config(family: Family, config: ModelConfig, original: Mapping[str, Any]) -> "PreTrainedConfig":
    """As much of `config` as the family can express, with the other settings of the `original` config.json."""
    _check_scaling(family, config)
    if original.get("model_type") == family.model_type:
        # In transformers' present spelling, so that no older one can contradict what is set below.
        inherited = parse(original).to_diff_dict()
        document = {name: value for name, value in inherited.items() if name not in _NOT_INHERITED}
    else:
        document = {name: original.get(name) for name in _SPECIAL_IDS}
    document |= {name: getattr(config, ours) for name, ours in {**_RENAMED, **family.renamed}.items()}
    document |= {
        "model_type": family.model_type,
        "architectures": [family.model_class],
        "dtype": config.params_dtype,
        "tie_word_embeddings": not config.untie_embeddings_and_output_weights,
        "max_position_embeddings": rotary.context_length(config),
    }
    for name, value in family.write(config).items():
        # The original's name for an activation stays, since each of transformers' versions of it rounds differently.
        if not gpt_style.are_same_gelu(document.get(name), value):
            document[name] = value
    return parse(document)

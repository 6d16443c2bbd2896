"""Translates transformers' configs to ModelConfig and back. Here is the part that is the same for all families."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.families import find_family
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
    "auto_map": (None,),
    "is_causal": (None, True),
    "is_encoder_decoder": (None, False),
    "add_cross_attention": (None, False),
    "tie_last_hidden_states": (None, True),
    "pruned_heads": (None, {}),
    "kv_sharing_modes": (None,),
}


def parse(document: Mapping[str, Any]) -> "PreTrainedConfig":
    """transformers' own reading of a config.json, which knows the defaults and the older spellings."""
    find_family(document.get("model_type"))
    from transformers import AutoConfig  # slow to import

    try:
        return AutoConfig.for_model(**document)
    except Exception as error:  # its validators raise many kinds
        raise UsageError(f"transformers rejects the config: {str(error).splitlines()[-1].strip()}") from error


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
    settings.accept(*family.harmless)
    for name, neutral in _NEUTRAL.items():
        settings.require(name, *neutral)
    values = {ours: settings.get(name) for name, ours in {**_RENAMED, **family.renamed}.items()}
    values["untie_embeddings_and_output_weights"] = not settings["tie_word_embeddings"]
    values |= family.read(settings)
    if values.get("embedding_dropout") == values.get("hidden_dropout"):
        values["embedding_dropout"] = None
    _refuse_cache_windows(settings)
    return values


def _refuse_cache_windows(settings: Settings) -> None:
    """transformers' cache drops old keys by these settings, even in a family whose attention has no window."""
    family_reads_layer_types = settings.is_known("layer_types")
    layer_types = settings.get("layer_types")
    if layer_types is not None:  # it overrides the other two settings
        if not family_reads_layer_types:
            for kind in layer_types:
                require("layer_types", kind, "full_attention")
        return
    for name in ("sliding_window", "attention_chunk_size"):
        if settings.is_known(name):
            continue
        size = settings.get(name)
        if size and size < settings["max_position_embeddings"]:
            raise UsageError(
                f"{name} {size} is not supported: in this family transformers applies it to the cache but not to "
                "attention; remove it from the config"
            )


def write_config(family: Family, config: ModelConfig, original: Mapping[str, Any]) -> "PreTrainedConfig":
    """As much of `config` as the family can express, with the other settings of the `original` config.json."""
    if original.get("model_type") == family.model_type:
        # In transformers' present spelling, so that no older one can contradict what is set below.
        document = parse(original).to_diff_dict()
    else:
        document = {name: original.get(name) for name in _SPECIAL_IDS}
    document |= {name: getattr(config, ours) for name, ours in {**_RENAMED, **family.renamed}.items()}
    document |= {
        "model_type": family.model_type,
        "architectures": [family.model_class],
        "dtype": config.params_dtype,
        "tie_word_embeddings": not config.untie_embeddings_and_output_weights,
        "max_position_embeddings": config.max_position_embeddings or 2048,
    }
    return parse(document | family.write(config))

"""Mistral: a sliding window in every layer, or in none."""

from collections.abc import Collection

from megatron.config import ModelConfig
from megatron.families import llama_style, rotary
from megatron.families.family import Family, Fields
from megatron.families.settings import Settings, require


def _read(settings: Settings) -> Fields:
    window = settings["sliding_window"]
    # AutoModel loads a config with layer_types as a Ministral, which follows them. MistralForCausalLM ignores them.
    for kind in settings.get("layer_types") or ():
        require("Mistral's layer_types", kind, "sliding_attention" if window else "full_attention")
    return llama_style.read(settings) | {"attention_window": window}


def _write(config: ModelConfig) -> Fields:
    return rotary.write(config) | {"sliding_window": config.attention_window}


def _overrides_tokenizer(tokenizer_class: str, files: Collection[str]) -> bool:
    """AutoTokenizer uses its generic class, which is right only if tokenizer.json holds all the rules."""
    is_generic = tokenizer_class in ("TokenizersBackend", "PreTrainedTokenizerFast")
    return not is_generic and "tokenizer.json" not in files


FAMILY = Family(
    model_type="mistral",
    model_class="MistralForCausalLM",
    renamed=llama_style.RENAMED,
    read=_read,
    write=_write,
    write_legacy=rotary.write_legacy,
    base_model="model",
    modules=llama_style.MODULES,
    buffers=llama_style.BUFFERS,
    overrides_tokenizer=_overrides_tokenizer,
)

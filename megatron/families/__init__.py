"""The Hugging Face model families. Conversion, injection and the hybrid engine know them only through this table."""

from importlib import import_module

from megatron.errors import UsageError
from megatron.families.family import Family

# Each row is a module of this package that defines `FAMILY`. An export tries them in this order.
_TABLE = (
    "gpt2",
    "gpt_neo",
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma3_text",
    "phi3",
    "olmo2",
    "olmo3",
    "smollm3",
    "gpt_neox",
    "mixtral",
    "qwen2_moe",
    "qwen3_moe",
    "olmoe",
)
_LOADED: list[Family] = [import_module(f"{__name__}.{module}").FAMILY for module in _TABLE]
FAMILIES = {family.model_type: family for family in _LOADED}


def find_family(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UsageError(f"model_type {model_type!r} is not supported; Lockstep reads {', '.join(FAMILIES)}")
    return FAMILIES[model_type]

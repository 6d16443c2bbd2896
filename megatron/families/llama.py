"""Llama: a bias in every linear layer, or in none."""

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.families import llama_style, rotary
from megatron.families.family import Family, Fields
from megatron.families.settings import Settings


def _read(settings: Settings) -> Fields:
    settings.require("rope_interleaved", None, False)  # nanotron writes it
    attention_bias, mlp_bias = settings["attention_bias"], settings["mlp_bias"]
    if attention_bias != mlp_bias:
        raise UsageError(f"attention_bias {attention_bias} with mlp_bias {mlp_bias} is not supported")
    return llama_style.read(settings) | {"add_bias_linear": attention_bias}


def _write(config: ModelConfig) -> Fields:
    return rotary.write(config) | {"attention_bias": config.add_bias_linear, "mlp_bias": config.add_bias_linear}


FAMILY = Family(
    model_type="llama",
    model_class="LlamaForCausalLM",
    renamed=llama_style.RENAMED,
    harmless=("is_llama_config",),
    read=_read,
    write=_write,
    write_legacy=rotary.write_legacy,
    base_model="model",
    modules=llama_style.MODULES,
    buffers=llama_style.BUFFERS,
)

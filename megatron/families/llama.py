"""Llama: a bias in every linear layer, or in none."""

from megatron.config import ModelConfig
from megatron.families import llama_style, rotary
from megatron.families.family import Family, Fields
from megatron.families.settings import Settings


def _read(settings: Settings) -> Fields:
    settings.require("rope_interleaved", None, False)  # nanotron writes it
    return llama_style.read(settings) | llama_style.read_biases(settings) | rotary.read(settings)


def _write(config: ModelConfig) -> Fields:
    return rotary.write(config) | llama_style.write_biases(config)


FAMILY = Family(
    model_type="llama",
    model_class="LlamaForCausalLM",
    renamed=llama_style.RENAMED,
    harmless=("is_llama_config",),
    read=_read,
    write=_write,
    write_legacy=rotary.write_legacy,
    export_notes=rotary.export_notes,
    base_model="model",
    modules=llama_style.MODULES,
    buffers=llama_style.BUFFERS,
)

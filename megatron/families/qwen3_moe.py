"""Qwen3-MoE: a Qwen3 with experts, and a window in every layer or in none."""

from megatron.config import ModelConfig
from megatron.families import experts, llama_style, rotary
from megatron.families.family import Family, Fields
from megatron.families.settings import Settings


def _read(settings: Settings) -> Fields:
    llama_style.refuse_attention_bias(settings)
    # Some published files state what this family always does.
    settings.require("qkv_bias", None, False)
    settings.require("use_qk_norm", None, True)
    settings.require("shared_expert_intermediate_size", None, 0)
    fields = llama_style.read(settings) | rotary.read(settings) | experts.read_qwen(settings)
    return fields | {"qk_layernorm": True, "attention_window": settings["sliding_window"]}


def _write(config: ModelConfig) -> Fields:
    return {
        **rotary.write(config),
        **experts.write_qwen(config),
        "num_local_experts": max(config.num_experts),  # the name under which transformers 5 saves num_experts
        "use_sliding_window": config.windows is not None,
        "sliding_window": config.attention_window,
    }


FAMILY = Family(
    model_type="qwen3_moe",
    model_class="Qwen3MoeForCausalLM",
    renamed=experts.RENAMED,
    # transformers folds use_sliding_window into sliding_window, and this model does not read max_window_layers.
    harmless=(*experts.HARMLESS, "use_sliding_window", "max_window_layers"),
    read=_read,
    write=_write,
    write_legacy=lambda config: rotary.write_legacy(config) | {"num_experts": max(config.num_experts)},
    export_notes=rotary.export_notes,
    base_model="model",
    modules=llama_style.MODULES | llama_style.QK_NORMS | experts.MODULES,
    loaded_modules=experts.STACKED,
    buffers=llama_style.BUFFERS,
)

"""OLMoE: experts in every layer, norms before each branch, and over all heads of the queries and the keys."""

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.families import experts, llama_style, rotary
from megatron.families.family import Family, Fields
from megatron.families.settings import Settings


def _read(settings: Settings) -> Fields:
    llama_style.refuse_attention_bias(settings)
    settings.require("clip_qkv", None)
    head_size = settings.get("head_dim")
    if head_size and head_size * settings["num_attention_heads"] != settings["hidden_size"]:
        raise UsageError(f"head_dim {head_size} is not supported: OLMoE's heads together are hidden_size wide")
    routing = experts.read(settings, "num_experts", settings["norm_topk_prob"])
    return llama_style.read(settings) | rotary.read(settings) | routing | {"qk_layernorm_all_heads": True}


def _write(config: ModelConfig) -> Fields:
    return {
        **rotary.write(config),
        "num_experts": max(config.num_experts),
        "norm_topk_prob": config.renormalizes_experts,
        "intermediate_size": config.expert_width,
    }


FAMILY = Family(
    model_type="olmoe",
    model_class="OlmoeForCausalLM",
    renamed=experts.RENAMED,
    harmless=experts.HARMLESS,
    read=_read,
    write=_write,
    write_legacy=rotary.write_legacy,
    export_notes=rotary.export_notes,
    base_model="model",
    modules=experts.MODULES | llama_style.QK_NORMS,
    loaded_modules=experts.STACKED,
    buffers=llama_style.BUFFERS,
)

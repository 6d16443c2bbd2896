"""Mixtral: a Mistral with experts in every layer, whose weights for a token sum to 1."""

from megatron.config import ModelConfig
from megatron.families import experts, llama_style, rotary
from megatron.families.family import ROUTER, Family, Fields
from megatron.families.settings import Settings


def _read(settings: Settings) -> Fields:
    routing = experts.read(settings, "num_local_experts", renormalizes=True)
    window = {"attention_window": settings["sliding_window"]}
    return llama_style.read(settings) | rotary.read(settings) | routing | window


def _write(config: ModelConfig) -> Fields:
    return {
        **rotary.write(config),
        "sliding_window": config.attention_window,
        "num_local_experts": max(config.num_experts),
        "intermediate_size": config.expert_width,
    }


FAMILY = Family(
    model_type="mixtral",
    model_class="MixtralForCausalLM",
    renamed=experts.RENAMED,
    harmless=experts.HARMLESS,
    untrainable=("router_jitter_noise",),
    read=_read,
    write=_write,
    write_legacy=rotary.write_legacy,
    export_notes=rotary.export_notes,
    base_model="model",
    modules={
        **experts.MODULES,
        ROUTER: "layers.{}.block_sparse_moe.gate",
        "mlp.experts.gate": "layers.{}.block_sparse_moe.experts.{}.w1",
        "mlp.experts.up": "layers.{}.block_sparse_moe.experts.{}.w3",
        "mlp.experts.down": "layers.{}.block_sparse_moe.experts.{}.w2",
    },
    loaded_modules=experts.STACKED,
    buffers=llama_style.BUFFERS,
    overrides_tokenizer=llama_style.generic_tokenizer_differs,
)

"""Qwen2-MoE: a Qwen2 whose expert layers also have a shared expert, with a gate."""

from megatron.config import ModelConfig
from megatron.families import experts, llama_style, rotary, windows
from megatron.families.family import SHARED_GATE, Family, Fields
from megatron.families.settings import Settings


def _read(settings: Settings) -> Fields:
    return {
        **llama_style.read(settings),
        **rotary.read(settings),
        **windows.read_layer_types(settings),
        **experts.read_qwen(settings),
        "add_qkv_bias": settings["qkv_bias"],
        "moe_shared_expert_intermediate_size": settings.positive("shared_expert_intermediate_size"),
        "moe_shared_expert_gate": True,
    }


def _write(config: ModelConfig) -> Fields:
    return {
        **rotary.write(config),
        **windows.write_switched_layer_types(config),
        **experts.write_qwen(config),
        "qkv_bias": config.qkv_bias,
        "shared_expert_intermediate_size": config.shared_expert_width or config.expert_width,
    }


def _export_notes(config: ModelConfig) -> list[str]:
    notes = rotary.export_notes(config)
    if config.windows:
        notes.append("readers that do not know layer_types may give other layers a window")
    return notes


FAMILY = Family(
    model_type="qwen2_moe",
    model_class="Qwen2MoeForCausalLM",
    renamed=experts.RENAMED,
    # transformers folds the last two into sliding_window and layer_types.
    harmless=(*experts.HARMLESS, "use_sliding_window", "max_window_layers"),
    read=_read,
    write=_write,
    write_legacy=rotary.write_legacy,
    export_notes=_export_notes,
    base_model="model",
    modules={
        **llama_style.MODULES,
        **experts.MODULES,
        "shared_expert.mlp.gate": "layers.{}.mlp.shared_expert.gate_proj",
        "shared_expert.mlp.up": "layers.{}.mlp.shared_expert.up_proj",
        "shared_expert.mlp.down": "layers.{}.mlp.shared_expert.down_proj",
        SHARED_GATE: "layers.{}.mlp.shared_expert_gate",
    },
    loaded_modules=experts.STACKED,
    buffers=llama_style.BUFFERS,
)

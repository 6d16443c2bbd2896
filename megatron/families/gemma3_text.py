"""Gemma 3's text model: zero-centred norms on both sides of a branch, GeGLU, and windows with their own rotary base."""

from megatron.config import ModelConfig
from megatron.families import gpt_style, llama_style, rotary, windows
from megatron.families.family import Family, Fields
from megatron.families.settings import Settings


def _read(settings: Settings) -> Fields:
    settings.require("attn_logit_softcapping", None)
    settings.require("final_logit_softcapping", None)
    settings.require("use_bidirectional_attention", None, False)
    llama_style.refuse_attention_bias(settings)
    layers = windows.read_layer_types(settings) | rotary.read_by_layer_kind(settings)
    return {
        **llama_style.read_without_activation(settings),
        **layers,
        "geglu": True,
        "openai_gelu": gpt_style.is_tanh_gelu(settings, "hidden_activation"),
        "qk_layernorm": True,
        "norm_placement": "both",
        "apply_layernorm_1p": True,
        "embedding_scale": settings.positive("hidden_size") ** 0.5,
        "attention_scale": settings.positive("query_pre_attn_scalar") ** -0.5,
        "attention_dropout": settings["attention_dropout"] or 0.0,
    }


def _write(config: ModelConfig) -> Fields:
    return {
        **rotary.write_by_layer_kind(config),
        **windows.write_layer_types(config),
        "hidden_activation": "gelu_pytorch_tanh" if config.activation == "geglu_tanh" else "gelu",
        "query_pre_attn_scalar": max(1, round(config.score_scale**-2)),  # transformers takes only an integer
    }


def _write_legacy(config: ModelConfig) -> Fields:
    return rotary.write_legacy(config) | {"rope_local_base_freq": float(config.rope_local_theta or config.rope_theta)}


FAMILY = Family(
    model_type="gemma3_text",
    model_class="Gemma3ForCausalLM",
    renamed=llama_style.RENAMED,
    harmless=(
        "sliding_window_pattern",  # transformers expands it into layer_types
        "hidden_act",  # the first Gemma's name for the activation, which this model does not read
    ),
    read=_read,
    write=_write,
    write_legacy=_write_legacy,
    export_notes=rotary.export_notes_by_layer_kind,
    base_model="model",
    modules={
        **llama_style.MODULES,
        **llama_style.QK_NORMS,
        **llama_style.OUTPUT_NORMS,
        "mlp_norm": "layers.{}.pre_feedforward_layernorm",
    },
    buffers=llama_style.BUFFERS,
)

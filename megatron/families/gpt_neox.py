"""GPT-NeoX and Pythia: a parallel residual, partial rotary, and each head's query, key and value side by side."""

from megatron.config import ModelConfig
from megatron.families import gpt_style, rotary
from megatron.families.family import Family, Fields
from megatron.families.settings import Settings


def _read(settings: Settings) -> Fields:
    settings.require("attention_bias", True)  # the MLP always has biases
    settings.require("head_dim", None, settings["hidden_size"] // settings["num_attention_heads"])
    return rotary.read(settings, partial=True) | {"bias_gelu_fusion": gpt_style.is_tanh_gelu(settings, "hidden_act")}


def _write(config: ModelConfig) -> Fields:
    return rotary.write(config, partial=True) | {"hidden_act": gpt_style.gelu_name(config)}


def _write_legacy(config: ModelConfig) -> Fields:
    own_names = {"rotary_emb_base": float(config.rope_theta), "rotary_pct": float(config.rotary_percent)}
    return rotary.write_legacy(config) | own_names


FAMILY = Family(
    model_type="gpt_neox",
    model_class="GPTNeoXForCausalLM",
    renamed={
        "intermediate_size": "ffn_hidden_size",
        "layer_norm_eps": "layernorm_epsilon",
        "attention_dropout": "attention_dropout",
        "hidden_dropout": "hidden_dropout",
        "use_parallel_residual": "parallel_residual",
    },
    read=_read,
    write=_write,
    write_legacy=_write_legacy,
    export_notes=rotary.export_notes,
    base_model="gpt_neox",
    head_in_files="embed_out",
    modules={
        "word_embeddings": "embed_in",
        "final_norm": "final_layer_norm",
        "attention_norm": "layers.{}.input_layernorm",
        **dict.fromkeys(("attention.query", "attention.key", "attention.value"), "layers.{}.attention.query_key_value"),
        "attention.output": "layers.{}.attention.dense",
        "mlp_norm": "layers.{}.post_attention_layernorm",
        "mlp.up": "layers.{}.mlp.dense_h_to_4h",
        "mlp.down": "layers.{}.mlp.dense_4h_to_h",
    },
    interleaved=True,
    buffers=(".attention.bias", ".attention.masked_bias", ".rotary_emb.inv_freq"),
)

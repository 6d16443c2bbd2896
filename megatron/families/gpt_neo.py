"""GPT-Neo: unscaled attention scores, no QKV bias, and a window in some layers."""

from megatron.config import ModelConfig
from megatron.families import gpt_style
from megatron.families.family import Family, Fields
from megatron.families.settings import Settings
from megatron.families.windows import read_windows, write_layer_kinds


def _read(settings: Settings) -> Fields:
    windows = read_windows(settings, "window_size", "attention_layers", local="local", full="global")
    return gpt_style.read(settings) | windows | {"attention_scale": 1.0, "add_qkv_bias": False}


def _write(config: ModelConfig) -> Fields:
    kinds = write_layer_kinds(config, local="local", full="global")
    return gpt_style.write(config) | {
        "num_layers": config.num_layers,
        "window_size": config.attention_window or 256,
        "attention_types": [[kinds, 1]],
        "attention_layers": kinds,
        "embed_dropout": gpt_style.embedding_dropout(config),
    }


FAMILY = Family(
    model_type="gpt_neo",
    model_class="GPTNeoForCausalLM",
    renamed={
        "intermediate_size": "ffn_hidden_size",
        "layer_norm_epsilon": "layernorm_epsilon",
        "attention_dropout": "attention_dropout",
        "resid_dropout": "hidden_dropout",
        "embed_dropout": "embedding_dropout",
    },
    harmless=("attention_types",),  # transformers expands it into attention_layers
    read=_read,
    write=_write,
    base_model="transformer",
    modules={
        **gpt_style.MODULES,
        "attention.query": "h.{}.attn.attention.q_proj",
        "attention.key": "h.{}.attn.attention.k_proj",
        "attention.value": "h.{}.attn.attention.v_proj",
        "attention.output": "h.{}.attn.attention.out_proj",
    },
    buffers=(".attn.attention.bias", ".attn.attention.masked_bias", ".attn.bias", ".attn.masked_bias"),
    always_causal=True,
)

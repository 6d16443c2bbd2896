"""GPT-2: Q, K and V in one matrix, and every matrix of a layer stored as [inputs, outputs]."""

from megatron.config import ModelConfig
from megatron.families import gpt_style
from megatron.families.family import Family, Fields
from megatron.families.settings import Settings


def _read(settings: Settings) -> Fields:
    settings.require("scale_attn_by_inverse_layer_idx", None, False)
    return gpt_style.read(settings) | {"attention_scale": None if settings["scale_attn_weights"] else 1.0}


def _write(config: ModelConfig) -> Fields:
    return gpt_style.write(config) | {
        "scale_attn_weights": config.attention_scale != 1,
        "embd_pdrop": gpt_style.embedding_dropout(config),
    }


FAMILY = Family(
    model_type="gpt2",
    model_class="GPT2LMHeadModel",
    renamed={
        "n_inner": "ffn_hidden_size",
        "layer_norm_epsilon": "layernorm_epsilon",
        "attn_pdrop": "attention_dropout",
        "resid_pdrop": "hidden_dropout",
        "embd_pdrop": "embedding_dropout",
    },
    harmless=(
        "reorder_and_upcast_attn",  # it changes only the rounding
        # transformers' GPT-2 reads none of the rest.
        *("n_special", "predict_special_tokens"),  # left from before transformers 3
        *("apply_query_key_layer_scaling", "normalize_attention_scores"),  # left by conversions from NeMo
        *("hidden_act", "intermediate_size"),  # in transformers' tiny test models
    ),
    read=_read,
    write=_write,
    base_model="transformer",
    modules={
        **gpt_style.MODULES,
        "attention.query": "h.{}.attn.c_attn",
        "attention.key": "h.{}.attn.c_attn",
        "attention.value": "h.{}.attn.c_attn",
        "attention.output": "h.{}.attn.c_proj",
    },
    transposed=True,
    buffers=(".attn.bias", ".attn.masked_bias"),
)

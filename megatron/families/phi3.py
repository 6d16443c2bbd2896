"""Phi-3 and Phi-4: fused projections, partial rotary, LongRoPE, and a window in every layer or in none."""

from megatron.config import ModelConfig
from megatron.families import llama_style, rotary
from megatron.families.family import Family, Fields
from megatron.families.settings import Settings


def _read(settings: Settings) -> Fields:
    # Phi-4-mini's files have these. transformers reads none of them, and computes what these values say.
    settings.require("full_attn_mod", None, 1)
    settings.require("interpolate_factor", None, 1)
    settings.require("lm_head_bias", None, False)
    return {
        **llama_style.read(settings),
        **rotary.read(settings, partial=True),
        "attention_window": settings["sliding_window"],
        "hidden_dropout": settings["resid_pdrop"],
        "embedding_dropout": 0.0,
    }


def _write(config: ModelConfig) -> Fields:
    is_scaled = config.rope_scaling is not None
    original_length = config.rope_original_max_position_embeddings if is_scaled else rotary.context_length(config)
    return rotary.write(config, partial=True) | {
        rotary.ORIGINAL_LENGTH: original_length,
        "sliding_window": config.attention_window,
        "resid_pdrop": config.hidden_dropout,
    }


def _write_legacy(config: ModelConfig) -> Fields:
    fields = rotary.write_legacy(config)
    fields[rotary.PARTIAL] = float(config.rotary_percent)
    if config.rope_scaling and rotary.has_implied_factor(config) and config.rope_attention_factor is None:
        # transformers 4 rejects a scaling with any other key.
        scaling = fields["rope_scaling"]
        fields["rope_scaling"] = {name: scaling[name] for name in ("type", "short_factor", "long_factor")}
    return fields


def _export_notes(config: ModelConfig) -> list[str]:
    if config.rope_scaling and config.rope_attention_factor is not None:
        return ["transformers 4 rejects an attention_factor in this family; load the export with transformers 5"]
    return rotary.export_notes(config)


FAMILY = Family(
    model_type="phi3",
    model_class="Phi3ForCausalLM",
    renamed=llama_style.RENAMED,
    harmless=("embd_pdrop",),  # transformers' model has no dropout after the embedding
    adopted_code=("configuration_phi3", "modeling_phi3"),
    scalings=("longrope",),  # transformers takes this family's "yarn" for LongRoPE, and rejects the others
    rereads_for_longrope=True,
    read=_read,
    write=_write,
    write_legacy=_write_legacy,
    export_notes=_export_notes,
    base_model="model",
    modules={
        **llama_style.MODULES,
        **dict.fromkeys(("attention.query", "attention.key", "attention.value"), "layers.{}.self_attn.qkv_proj"),
        **dict.fromkeys(("mlp.gate", "mlp.up"), "layers.{}.mlp.gate_up_proj"),
    },
    buffers=llama_style.BUFFERS,
    overrides_tokenizer=llama_style.generic_tokenizer_differs,
)

"""What OLMo's families have in common: norms after each branch, and over all heads of the queries and the keys."""

from megatron.families import llama_style
from megatron.families.family import Fields
from megatron.families.settings import Settings

MODULES = {
    **{name: path for name, path in llama_style.MODULES.items() if name not in ("attention_norm", "mlp_norm")},
    **llama_style.QK_NORMS,
    **llama_style.OUTPUT_NORMS,
}


def read(settings: Settings) -> Fields:
    llama_style.refuse_attention_bias(settings)
    return llama_style.read(settings) | {"norm_placement": "after", "qk_layernorm_all_heads": True}

"""What the families with rotary positions, RMSNorm and a gated MLP have in common."""

from megatron.families import rotary
from megatron.families.family import Fields
from megatron.families.settings import Settings

RENAMED = {
    "intermediate_size": "ffn_hidden_size",
    "num_key_value_heads": "num_key_value_heads",
    "head_dim": "kv_channels",
    "rms_norm_eps": "layernorm_epsilon",
    "attention_dropout": "attention_dropout",
}
MODULES = {
    "word_embeddings": "embed_tokens",
    "final_norm": "norm",
    "attention_norm": "layers.{}.input_layernorm",
    "attention.query": "layers.{}.self_attn.q_proj",
    "attention.key": "layers.{}.self_attn.k_proj",
    "attention.value": "layers.{}.self_attn.v_proj",
    "attention.output": "layers.{}.self_attn.o_proj",
    "mlp_norm": "layers.{}.post_attention_layernorm",
    "mlp.gate": "layers.{}.mlp.gate_proj",
    "mlp.up": "layers.{}.mlp.up_proj",
    "mlp.down": "layers.{}.mlp.down_proj",
}
BUFFERS = (".rotary_emb.inv_freq",)


def read(settings: Settings) -> Fields:
    settings.require("hidden_act", "silu", "swish")
    # Llama's keys are often copied into the others' configs. The tensors show whether there really are biases.
    settings.accept("pretraining_tp", "attention_bias", "mlp_bias", "bias")
    return {
        "normalization": "rmsnorm",
        "swiglu": True,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "embedding_padding_id": _padding_id(settings),
        **rotary.read(settings),
    }


def _padding_id(settings: Settings) -> int | None:
    """These families give the padding token's row of the embedding no gradient. A negative id counts from the end."""
    token, size = settings["pad_token_id"], settings["vocab_size"]
    return token % size if token is not None and -size <= token < size else None

"""What the families with rotary positions, RMSNorm and a gated MLP have in common."""

from collections.abc import Collection

from megatron.config import ModelConfig
from megatron.errors import UsageError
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
QK_NORMS = {"attention.query_norm": "layers.{}.self_attn.q_norm", "attention.key_norm": "layers.{}.self_attn.k_norm"}
OUTPUT_NORMS = {
    "attention_output_norm": "layers.{}.post_attention_layernorm",
    "mlp_output_norm": "layers.{}.post_feedforward_layernorm",
}
BUFFERS = (".rotary_emb.inv_freq",)


def read(settings: Settings) -> Fields:
    settings.require("hidden_act", "silu", "swish")
    return read_without_activation(settings) | {"swiglu": True}


def read_without_activation(settings: Settings) -> Fields:
    # Llama's keys are often copied into the others' configs. The tensors show whether there really are biases.
    settings.accept("pretraining_tp", "attention_bias", "mlp_bias", "bias")
    return {
        "normalization": "rmsnorm",
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "embedding_padding_id": _padding_id(settings),
    }


def read_biases(settings: Settings) -> Fields:
    """For a family that has a switch for attention's biases and one for the MLP's. Lockstep has one for both."""
    attention_bias, mlp_bias = settings["attention_bias"], settings["mlp_bias"]
    if attention_bias != mlp_bias:
        raise UsageError(f"attention_bias {attention_bias} with mlp_bias {mlp_bias} is not supported")
    return {"add_bias_linear": attention_bias}


def write_biases(config: ModelConfig) -> Fields:
    return {"attention_bias": config.add_bias_linear, "mlp_bias": config.add_bias_linear}


def refuse_attention_bias(settings: Settings) -> None:
    """For a family whose MLP never has biases. Attention's output projection cannot have one alone."""
    settings.require("attention_bias", False)


def generic_tokenizer_differs(tokenizer_class: str, files: Collection[str]) -> bool:
    """Beside some families AutoTokenizer uses its generic class, which needs all the rules in tokenizer.json."""
    is_generic = tokenizer_class in ("TokenizersBackend", "PreTrainedTokenizerFast")
    return not is_generic and "tokenizer.json" not in files


def _padding_id(settings: Settings) -> int | None:
    """These families give the padding token's row of the embedding no gradient. A negative id counts from the end."""
    token, size = settings["pad_token_id"], settings["vocab_size"]
    return token % size if token is not None and -size <= token < size else None

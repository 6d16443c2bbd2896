"""What the families with learned positions, LayerNorm and a GELU MLP have in common."""

from megatron.config import ModelConfig
from megatron.families.family import Fields
from megatron.families.settings import Settings

MODULES = {
    "word_embeddings": "wte",
    "position_embeddings": "wpe",
    "final_norm": "ln_f",
    "attention_norm": "h.{}.ln_1",
    "mlp_norm": "h.{}.ln_2",
    "mlp.up": "h.{}.mlp.c_fc",
    "mlp.down": "h.{}.mlp.c_proj",
}
_TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate")
_EXACT_GELUS = ("gelu", "gelu_python")


def read(settings: Settings) -> Fields:
    activation = settings.require("activation_function", *_TANH_GELUS, *_EXACT_GELUS)
    return {"bias_gelu_fusion": activation in _TANH_GELUS}


def write(config: ModelConfig) -> Fields:
    return {"activation_function": "gelu_new" if config.activation == "gelu_tanh" else "gelu"}


def embedding_dropout(config: ModelConfig) -> float:
    return config.hidden_dropout if config.embedding_dropout is None else config.embedding_dropout

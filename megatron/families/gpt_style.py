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
    return {"bias_gelu_fusion": is_tanh_gelu(settings, "activation_function")}


def write(config: ModelConfig) -> Fields:
    return {"activation_function": gelu_name(config)}


def is_tanh_gelu(settings: Settings, name: str) -> bool:
    """Which form of GELU the setting `name` chooses. Any other activation is refused."""
    return settings.require(name, *_TANH_GELUS, *_EXACT_GELUS) in _TANH_GELUS


def gelu_name(config: ModelConfig) -> str:
    return "gelu_new" if config.activation == "gelu_tanh" else "gelu"


def are_same_gelu(name: object, other: object) -> bool:
    return any(name in names and other in names for names in (_TANH_GELUS, _EXACT_GELUS))


def embedding_dropout(config: ModelConfig) -> float:
    return config.hidden_dropout if config.embedding_dropout is None else config.embedding_dropout

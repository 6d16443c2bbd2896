"""How many weights a model's matrices have, and the arithmetic that they cost."""

from megatron.config import ModelConfig
from megatron.config.lora import TARGETS
from megatron.errors import UsageError


def flops_per_token(model: ModelConfig, seq_length: int) -> int:
    """The matrix products of one forward and backward pass, without recomputation or vocabulary padding."""
    weights = dense_weights(model) + len(model.expert_layers) * model.topk * _mlp_weights(model, model.expert_width)
    attention = seq_length * model.num_attention_heads * model.kv_channels  # scores and values, each half the square
    # A multiplication and an addition, once forward and twice backward. A frozen matrix gets no gradient of its own.
    by_weights = 4 * weights + 6 * _adapter_weights(model) if model.lora_rank else 6 * weights
    return by_weights + 6 * model.num_layers * attention


def dense_weights(model: ModelConfig) -> int:
    """Of the matrices that multiply every token."""
    if model.vocab_size is None:
        raise UsageError("counting FLOPs needs the model's vocab_size; set it from the tokenizer")
    heads = 2 * model.num_attention_heads + 2 * model.num_key_value_heads
    outputs = model.num_layers * heads * model.kv_channels + sum(model.experts_by_layer or ()) + model.vocab_size
    return model.hidden_size * outputs + _mlp_weights(model, sum(_mlp_widths(model)))


def expert_weights(model: ModelConfig) -> int:
    """Of all routed experts."""
    return sum(model.experts_by_layer or ()) * _mlp_weights(model, model.expert_width)


def _mlp_weights(model: ModelConfig, width: int) -> int:
    return model.hidden_size * width * (3 if model.is_gated else 2)


def _mlp_widths(model: ModelConfig) -> list[int]:
    """Of each layer's plain MLP or shared expert, or 0."""
    layers = range(model.num_layers)
    return [model.shared_expert_width if model.experts_in(layer) else model.ffn_hidden_size for layer in layers]


def _adapter_weights(model: ModelConfig) -> int:
    hidden, total = model.hidden_size, 0
    queries, keys = model.num_attention_heads * model.kv_channels, model.num_key_value_heads * model.kv_channels
    for ffn in _mlp_widths(model):
        inputs = {"attention.output": queries, "mlp.down": ffn}
        outputs = {"attention.query": queries, "attention.key": keys, "attention.value": keys}
        outputs |= {"mlp.gate": ffn, "mlp.up": ffn}
        targets = [target for target in model.adapter_targets if ffn or not target.startswith("mlp.")]
        total += sum(inputs.get(target, hidden) for target in targets)
        total += sum(outputs.get(part, hidden) for target in targets for part in TARGETS[target])
    return model.lora_rank * total

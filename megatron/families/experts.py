"""What the families with experts have in common."""

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.families import llama_style
from megatron.families.family import ROUTER, Fields
from megatron.families.settings import Settings

RENAMED = {**llama_style.RENAMED, "num_experts_per_tok": "topk", "router_aux_loss_coef": "moe_loss_coeff"}
HARMLESS = ("output_router_logits",)  # the default of a call. An injected model refuses it when it is called
MODULES = {
    **{name: path for name, path in llama_style.MODULES.items() if not name.startswith("mlp.")},
    ROUTER: "layers.{}.mlp.gate",
    "mlp.experts.gate": "layers.{}.mlp.experts.{}.gate_proj",
    "mlp.experts.up": "layers.{}.mlp.experts.{}.up_proj",
    "mlp.experts.down": "layers.{}.mlp.experts.{}.down_proj",
}
STACKED = {
    ROUTER: "layers.{}.mlp.gate",
    "mlp.experts.gate": "layers.{}.mlp.experts.gate_up_proj",
    "mlp.experts.up": "layers.{}.mlp.experts.gate_up_proj",
    "mlp.experts.down": "layers.{}.mlp.experts.down_proj",
}


def read(settings: Settings, count_name: str, renormalizes: bool) -> Fields:
    """For experts in every layer. `count_name` is the setting that says how many a layer has."""
    count, topk = settings[count_name], settings.positive("num_experts_per_tok")
    if not isinstance(count, int) or count < 2:  # transformers does not check it under its second name
        raise UsageError(f"{count_name} {count!r} is not supported; a layer with a router needs at least 2 experts")
    if topk > count:
        raise UsageError(f"num_experts_per_tok {topk} is more than {count_name}, {count}; lower it")
    return {"num_experts": (count,), "expert_interval": 1, "moe_router_pre_softmax": not renormalizes}


def read_qwen(settings: Settings) -> Fields:
    """Qwen's models may have plain MLPs between their expert layers, and so have a width for each."""
    step, layers = settings.positive("decoder_sparse_step"), range(settings["num_hidden_layers"])
    plain = tuple(index for index in layers if index in settings["mlp_only_layers"])
    if set(layers[step - 1 :: step]) <= set(plain):
        raise UsageError(
            f"decoder_sparse_step {step} with mlp_only_layers {list(plain)} is not supported: no layer has experts"
        )
    return read(settings, "num_experts", settings["norm_topk_prob"]) | {
        "expert_interval": step,
        "layers_without_experts": plain or None,
        "moe_ffn_hidden_size": settings.positive("moe_intermediate_size"),
    }


def write_qwen(config: ModelConfig) -> Fields:
    step = config.expert_interval
    plain = {index for index in range(step - 1, config.num_layers, step) if not config.experts_in(index)}
    return {
        "num_experts": max(config.num_experts),
        "norm_topk_prob": config.renormalizes_experts,
        "decoder_sparse_step": step,
        "mlp_only_layers": sorted(plain.union(config.layers_without_experts or ())),
        "moe_intermediate_size": config.expert_width,
    }


def routing_notes(config: ModelConfig) -> list[str]:
    """How transformers' routing differs from this model's."""
    notes = []
    if config.has_experts and config.moe_token_dropping:
        notes.append("this model's experts drop the tokens beyond their capacity; transformers will drop none")
    if config.has_experts and config.samples_second_expert:
        notes.append("this model samples each token's second expert; transformers will take the second best")
    return notes

"""The `args` that Megatron-DeepSpeed saves with its weights: what they say, and what an export must say."""

from argparse import Namespace
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from megatron.checkpointing.megads.files import Save
from megatron.checkpointing.megads.places import SEPARATE, Sharding
from megatron.checkpointing.source import lost_in_export
from megatron.config import ModelConfig
from megatron.config.experts import RoutingConfig
from megatron.config.flags import FLAGS
from megatron.config.run import TokenizerConfig
from megatron.errors import UsageError

# The flags from which upstream builds the model that a checkpoint's weights must fit.
MODEL_FLAGS = (
    "num_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "kv_channels",
    "ffn_hidden_size",
    "max_position_embeddings",
    "normalization",
    "layernorm_epsilon",
    "apply_layernorm_1p",
    "swiglu",
    "openai_gelu",
    "bias_gelu_fusion",
    "add_bias_linear",
    "add_position_embedding",
    "use_rotary_position_embeddings",
    "rope_theta",
    "rotary_percent",
    "untie_embeddings_and_output_weights",
    "make_vocab_size_divisible_by",
)
# The fields of ModelConfig that upstream has too. It would ignore any other, even one that Lockstep has a flag for.
_UPSTREAM_FIELDS = (
    *MODEL_FLAGS,
    "vocab_size",
    "attention_dropout",
    "hidden_dropout",
    "init_method_std",
    "fp16",
    "bf16",
)
# Those of a model with experts. Older saves lack some, and ran as the flags' defaults do.
_EXPERT_FIELDS = ("expert_interval", "topk", "mlp_type", *(field.name for field in fields(RoutingConfig)))
# Upstream's options for other models, and the values that leave them off.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "num_experts_switch": (),
    "squared_relu": (False,),
    "apply_residual_connection_post_layernorm": (False,),
    "retro_add_retriever": (False,),
    "decoder_num_layers": (),
    "position_embedding_type": ("absolute", "learned_absolute"),
}
_FPDT_OPTIONS = [name for name in FLAGS if name.startswith("ds_sequence_parallel_fpdt")]


def model_config(args: Namespace, vocab_size: int) -> ModelConfig:
    saved = vars(args)
    for name, neutral in NEUTRAL.items():
        if saved.get(name) not in (None, *neutral):
            raise UsageError(f"the checkpoint was trained with {name} {saved[name]}, which is not supported")
    values = {name: saved[name] for name in _UPSTREAM_FIELDS if saved.get(name) is not None}
    if saved.get("apply_layernorm_1p") and saved.get("normalization") == "rmsnorm":
        raise UsageError(
            "apply_layernorm_1p with rmsnorm is not supported in Megatron-DeepSpeed's format, whose RMSNorm ignores it"
        )
    values["embedding_padding_id"] = saved.get("embedding_padding_id")
    if saved.get("ds_sequence_parallel_fpdt"):
        values |= {"swiglu": False, "openai_gelu": True}  # its MLP knows no other activation
    return ModelConfig(**{**values, **_expert_fields(saved), "vocab_size": vocab_size})


def _expert_fields(saved: dict[str, Any]) -> dict[str, Any]:
    counts = saved.get("num_experts") or 1
    counts = (counts,) if isinstance(counts, int) else tuple(counts)
    if set(counts) == {1}:
        return {}
    values = {name: FLAGS[name].default if saved.get(name) is None else saved[name] for name in _EXPERT_FIELDS}
    if values["mlp_type"] != "residual":  # upstream takes any other word for the default
        values["mlp_type"] = "standard"
    return values | {"num_experts": counts}


def _expert_args(config: ModelConfig) -> dict[str, Any]:
    if not config.has_experts:
        return {}
    counts = list(config.num_experts)
    if config.layers_without_experts:
        layers = range(config.expert_interval - 1, config.num_layers, config.expert_interval)
        counts = [config.experts_in(layer) or 1 for layer in layers]
    return {"num_experts": counts} | {name: getattr(config, name) for name in _EXPERT_FIELDS}


def expert_flags(args: Namespace) -> str:
    """Those that differ from their defaults, as they are typed."""
    names = ("num_experts", *_EXPERT_FIELDS, "enable_expert_tensor_parallelism")
    values = {name: getattr(args, name) for name in names}
    return " ".join(FLAGS[name].spell(value) for name, value in values.items() if value != FLAGS[name].default)


def routing_notes(config: ModelConfig) -> list[str]:
    settings = ["moe_token_dropping"] if config.moe_token_dropping else []
    if config.samples_second_expert:
        settings.append("moe_top2_2nd_expert_sampling")
    if not settings:
        return []
    return [f"it was trained with {' and '.join(settings)}, so its output varies even in evaluation unless that is off"]


def tokenizer_config(args: Namespace) -> TokenizerConfig | None:
    """The run's tokenizer, if the files that it names are still there."""
    saved: dict[str, Any] = {field.name: getattr(args, field.name, None) for field in fields(TokenizerConfig)}
    needs = {"NullTokenizer": (), "ByteTokenizer": (), "GPT2BPETokenizer": ("vocab_file", "merge_file")}
    files = needs.get(saved["tokenizer_type"] or "", ("tokenizer_model",))
    if not all(saved[name] and Path(saved[name]).exists() for name in files):
        return None
    saved["trust_remote_code"] = False  # only the user may allow a repository's code to run
    return TokenizerConfig(**{name: value for name, value in saved.items() if value is not None})


def qkv_layout(save: Save) -> tuple[str, str]:
    """The layout, and the clue that gave it away. Upstream changed it twice and recorded it once."""
    saved = vars(save.args)
    if "layers.0.self_attention.key_value.weight" in save.shards[0]:
        return SEPARATE, "queries are stored apart from keys and values"
    if "qkv_layout" in saved:
        return saved["qkv_layout"], "Lockstep recorded it"
    if save.version < 2:
        return "by-channel" if save.version else "concatenated", f"checkpoint_version is {save.version}"
    if "ds_sequence_parallel_fpdt" not in saved:
        return "interleaved", "its args are from before December 2024"
    if _was_converted(save):
        return "interleaved", "hf2megads_weight_converter.py wrote it"
    if _has_grouped_heads(save) and not saved["ds_sequence_parallel_fpdt"]:
        return "interleaved", "only that layout could be trained with grouped heads"
    return "concatenated", "its args are from December 2024 or later"


def rotary_fault(save: Save) -> str | None:
    """How the run's rotary was wrong, if it was."""
    saved = vars(save.args)
    if "qkv_layout" in saved:  # Lockstep wrote it
        return saved.get("rotary_fault")
    # The faults came with FPDT's options, and spare FPDT itself.
    is_affected = saved.get("use_rotary_position_embeddings") and saved.get("ds_sequence_parallel_fpdt") is False
    if not is_affected or _was_converted(save) or _has_grouped_heads(save):
        return None
    if saved.get("ds_sequence_parallel_size", 1) == 1 and not saved.get("force_ds_sequence_parallel"):
        return "turned queries and keys by the cosine of each angle"
    return None if saved.get("use_flash_attn") else "applied no rotary under Ulysses without flash attention"


def _was_converted(save: Save) -> bool:
    return save.iteration == 0 and (save.folder.name == "global_step0" or hasattr(save.args, "hf_ckpt_dir"))


def _has_grouped_heads(save: Save) -> bool:
    return getattr(save.args, "num_key_value_heads", None) not in (None, save.args.num_attention_heads)


def export_args(sharding: Sharding, pp: int, tokenizer: TokenizerConfig | None, fault: str | None) -> Namespace:
    config = sharding.config
    values = {name: flag.default for name, flag in FLAGS.items()}
    if sharding.layout == "interleaved":
        values = {name: value for name, value in values.items() if name not in _FPDT_OPTIONS}  # as in those releases
    values |= {name: getattr(config, name) for name in _UPSTREAM_FIELDS} | _expert_args(config)
    values["enable_expert_tensor_parallelism"] = config.has_experts and sharding.tp > 1
    values |= {"vocab_size": None, **(asdict(tokenizer) if tokenizer else {})}
    values |= {
        "encoder_num_layers": config.num_layers,
        "add_position_embedding": config.learned_positions,
        "bias_gelu_fusion": config.activation == "gelu_tanh" and not config.openai_gelu,
        "params_dtype": config.params_dtype,
        "padded_vocab_size": sharding.padded_vocab_size,
        "tensor_model_parallel_size": sharding.tp,
        "pipeline_model_parallel_size": pp,
        "consumed_train_samples": 0,
        "consumed_valid_samples": 0,
        # Upstream ignores these four.
        "embedding_padding_id": config.embedding_padding_id,
        "qkv_layout": sharding.layout,
        "true_vocab_size": config.vocab_size,
        "rotary_fault": fault,
    }
    if config.normalization == "rmsnorm":
        values["apply_layernorm_1p"] = False  # only its LayerNorm has the option
    args = Namespace(**values)
    lost = lost_in_export(config, model_config(args, config.vocab_size or 0))
    if lost:
        named = ", ".join(f"{name} {ours}" for name, (ours, _) in lost.items())
        raise UsageError(f"Megatron-DeepSpeed has no option for this model's {named}; use --to native, or try --to hf")
    return args

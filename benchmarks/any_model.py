"""Tries init_sequence_parallel on a tiny model of every causal class in transformers, and prints each verdict.

python benchmarks/any_model.py [MODEL_TYPE ...]
"""

import sys
import warnings
from collections import Counter
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import megatron
from megatron.errors import UsageError
from megatron.parallel.mesh import Mesh

MOST_PARAMETERS = 20_000_000
SMALL = {
    512: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd embedding_size word_embed_proj_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    32: """intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim decoder_ffn_dim
        ffn_hidden_size intermediate_size_mlp""",
    16: "head_dim d_head v_head_dim qk_head_dim global_head_dim kv_lora_rank q_lora_rank",
    4: """num_hidden_layers num_layers n_layer n_layers decoder_layers num_attention_heads n_head n_heads
        decoder_attention_heads num_key_value_heads num_experts num_local_experts n_routed_experts""",
    2: "num_experts_per_tok",
    1: "n_group topk_group pad_token_id bos_token_id eos_token_id",
}
SIZES = {name: size for size, names in SMALL.items() for name in names.split()} | {"is_decoder": True}


def shrunk(settings: dict[str, Any]) -> dict[str, Any]:
    """Only sizes change, so a feature that is on by default stays on."""
    layers = settings.get("num_hidden_layers")
    sizes = dict(SIZES)
    if "qk_rope_head_dim" in settings:  # latent attention, whose value heads may be smaller than its query heads
        sizes["head_dim"] = 8
        if settings.get("v_head_dim") != (settings["qk_rope_head_dim"] or 0) + (settings.get("qk_nope_head_dim") or 0):
            sizes["v_head_dim"] = 8
    small = {}
    for name, value in settings.items():
        if name == "per_layer_config":
            continue
        if isinstance(value, dict):
            value = shrunk(value)
        elif name in sizes and (value is None or isinstance(value, int)):
            value = sizes[name]
        elif isinstance(value, list) and len(value) == layers:
            value = value[: SIZES["num_hidden_layers"]]
        small[name] = value
    return small


def tiny_model(model_type: str) -> transformers.PreTrainedModel:
    default = transformers.AutoConfig.for_model(model_type)
    config = type(default).from_dict(shrunk(default.to_dict()))
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        model.eval()(torch.arange(2, 6)[None], use_cache=False)
    return model


def verdict(model_type: str) -> tuple[str, str]:
    try:
        model = tiny_model(model_type)
    except Exception as error:  # the sizes above do not suit every class
        return "not built", f"{type(error).__name__}: {error}"
    try:
        obstacles = megatron.init_sequence_parallel(model, Mesh.single()).forward.obstacles
    except UsageError as error:
        return "refused", str(error)
    return "accepted", f"but not with {' or '.join(obstacles)}" if obstacles else ""


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    counts: Counter[str] = Counter()
    for model_type in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        result, reason = verdict(model_type)
        counts[result] += 1
        print(f"{model_type}\t{result}\t{' '.join(reason.split())[:200]}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts)}")


if __name__ == "__main__":
    main()

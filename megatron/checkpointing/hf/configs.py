"""transformers' configs to ours and back."""

from collections.abc import Mapping
from typing import Any

from megatron.checkpointing.source import differences
from megatron.config import ModelConfig
from megatron.errors import UsageError

FAMILIES = {
    "gpt2": "GPT2LMHeadModel",
    "gpt_neo": "GPTNeoForCausalLM",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
}
_TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate")
# Settings that change what a model computes, and the values with which they do not.
_NEUTRAL: Mapping[str, tuple[Any, ...]] = {
    "quantization_config": (None,),
    "auto_map": (None,),
    "is_causal": (None, True),
    "pruned_heads": (None, {}),
    "add_cross_attention": (None, False),
    "scale_attn_by_inverse_layer_idx": (None, False),
    "partial_rotary_factor": (None, 1),
}
# Their name and ours, where only the names differ.
_COMMON = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "num_hidden_layers": "num_layers",
    "num_attention_heads": "num_attention_heads",
    "max_position_embeddings": "max_position_embeddings",
    "initializer_range": "init_method_std",
}
_GPT = {"layer_norm_epsilon": "layernorm_epsilon"}
_LLAMA = {
    "intermediate_size": "ffn_hidden_size",
    "num_key_value_heads": "num_key_value_heads",
    "head_dim": "kv_channels",
    "rms_norm_eps": "layernorm_epsilon",
    "attention_dropout": "attention_dropout",
}
_RENAMED = {
    "gpt2": _GPT
    | {"n_inner": "ffn_hidden_size", "attn_pdrop": "attention_dropout"}
    | {"resid_pdrop": "hidden_dropout", "embd_pdrop": "embedding_dropout"},
    "gpt_neo": _GPT
    | {"intermediate_size": "ffn_hidden_size", "attention_dropout": "attention_dropout"}
    | {"resid_dropout": "hidden_dropout", "embed_dropout": "embedding_dropout"},
    **dict.fromkeys(("llama", "mistral", "qwen2"), _LLAMA),
}
_ROPE = {
    "factor": "rope_scaling_factor",
    "low_freq_factor": "rope_low_freq_factor",
    "high_freq_factor": "rope_high_freq_factor",
    "original_max_position_embeddings": "rope_original_max_position_embeddings",
}
_ROPE_KEYS = {"default": (), "linear": ("factor",), "llama3": tuple(_ROPE)}


def parse(settings: Mapping[str, Any]) -> Any:
    """transformers' own reading of a config.json, which knows the defaults and the older spellings."""
    family = settings.get("model_type")
    if family not in FAMILIES:
        raise UsageError(f"model_type {family!r} is not supported; Lockstep reads {', '.join(FAMILIES)}")
    from transformers import AutoConfig  # slow to import

    try:
        return AutoConfig.for_model(**settings)
    except Exception as error:  # its validators raise many kinds
        raise UsageError(f"transformers rejects the config: {str(error).splitlines()[-1].strip()}") from error


def _require(name: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        named = [repr(each) for each in supported if each is not None]
        raise UsageError(f"{name} {value!r} is not supported" + (f"; Lockstep has {', '.join(named)}" if named else ""))


def to_ours(theirs: Any) -> ModelConfig:
    if getattr(theirs, "is_heterogeneous", False):
        raise UsageError("per_layer_config is not supported; Lockstep's layers share their settings")
    for name, neutral in _NEUTRAL.items():
        _require(name, getattr(theirs, name, None), *neutral)
    values = {ours: getattr(theirs, name, None) for name, ours in (_COMMON | _RENAMED[theirs.model_type]).items()}
    values |= _gpt_fields(theirs) if theirs.model_type.startswith("gpt") else _llama_fields(theirs)
    values["untie_embeddings_and_output_weights"] = not theirs.tie_word_embeddings
    if values.get("embedding_dropout") == values["hidden_dropout"]:
        values["embedding_dropout"] = None
    return ModelConfig(**{name: value for name, value in values.items() if value is not None})


def _gpt_fields(theirs: Any) -> dict[str, Any]:
    _require("activation_function", theirs.activation_function, *_TANH_GELUS, "gelu", "gelu_python")
    fields: dict[str, Any] = {"bias_gelu_fusion": theirs.activation_function in _TANH_GELUS}
    if theirs.model_type == "gpt2":
        return fields | {"attention_scale": None if theirs.scale_attn_weights else 1.0}
    windows = _windows(theirs.window_size, [kind == "local" for kind in theirs.attention_layers])
    return fields | windows | {"attention_scale": 1.0, "add_qkv_bias": False}


def _llama_fields(theirs: Any) -> dict[str, Any]:
    _require("hidden_act", theirs.hidden_act, "silu", "swish")
    rope = dict(theirs.rope_parameters)
    if hasattr(theirs, "original_max_position_embeddings"):  # transformers prefers it to the one in the dict
        rope["original_max_position_embeddings"] = theirs.original_max_position_embeddings
    _require("rope_type", kind := rope.get("rope_type", "default"), *_ROPE_KEYS)
    _require("partial_rotary_factor", rope.get("partial_rotary_factor"), None, 1)
    fields = {"normalization": "rmsnorm", "swiglu": True, "add_bias_linear": False, "hidden_dropout": 0.0}
    fields |= {"use_rotary_position_embeddings": True, "rope_theta": rope["rope_theta"]}
    fields |= {
        "rope_scaling": None if kind == "default" else kind,
        **{_ROPE[key]: rope[key] for key in _ROPE_KEYS[kind]},
    }
    # These families give the padding word's row no gradient. GPT-2 and GPT-Neo do not set it apart.
    if theirs.pad_token_id is not None and -theirs.vocab_size <= theirs.pad_token_id < theirs.vocab_size:
        fields["embedding_padding_id"] = theirs.pad_token_id % theirs.vocab_size
    if theirs.model_type == "llama":
        if theirs.attention_bias != theirs.mlp_bias:
            raise UsageError(f"attention_bias {theirs.attention_bias} with mlp_bias {theirs.mlp_bias} is not supported")
        return fields | {"add_bias_linear": theirs.attention_bias}
    if theirs.model_type == "mistral":
        # With others, AutoModel loads a Ministral, which follows them, and MistralForCausalLM ignores them.
        for kind in getattr(theirs, "layer_types", None) or ():
            _require("Mistral's layer_types", kind, "sliding_attention" if theirs.sliding_window else "full_attention")
        return fields | {"attention_window": theirs.sliding_window}
    for kind in theirs.layer_types:
        _require("layer_types", kind, "full_attention", "sliding_attention")
    windows = _windows(theirs.sliding_window, [kind == "sliding_attention" for kind in theirs.layer_types])
    return fields | windows | {"add_qkv_bias": True}


def _windows(window: int | None, is_local: list[bool]) -> dict[str, Any]:
    layers = tuple(index for index, local in enumerate(is_local) if local)
    return {"attention_window": window, "attention_window_layers": layers} if window and layers else {}


def to_theirs(config: ModelConfig, original: Mapping[str, Any]) -> Any:
    """The config of the first family that computes what `config` does, with the rest of the `original` config.json."""
    obstacles: list[tuple[str, list[str]]] = []
    for family in sorted(FAMILIES, key=lambda family: family != original.get("model_type")):
        if family.startswith("gpt") != (config.normalization == "layernorm"):
            continue
        try:
            theirs = parse(_settings(config, family, original))
            # Reading it back shows exactly what the family cannot say.
            lost = differences(config, to_ours(theirs))
        except UsageError as error:
            obstacles.append((family, [str(error)]))
            continue
        if not lost:
            return theirs
        obstacles.append((family, [f"{name} is {ours}, not {other}" for name, (ours, other) in lost.items()]))
    reasons = "".join(f"\n  {family}: {'; '.join(found)}" for family, found in obstacles)
    raise UsageError(f"no supported transformers model computes this one; use --to native or --to megatron{reasons}")


def _settings(config: ModelConfig, family: str, original: Mapping[str, Any]) -> dict[str, Any]:
    settings = {name: original.get(name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    if original.get("model_type") == family:
        # In transformers' present spelling, so that no older one can contradict what is set below.
        settings = parse(original).to_diff_dict()
    settings |= {name: getattr(config, ours) for name, ours in (_COMMON | _RENAMED[family]).items()}
    settings |= {"model_type": family, "architectures": [FAMILIES[family]], "dtype": config.params_dtype}
    settings["tie_word_embeddings"] = not config.untie_embeddings_and_output_weights
    settings["max_position_embeddings"] = config.max_position_embeddings or 2048
    is_local = [config.window(index) is not None for index in range(config.num_layers)]
    if family.startswith("gpt"):
        settings["activation_function"] = "gelu_new" if config.activation == "gelu_tanh" else "gelu"
        if config.embedding_dropout is None:
            settings["embd_pdrop" if family == "gpt2" else "embed_dropout"] = config.hidden_dropout
    else:
        kind = config.rope_scaling or "default"
        scaling = {key: getattr(config, _ROPE[key]) for key in _ROPE_KEYS[kind]}
        settings["rope_parameters"] = {"rope_type": kind, "rope_theta": float(config.rope_theta), **scaling}
    if family == "gpt2":
        settings["scale_attn_weights"] = config.attention_scale != 1
    elif family == "gpt_neo":
        settings |= {"num_layers": config.num_layers, "window_size": config.attention_window or 256}
        settings["attention_types"] = [[["local" if local else "global" for local in is_local], 1]]
    elif family == "llama":
        settings |= dict.fromkeys(("attention_bias", "mlp_bias"), config.add_bias_linear)
    elif family == "mistral":
        settings["sliding_window"] = config.attention_window
    else:
        settings |= {"use_sliding_window": any(is_local), "sliding_window": config.attention_window}
        settings["layer_types"] = ["sliding_attention" if local else "full_attention" for local in is_local]
    return settings


def older_spellings(theirs: Any) -> tuple[dict[str, Any], list[str]]:
    """The keys under which readers of transformers 4's format look for the same settings, and what those cannot say."""
    settings: dict[str, Any] = {"torch_dtype": str(theirs.dtype).removeprefix("torch.")}
    if theirs.model_type.startswith("gpt"):
        return settings, []
    rope = dict(theirs.rope_parameters)
    settings["rope_theta"] = rope.pop("rope_theta")
    settings["rope_scaling"] = None if rope["rope_type"] == "default" else rope | {"type": rope["rope_type"]}
    if theirs.model_type == "qwen2" and "sliding_attention" in theirs.layer_types:
        settings["max_window_layers"] = first = theirs.layer_types.index("sliding_attention")
        if "full_attention" in theirs.layer_types[first:]:
            return settings, [f"readers that do not know layer_types will give every layer from {first} on a window"]
    return settings, []

"""Checkpoints made by transformers, and the commands that tests run on them."""

import copy
import json
from dataclasses import replace

import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from megatron.cli import convert as command
from tests.models import GPT, LLAMA

IDS = torch.randint(101, (2, 14), generator=torch.Generator().manual_seed(0))
_COMMON = {"vocab_size": 101, "hidden_size": 32, "num_attention_heads": 4, "bos_token_id": 1, "eos_token_id": 2}
_GPT = {**_COMMON, "max_position_embeddings": 32, "num_hidden_layers": 2}
_LLAMA = {**_GPT, "num_key_value_heads": 2, "intermediate_size": 48}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
# No size here divides by 4, and a head is not hidden_size / heads wide.
_ODD = {**_LLAMA, "hidden_size": 30, "num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 50}
_ODD |= {"head_dim": 8, "pad_token_id": 0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8, "beta_slow": 0.05}
_WINDOW_FIRST = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_PHI = {**_ODD, "hidden_size": 48, "partial_rotary_factor": 0.75}
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [1.5, 3.0, 4.0]}
_NEOX = {**_GPT, "hidden_size": 48, "num_attention_heads": 6, "intermediate_size": 50}
# transformers' default, grouped products, needs rows of a multiple of 16 bytes.
EAGER = {"experts_implementation": "eager"}
_ROUTED = {"num_experts": 5, "num_experts_per_tok": 3}
_QWEN_MOE = {**_ODD, **_ROUTED, "moe_intermediate_size": 14}
EXPERT_VARIANTS = {
    "mixtral": ("mixtral", {**_ODD, "num_local_experts": 4, "sliding_window": 5}),
    "qwen2-moe": (
        "qwen2_moe",
        {**_QWEN_MOE, "shared_expert_intermediate_size": 22, "mlp_only_layers": [1]}
        | {"use_sliding_window": True, "sliding_window": 4},
    ),
    "qwen3-moe": ("qwen3_moe", {**_QWEN_MOE, "norm_topk_prob": True, "decoder_sparse_step": 2}),
    "olmoe": ("olmoe", {**_LLAMA, **_ROUTED, "intermediate_size": 14}),
}
VARIANTS = {
    "gpt2": ("gpt2", _GPT),
    "gpt2, unusual": (
        "gpt2",
        {**_GPT, "n_inner": 40, "activation_function": "gelu", "scale_attn_weights": False}
        | {"embd_pdrop": 0.3, "tie_word_embeddings": False},
    ),
    "gpt-neo": ("gpt_neo", {**_GPT, "num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 5}),
    "llama": ("llama", _LLAMA),
    "llama, tied and biased": (
        "llama",
        {**_LLAMA, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama, linear": ("llama", {**_LLAMA, "head_dim": 12, "rope_scaling": {"type": "linear", "factor": 3.0}}),
    "llama3": ("llama", {**_LLAMA, "rope_theta": 30.0, "rope_scaling": {"rope_type": "llama3", **_LLAMA3}}),
    "mistral": ("mistral", {**_LLAMA, "sliding_window": 5}),
    "mistral, no window": ("mistral", {**_LLAMA, "sliding_window": None}),
    "qwen2": ("qwen2", {**_LLAMA, "tie_word_embeddings": True}),
    "qwen2, window": ("qwen2", {**_LLAMA, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    "qwen3": ("qwen3", {**_ODD, "rope_scaling": _YARN}),
    "gemma3": (
        "gemma3_text",
        {**_ODD, **_WINDOW_FIRST, "query_pre_attn_scalar": 11, "rope_theta": 300.0, "rope_local_base_freq": 20.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    ),
    "phi3": ("phi3", {**_PHI, "sliding_window": 5, "resid_pdrop": 0.2}),
    "phi3, longrope": ("phi3", {**_PHI, "original_max_position_embeddings": 8, "rope_scaling": _LONGROPE}),
    "olmo2": ("olmo2", _ODD),
    "olmo3": ("olmo3", {**_ODD, **_WINDOW_FIRST, "rope_scaling": {**_YARN, "attention_factor": 1.3}}),
    "smollm3": ("smollm3", {**_ODD, "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 4}),
    "gpt-neox": ("gpt_neox", {**_NEOX, "rotary_pct": 0.5, "rotary_emb_base": 50}),
    "gpt-neox, sequential": ("gpt_neox", {**_NEOX, "use_parallel_residual": False, "hidden_act": "gelu_fast"}),
    **EXPERT_VARIANTS,
}
# Models as flags describe them, which only one family computes.
OLMO = replace(LLAMA, norm_placement="after", qk_layernorm_all_heads=True)
GEMMA = replace(LLAMA, hidden_size=36, embedding_scale=6.0, swiglu=False, geglu=True, openai_gelu=True)
GEMMA = replace(GEMMA, norm_placement="both", qk_layernorm=True, apply_layernorm_1p=True)
NEOX = replace(GPT, hidden_size=64, use_rotary_position_embeddings=True, rotary_percent=0.5, parallel_residual=True)


def make_hf(folder, variant="llama", dtype=torch.float32, shard_size="1GB", **changes):
    """Large weights and no zero bias. Returns the model."""
    family, settings = VARIANTS[variant]
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **copy.deepcopy(settings | changes)),  # it edits nested settings
        **EAGER,
    )
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, float(parameter.dim() == 1 and name.endswith("weight")), 0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return model.eval()


def load_hf(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **EAGER)
    assert not any(report.values()), report
    return model


def hf_tensors(folder):
    return {key: tensor for path in folder.glob("*.safetensors") for key, tensor in load_file(path).items()}


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():
        assert actual[key].dtype == tensor.dtype
        assert torch.equal(actual[key], tensor), key


def convert(source, output, to, *flags):
    command.main(["--input", str(source), "--output", str(output), "--to", to, *" ".join(flags).split()])
    return output


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def make_tokenizer(folder, size=101, **settings):
    """Word `wN` has id N."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(size)}, unk_token="w0"))
    settings = {"bos_token": "w1", "eos_token": "w2", **settings}
    transformers.TokenizersBackend(tokenizer_object=words, **settings).save_pretrained(folder)

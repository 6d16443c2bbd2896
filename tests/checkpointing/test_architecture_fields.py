"""An export computes the model that it was given, or is refused by the name of what it cannot express."""

from dataclasses import dataclass, replace

import pytest
import torch

import megatron
from megatron.checkpointing import native
from megatron.checkpointing.convert import convert
from megatron.checkpointing.formats import open_checkpoint
from megatron.checkpointing.hf import writer
from megatron.checkpointing.megads import saved_args
from megatron.checkpointing.megads.places import Sharding
from megatron.checkpointing.source import logical_tensors
from megatron.config import ARCHITECTURE_FIELDS, ModelConfig
from megatron.errors import UsageError
from megatron.parallel.group import Group
from megatron.parallel.slices import Slice
from tests import models
from tests.checkpointing.sources import GEMMA, IDS, NEOX, OLMO, load_hf
from tests.models import assert_matches

GPT = replace(models.GPT, kv_channels=4)
LLAMA = replace(models.LLAMA, hidden_size=36)
WINDOWED = replace(LLAMA, add_qkv_bias=True, attention_window=3)
SCALED = replace(LLAMA, rope_scaling="llama3", rope_scaling_factor=4.0, rope_original_max_position_embeddings=32)
YARN = replace(SCALED, rope_scaling="yarn")
LONGROPE = replace(SCALED, rope_scaling="longrope", rope_short_factors=(1, 1, 1, 1), rope_long_factors=(2, 2, 2, 2))
EXPERTS = replace(LLAMA, num_experts=3, expert_interval=1, topk=2)
QWEN_MOE = replace(EXPERTS, qk_layernorm=True)
SHARED = replace(EXPERTS, moe_shared_expert_intermediate_size=6, moe_shared_expert_gate=True)
# For each field: a model, another value, and the name by which transformers' format and Megatron-DeepSpeed's refuse the
# result. None means that the format carries it.
OTHER_VALUES = {
    "num_layers": (GPT, 3, None, None),
    "hidden_size": (LLAMA, 18, None, None),
    "num_attention_heads": (LLAMA, 6, None, None),
    "num_key_value_heads": (LLAMA, 1, None, None),
    "kv_channels": (LLAMA, 6, None, None),
    "ffn_hidden_size": (GPT, 30, None, None),
    "vocab_size": (GPT, 103, None, None),
    "max_position_embeddings": (GPT, 20, None, None),
    "normalization": (GPT, "rmsnorm", "normalization", None),
    "layernorm_epsilon": (GPT, 0.1, None, None),
    "qk_layernorm": (LLAMA, True, None, "qk_layernorm"),
    "qk_layernorm_all_heads": (replace(OLMO, qk_layernorm_all_heads=False), True, None, "qk_layernorm_all_heads"),
    "apply_layernorm_1p": (GPT, True, "apply_layernorm_1p", None),
    "norm_placement": (replace(GEMMA, norm_placement="before"), "both", None, "norm_placement"),
    "parallel_residual": (replace(NEOX, parallel_residual=False), True, None, "parallel_residual"),
    "geglu": (replace(GEMMA, geglu=False), True, None, "activation geglu_tanh"),
    "embedding_scale": (GEMMA, 2.0, "embedding_scale is 2.0, not 6.0", "embedding_scale"),
    "layers_without_rotary": (LLAMA, (1,), None, "unrotated_layers"),
    "rope_local_theta": (replace(OLMO, attention_window=3), 20.0, None, "local_rotary_base"),
    "rope_attention_factor": (YARN, 1.5, None, "rope_attention_factor"),
    "rope_beta_fast": (YARN, 2.0, None, "rope_beta_fast"),
    "rope_beta_slow": (YARN, 0.1, None, "rope_beta_slow"),
    "rope_truncate": (YARN, False, None, "rope_truncate"),
    "rope_short_factors": (LONGROPE, (1, 2, 3, 4), None, "rope_short_factors"),
    "rope_long_factors": (replace(LONGROPE, rope_original_max_position_embeddings=8), (2, 3, 4, 5), None, "rope_long"),
    "swiglu": (GPT, True, "activation", None),
    "openai_gelu": (replace(GPT, bias_gelu_fusion=False), True, None, None),
    "bias_gelu_fusion": (GPT, False, None, None),
    "add_bias_linear": (LLAMA, True, None, None),
    "add_position_embedding": (GPT, False, "learned_positions", None),
    "use_rotary_position_embeddings": (GPT, True, None, None),
    "rope_theta": (LLAMA, 50.0, None, None),
    "rotary_percent": (LLAMA, 0.5, None, None),
    "untie_embeddings_and_output_weights": (GPT, True, None, None),
    "add_qkv_bias": (LLAMA, True, None, "qkv_bias"),
    "attention_scale": (GPT, 1.0, None, "score_scale"),
    "attention_window": (LLAMA, 3, None, "windows"),
    "attention_window_layers": (WINDOWED, (0,), None, "windows"),
    "rope_scaling": (replace(LLAMA, rope_scaling_factor=4.0), "linear", None, "rope_scaling"),
    "rope_scaling_factor": (SCALED, 2.0, None, "rope_scaling_factor"),
    "rope_low_freq_factor": (SCALED, 0.25, None, "rope_low_freq_factor"),
    "rope_high_freq_factor": (SCALED, 8.0, None, "rope_high_freq_factor"),
    "rope_original_max_position_embeddings": (SCALED, 16, None, "rope_original_max_position_embeddings"),
    "lora_rank": (LLAMA, 2, None, None),
    "lora_alpha": (replace(LLAMA, lora_rank=2), 5.0, None, None),
    "lora_targets": (replace(GPT, lora_rank=2), ("c_attn",), None, None),
    "embedding_padding_id": (LLAMA, 5, None, None),
    "num_experts": (EXPERTS, (4,), None, None),
    "expert_interval": (QWEN_MOE, 2, None, "qk_layernorm"),
    "layers_without_experts": (EXPERTS, (1,), "experts_by_layer", None),
    "topk": (EXPERTS, 1, "renormalizes_experts", None),
    "moe_router_pre_softmax": (SHARED, True, None, "renormalizes_experts"),
    "moe_ffn_hidden_size": (EXPERTS, 10, None, "expert_width"),
    "moe_shared_expert_intermediate_size": (SHARED, 8, None, "shared_expert_width"),
    "moe_shared_expert_gate": (replace(SHARED, moe_shared_expert_gate=False), True, None, "moe_shared_expert_gate"),
    "mlp_type": (EXPERTS, "residual", "mlp_type", None),
}


def save_random(folder, config):
    parts = logical_tensors(config).values()
    tensors = [("weights", part, 0.2 * torch.randn(part.shape) + part.name.endswith("norm.weight")) for part in parts]
    native.save(folder, 0, config, tensors, {}, Group())
    return open_checkpoint(folder)


@pytest.mark.parametrize("field", ARCHITECTURE_FIELDS)
def test_each_export_carries_a_field_or_is_refused_by_name(field, tmp_path):
    assert field in OTHER_VALUES, f"add a row for {field} to OTHER_VALUES"
    base, value, *refusals = OTHER_VALUES[field]
    assert getattr(base, field) != value
    config = replace(base, **{field: value})
    source = save_random(tmp_path / "in", config)
    expected = megatron.from_pretrained(tmp_path / "in")(IDS)[0]
    for to, refusal in zip(("hf", "megatron"), refusals, strict=True):
        output = tmp_path / to
        if refusal:
            with pytest.raises(UsageError, match=refusal):
                convert(source, output, to)
            assert not output.exists()
            continue
        notes = convert(source, output, to)
        logits = load_hf(output)(IDS).logits if to == "hf" else megatron.from_pretrained(output)(IDS)[0]
        assert_matches(logits, expected)
        exported = open_checkpoint(output).config
        assert exported.architecture == replace(config, lora_rank=0).architecture  # an adapter is merged
        if config.architecture == base.architecture:  # the field matters only in training
            assert getattr(exported, field) == value or any(field in note for note in notes)


@dataclass(frozen=True, kw_only=True)
class LaterConfig(ModelConfig):
    new_variant: bool = False


def test_a_field_that_no_exporter_has_heard_of_is_refused_by_both(tmp_path):
    config = LaterConfig(**vars(LLAMA), new_variant=True)
    with pytest.raises(UsageError, match="new_variant is True"):
        writer.write(tmp_path, config, None, {}, {})
    with pytest.raises(UsageError, match="no option for this model's new_variant True"):
        saved_args.export_args(Sharding(config, 1, "interleaved", 104), 1, None, None)


def test_megatron_deepspeed_has_zero_centred_weights_only_in_layernorm():
    with pytest.raises(UsageError, match="no option for this model's apply_layernorm_1p True"):
        saved_args.export_args(Sharding(replace(LLAMA, apply_layernorm_1p=True), 1, "interleaved", 104), 1, None, None)


def test_a_tensor_that_megatron_deepspeed_does_not_have_is_refused():
    with pytest.raises(UsageError, match=r"no place for the tensor layers\.0\.attention\.gain\.weight"):
        Sharding(LLAMA, 1, "interleaved", 104).place(Slice.whole("layers.0.attention.gain.weight", 8))

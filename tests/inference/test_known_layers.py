"""The decoding step serves only layers that it knows exactly. All others give their own text through their modules."""

from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from megatron.config import ARCHITECTURE_FIELDS, ModelConfig
from megatron.execution.decode_step import DecodeStep
from megatron.inference.generator import Generator
from megatron.model import GPTModel, ParallelTransformerLayer
from megatron.model.decoding import KNOWN_FIELDS
from megatron.model.mlp import ParallelMLP
from megatron.parallel import Mesh
from tests.inference.models import DEVICE, prompts
from tests.models import GPT, assert_matches, build
from tests.ranks import on_ranks

# The architecture fields that the step does not compute. Any value but the default takes the general path.
GENERAL_PATH_FIELDS = (
    *("lora_rank", "lora_alpha", "lora_targets"),
    *("num_experts", "expert_interval", "layers_without_experts", "topk", "moe_router_pre_softmax", "mlp_type"),
    *("moe_ffn_hidden_size", "moe_shared_expert_intermediate_size", "moe_shared_expert_gate"),
)

_ROTARY = {"use_rotary_position_embeddings": True}
_LLAMA3 = {**_ROTARY, "rope_scaling": "llama3", "rope_scaling_factor": 8.0}
_YARN = {**_LLAMA3, "rope_scaling": "yarn"}
_LONG = {**_LLAMA3, "rope_scaling": "longrope", "rope_short_factors": (1, 2, 2, 3), "rope_long_factors": (2, 3, 4, 5)}
_EXPERTS = {"num_experts": 3}
# For each field, a config in which it has another value and that value matters. A boolean is flipped, and needs no row.
OTHER_VALUES = {
    "num_layers": {"num_layers": 3},
    "hidden_size": {"hidden_size": 24},
    "num_attention_heads": {"num_attention_heads": 16},
    "num_key_value_heads": {"num_key_value_heads": 2},
    "kv_channels": {"kv_channels": 6},
    "ffn_hidden_size": {"ffn_hidden_size": 21},
    "vocab_size": {"vocab_size": 110},
    "max_position_embeddings": {"max_position_embeddings": 12},
    "normalization": {"normalization": "rmsnorm"},
    "layernorm_epsilon": {"layernorm_epsilon": 0.3},
    "openai_gelu": {"openai_gelu": True, "bias_gelu_fusion": False},
    "rope_theta": {**_ROTARY, "rope_theta": 30.0},
    "rotary_percent": {**_ROTARY, "rotary_percent": 0.5},
    "add_qkv_bias": {"add_qkv_bias": False},
    "attention_scale": {"attention_scale": 0.7},
    "attention_window": {"attention_window": 3},
    "attention_window_layers": {"attention_window": 3, "attention_window_layers": (1,)},
    "rope_scaling": _LLAMA3,
    "rope_scaling_factor": {**_ROTARY, "rope_scaling": "linear", "rope_scaling_factor": 3.0},
    "rope_low_freq_factor": {**_LLAMA3, "rope_low_freq_factor": 2.0},
    "rope_high_freq_factor": {**_LLAMA3, "rope_high_freq_factor": 200.0},
    "rope_original_max_position_embeddings": {**_LLAMA3, "rope_original_max_position_embeddings": 16},
    "rope_attention_factor": {**_YARN, "rope_attention_factor": 1.5},
    "rope_beta_fast": {**_YARN, "rope_beta_fast": 300.0},
    "rope_beta_slow": {**_YARN, "rope_beta_slow": 20.0},
    "rope_truncate": {**_YARN, "rope_truncate": False},
    "rope_short_factors": _LONG,
    "rope_long_factors": {**_LONG, "rope_original_max_position_embeddings": 4},
    "rope_local_theta": {**_ROTARY, "rope_local_theta": 30.0, "attention_window": 3, "attention_window_layers": (1,)},
    "layers_without_rotary": {**_ROTARY, "layers_without_rotary": (1,)},
    "norm_placement": {"norm_placement": "both"},
    "lora_rank": {"lora_rank": 2},
    "lora_alpha": {"lora_rank": 2, "lora_alpha": 5.0},
    "lora_targets": {"lora_rank": 2, "lora_targets": ("v_proj",)},
    "embedding_scale": {"embedding_scale": 3.0},
    "embedding_padding_id": {"embedding_padding_id": 0},
    "num_experts": _EXPERTS,
    "expert_interval": {**_EXPERTS, "expert_interval": 1},
    "layers_without_experts": {**_EXPERTS, "expert_interval": 1, "layers_without_experts": (1,)},
    "topk": {**_EXPERTS, "topk": 2},
    "moe_router_pre_softmax": {**_EXPERTS, "topk": 2, "moe_router_pre_softmax": True},
    "moe_ffn_hidden_size": {**_EXPERTS, "moe_ffn_hidden_size": 7},
    "moe_shared_expert_intermediate_size": {**_EXPERTS, "moe_shared_expert_intermediate_size": 7},
    "moe_shared_expert_gate": {**_EXPERTS, "moe_shared_expert_intermediate_size": 7, "moe_shared_expert_gate": True},
    "mlp_type": {**_EXPERTS, "mlp_type": "residual"},
}


def generator_of(config=GPT):
    """Every parameter is large and random, whichever of them the config has."""
    gpt = GPTModel(config, mesh=Mesh.single())
    for name, parameter in gpt.named_parameters():
        nn.init.normal_(parameter, float(parameter.dim() == 1 and name.endswith("weight")), 0.2)
    return Generator(gpt.to(DEVICE))


def steps_in_a_right_generation(generator):
    """How many tokens a step computed. Their logits must be those of one pass of the modules over the whole text."""
    inputs = prompts((3, 5))
    with mock.patch.object(DecodeStep, "_run", autospec=True, side_effect=DecodeStep._run) as calls:
        result = generator.generate(**inputs, max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
    mask = F.pad(inputs["attention_mask"], (0, 4), value=1)
    with torch.no_grad():
        expected = generator(result.sequences, mask, (mask.cumsum(1) - 1).clamp(min=0), use_cache=False).logits
    assert_matches(torch.stack(result.logits, 1), expected[:, 4:-1])
    return calls.call_count


def test_each_architecture_field_is_known_to_the_step_or_left_to_the_general_path():
    assert sorted([*KNOWN_FIELDS, *GENERAL_PATH_FIELDS]) == sorted(ARCHITECTURE_FIELDS), (
        "teach the decoding step the field and add it to KNOWN_FIELDS, or add it to GENERAL_PATH_FIELDS in this file"
    )


@pytest.mark.parametrize("name", ARCHITECTURE_FIELDS)
def test_generation_follows_each_architecture_field(name):
    usual = getattr(GPT, name)
    assert name in OTHER_VALUES or isinstance(usual, bool), "give the field a row in OTHER_VALUES"
    config = replace(GPT, **OTHER_VALUES.get(name, {name: not usual}))
    assert getattr(config, name) != usual
    assert steps_in_a_right_generation(generator_of(config)) == (0 if name in GENERAL_PATH_FIELDS else 3)


def steps_under_tp(changes):
    return steps_in_a_right_generation(Generator(build(replace(GPT, **changes), Mesh(tp=2)).to(DEVICE)))


@pytest.mark.parametrize(
    ("changes", "steps"),
    [
        ({"qk_layernorm": True, "num_key_value_heads": 1, "parallel_residual": True, "norm_placement": "both"}, 3),
        ({"norm_placement": "after", "geglu": True, "bias_gelu_fusion": False, "apply_layernorm_1p": True}, 3),
        ({"qk_layernorm_all_heads": True}, 0),
    ],
)
def test_under_tp_the_step_serves_all_variants_but_a_norm_over_all_heads(changes, steps):
    assert on_ranks(2, steps_under_tp, changes) == [steps] * 2


@dataclass(frozen=True, kw_only=True)
class ConfigWithNewField(ModelConfig):
    is_new: bool = False


@pytest.mark.parametrize(("is_new", "steps"), [(False, 3), (True, 0)])
def test_an_unknown_field_takes_the_general_path_unless_it_has_its_default(is_new, steps):
    config = ConfigWithNewField(**vars(GPT), is_new=is_new)
    assert steps_in_a_right_generation(generator_of(config)) == steps


class LouderLayer(ParallelTransformerLayer):
    __module__ = ParallelTransformerLayer.__module__  # as if it were a variant within the package

    def after_attention(self, hidden, attended, context):
        return super().after_attention(hidden, 2 * attended, context)


class LouderMLP(ParallelMLP):
    def forward(self, hidden, lengths=None):
        return 2 * super().forward(hidden, lengths)


class Unnormalized(nn.Module):
    def forward(self, hidden, lengths):
        return hidden


class Marked(nn.Parameter):
    pass


def double_the_output(module):
    return module.register_forward_hook(lambda _, __, output: 2 * output)


def replace_a_method(module, name):
    """Its first argument is doubled."""
    method = getattr(module, name)
    setattr(module, name, lambda first, *others, **options: method(2 * first, *others, **options))


def first_norm(stack):
    return stack.layers[0].input_layernorm


def last_mlp(stack):
    return stack.layers[1].mlp


def use_a_layer_of_another_config(stack):
    stack.layers[1] = generator_of(replace(GPT, layernorm_epsilon=0.3)).body.gpt.encoder.layers[1]


CHANGES = {
    "a subclass of the layer": lambda stack: setattr(stack.layers[1], "__class__", LouderLayer),
    "a subclass of the MLP": lambda stack: setattr(last_mlp(stack), "__class__", LouderMLP),
    "a replaced submodule": lambda stack: setattr(stack.layers[0], "input_layernorm", Unnormalized().eval()),
    "a layer of another config": use_a_layer_of_another_config,
    "a hook": lambda stack: double_the_output(stack.layers[0].self_attention.dense),
    "a hook on the final norm": lambda stack: double_the_output(stack.final_layernorm),
    "a pre-hook": lambda stack: last_mlp(stack).register_forward_pre_hook(lambda _, args: (2 * args[0], *args[1:])),
    "an instance's forward": lambda stack: replace_a_method(last_mlp(stack), "forward"),
    "an instance's step": lambda stack: replace_a_method(stack.layers[0], "attend"),
    "another activation": lambda stack: setattr(last_mlp(stack), "activation", F.relu),
    "an extra parameter": lambda stack: last_mlp(stack).register_parameter("gain", first_norm(stack).weight),
    "an extra parameter of a norm": lambda stack: first_norm(stack).register_parameter("gain", first_norm(stack).bias),
    "an extra buffer": lambda stack: stack.layers[0].register_buffer("gain", torch.ones(1)),
    "an extra submodule": lambda stack: stack.layers[0].self_attention.add_module("norm", first_norm(stack)),
    "a subclass of a weight": lambda stack: setattr(first_norm(stack), "bias", Marked(first_norm(stack).bias.data)),
    "training mode": lambda stack: last_mlp(stack).train(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_layer_takes_the_general_path(change):
    generator = generator_of()
    generator.generate(**prompts((3, 5)), max_new_tokens=2)
    assert len(generator.body.kept_steps) == 1
    CHANGES[change](generator.body.gpt.encoder)
    assert steps_in_a_right_generation(generator) == 0


def test_a_global_hook_takes_the_general_path_until_it_is_removed():
    def double_each_mlp(module, _, output):
        return 2 * output if isinstance(module, ParallelMLP) else None

    generator = generator_of()
    with nn.modules.module.register_module_forward_hook(double_each_mlp):
        assert steps_in_a_right_generation(generator) == 0
    assert steps_in_a_right_generation(generator) == 3


def test_a_hook_on_a_variants_own_norm_takes_the_general_path():
    generator = generator_of(replace(GPT, qk_layernorm=True, norm_placement="both"))
    layer = generator.body.gpt.encoder.layers[0]
    for norm in (layer.self_attention.key_norm, layer.mlp_output_layernorm):
        with double_the_output(norm):
            assert steps_in_a_right_generation(generator) == 0


def test_the_step_follows_a_layers_own_window_scale_and_epsilon():
    generator = generator_of()
    layer = generator.body.gpt.encoder.layers[0]
    for module, name, value in (
        (layer.self_attention, "window", 2),
        (layer.self_attention, "scale", 0.9),
        (layer.input_layernorm, "epsilon", 0.3),
    ):
        setattr(module, name, value)
        assert steps_in_a_right_generation(generator) == 3


def steps_before_and_after_changes_under_tp():
    generator = Generator(build(GPT, Mesh(tp=2)).to(DEVICE))
    stack = generator.body.gpt.encoder
    steps = [steps_in_a_right_generation(generator)]
    if dist.get_rank() == 1:
        hook = last_mlp(stack).register_forward_hook(lambda *_: None)
    steps.append(steps_in_a_right_generation(generator))
    if dist.get_rank() == 1:
        hook.remove()
    stack.layers[1].mlp = last_mlp(build(GPT).to(DEVICE).eval().encoder)
    steps.append(steps_in_a_right_generation(generator))
    return steps


def test_all_ranks_take_the_general_path_for_a_hook_on_one_of_them_or_an_mlp_that_is_not_split():
    assert on_ranks(2, steps_before_and_after_changes_under_tp) == [[3, 0, 0]] * 2

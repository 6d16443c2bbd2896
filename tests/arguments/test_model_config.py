import subprocess
import sys
from dataclasses import asdict, dataclass, fields, replace

import pytest

from megatron.checkpointing.source import differences
from megatron.config import ARCHITECTURE_FIELDS, EXECUTION_FIELDS, RUN_FIELDS, ModelConfig
from megatron.config.experts import EXPERT_FIELDS
from megatron.config.rules import rules_of

SIZES = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4}
GPT = ModelConfig(**SIZES, vocab_size=50, max_position_embeddings=16, bias_gelu_fusion=False)
LLAMA = replace(GPT, use_rotary_position_embeddings=True, rope_scaling="llama3", attention_window=4)
YARN = replace(LLAMA, rope_scaling="yarn")
LONGROPE = replace(LLAMA, rope_scaling="longrope", rope_short_factors=(1,) * 4, rope_long_factors=(2,) * 4)
EXPERTS = replace(GPT, num_experts=4, expert_interval=1, moe_shared_expert_intermediate_size=8)
# The models in which these fields count.
MODELS = {
    **dict.fromkeys(("rope_attention_factor", "rope_beta_fast", "rope_beta_slow", "rope_truncate"), YARN),
    **dict.fromkeys(("rope_short_factors", "rope_long_factors"), LONGROPE),
    "layers_without_rotary": LLAMA,
    **dict.fromkeys(EXPERT_FIELDS, EXPERTS),
    **dict.fromkeys(("lora_alpha", "lora_targets"), replace(GPT, lora_rank=4)),
}
# Values for the fields that cannot simply be doubled or switched.
OTHER_VALUES = {
    "num_key_value_heads": 2,
    "rotary_percent": 0.5,
    "add_qkv_bias": False,
    "attention_window_layers": (1,),
    "layers_without_rotary": (1,),
    "rope_short_factors": (3,) * 4,
    "rope_long_factors": (3,) * 4,
    "embedding_dropout": 0.5,
    "num_experts": (4, 2),
    "layers_without_experts": (0,),
    "moe_router_pre_softmax": False,
    "lora_dropout": 0.5,
    "lora_targets": ("q_proj",),
}


def with_another_value(config, name):
    value = getattr(config, name)
    field = next(field for field in fields(config) if field.name == name)
    choices = [choice for rule in rules_of(field) for choice in rule.choices or () if choice != value]
    if name in OTHER_VALUES:
        other = OTHER_VALUES[name]
    elif choices:
        other = choices[0]
    elif isinstance(value, bool):
        other = not value
    else:
        other = 2 * value if value else 2
    return replace(config, **{name: other})


def test_each_field_belongs_either_to_the_weights_or_to_the_run():
    assert sorted([*ARCHITECTURE_FIELDS, *RUN_FIELDS]) == sorted(asdict(GPT))
    assert set(EXECUTION_FIELDS) < set(RUN_FIELDS)


@pytest.mark.parametrize("name", [name for name in ARCHITECTURE_FIELDS if name != "embedding_padding_id"])
def test_a_change_of_any_architecture_field_makes_another_model(name):
    config = MODELS.get(name, LLAMA if name.startswith(("rope_", "rotary_", "attention_window")) else GPT)
    assert differences(config, with_another_value(config, name))


@pytest.mark.parametrize("name", [*RUN_FIELDS, "embedding_padding_id"])
def test_a_change_of_a_run_field_keeps_the_model(name):
    for config in (GPT, EXPERTS):
        assert with_another_value(config, name).architecture == config.architecture


def test_two_spellings_of_one_model_have_one_architecture():
    spelled_out = replace(GPT, add_qkv_bias=True, attention_scale=8**-0.5, rope_theta=5.0)
    assert spelled_out.architecture == GPT.architecture
    assert replace(GPT, openai_gelu=True).architecture == replace(GPT, bias_gelu_fusion=True).architecture
    longer = replace(LLAMA, max_position_embeddings=99, add_position_embedding=False, attention_window_layers=(0, 1))
    assert longer.architecture == LLAMA.architecture


def test_a_new_field_is_compared_without_being_listed():
    @dataclass(frozen=True, kw_only=True)
    class Capped(ModelConfig):
        logit_cap: float | None = None

    assert differences(Capped(**SIZES), Capped(**SIZES, logit_cap=30.0)) == {"logit_cap": (None, 30.0)}


def test_reading_configs_does_not_import_torch():
    code = "import sys, megatron.arguments; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "False\n"

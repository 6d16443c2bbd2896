"""Adapters on the families with experts, against the peft library."""

import peft
import pytest

import megatron
from megatron.errors import UsageError
from tests.checkpointing.sources import EAGER, IDS, convert, edit_json, hf_tensors, load_hf, make_hf, make_tokenizer
from tests.lora.sources import make_adapter, tune
from tests.models import assert_matches

ATTENTION = {f"{layer}.self_attn.{name}_proj" for layer in (0, 1) for name in "qkvo"}


@pytest.mark.parametrize(
    ("variant", "changes", "mlps"),
    [
        ("mixtral", {}, []),
        ("qwen2-moe", {}, ["0.mlp.shared_expert", "1.mlp"]),
        ("qwen2-moe", {"mlp_only_layers": []}, ["0.mlp.shared_expert", "1.mlp.shared_expert"]),
        ("qwen3-moe", {}, ["0.mlp"]),
        ("qwen3-moe", {"decoder_sparse_step": 1}, []),
        ("olmoe", {}, []),
    ],
    ids=str,
)
def test_the_default_targets_leave_out_routed_experts_and_peft_computes_the_same(
    variant, changes, mlps, corpus, tmp_path
):
    base = make_hf(tmp_path / "base", variant, **changes)
    make_tokenizer(tmp_path / "base")
    tune(1, corpus, f"--load {tmp_path}/base --finetune --lora-rank 3 --lora-alpha 20 --save {tmp_path}/run")
    adapter = convert(tmp_path / "run", tmp_path / "out", "peft")
    adapted = {key.partition(".layers.")[2].partition(".lora_")[0] for key in hf_tensors(adapter)}
    assert adapted == ATTENTION | {f"{mlp}.{name}_proj" for mlp in mlps for name in ("gate", "up", "down")}

    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, **EAGER)
    assert not theirs.peft_config["default"].target_parameters
    expected = theirs(IDS).logits
    assert (expected - base(IDS).logits).abs().max() > 0.05
    for source in (tmp_path / "run", adapter):
        assert_matches(megatron.from_pretrained(source)(IDS)[0], expected)
    assert_matches(load_hf(convert(tmp_path / "run", tmp_path / "merged", "hf"))(IDS).logits, expected)


@pytest.mark.parametrize(
    ("variant", "name", "path"),
    [
        ("mixtral", "w1", "block_sparse_moe.experts.0.w1"),
        ("mixtral", "gate", "block_sparse_moe.gate"),
        ("qwen2-moe", "up_proj", "mlp.experts.0.up_proj"),
        ("qwen2-moe", "shared_expert_gate", "mlp.shared_expert_gate"),
    ],
)
def test_an_adapter_that_names_routed_experts_or_a_router_as_modules_is_refused(variant, name, path, tmp_path):
    make_adapter(tmp_path, variant, target_modules=["q_proj"])
    edit_json(tmp_path / "adapter/adapter_config.json", target_modules=["q_proj", name])
    with pytest.raises(UsageError, match=f"target_modules names model.layers.0.{path}, .*merge_and_unload"):
        megatron.from_pretrained(tmp_path / "adapter")


def test_an_adapter_of_stacked_experts_is_refused(tmp_path):
    make_adapter(tmp_path, "olmoe", target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    with pytest.raises(UsageError, match=r"target_parameters \['experts.down_proj'\] is not supported"):
        megatron.from_pretrained(tmp_path / "adapter")

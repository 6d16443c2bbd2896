"""The optimizer's state in Megatron-DeepSpeed's files is read as that of the right weights, or is refused."""

import os
from dataclasses import replace

import pytest
import torch

from megatron.checkpointing.convert import convert
from megatron.checkpointing.formats import open_checkpoint
from megatron.checkpointing.source import logical_tensors
from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.parallel.group import Group
from tests import reference
from tests.checkpointing.upstream_format import write_experts
from tests.checkpointing.upstream_runs import write_by_engine, write_expert_states, write_plain
from tests.ranks import on_ranks

GPT = ModelConfig(num_layers=4, hidden_size=16, num_attention_heads=4, vocab_size=101, max_position_embeddings=16)
LLAMA = replace(
    GPT,
    num_key_value_heads=2,
    ffn_hidden_size=22,
    normalization="rmsnorm",
    swiglu=True,
    add_bias_linear=False,
    use_rotary_position_embeddings=True,
    untie_embeddings_and_output_weights=True,
)
ODD = ModelConfig(
    num_layers=2, hidden_size=15, num_attention_heads=3, ffn_hidden_size=7, vocab_size=101, max_position_embeddings=15
)
MEGATRONS_SCALER = {"scale": 64.0, "updates": 3, "last_overflow": -1, "hysteresis": 1}


def assert_placed(root, config, dtype=torch.float32, frozen="nothing", steps=1):
    """`dtype` is what the weights had been rounded to when the optimizer got them."""
    source, weights = open_checkpoint(root), reference.random_weights(config)
    source.verify_state(Group())
    trained = {name for name in weights if frozen not in name}
    assert {kind: set(names) for kind, names in source.moments().items()} == {"exp_avg": trained, "exp_avg_sq": trained}
    for name, part in logical_tensors(source.config).items():
        weight = weights[name].to(dtype).float()
        assert torch.equal(source.reader("master")(part).float(), weight), name
        if name in trained:
            torch.testing.assert_close(source.reader("exp_avg")(part), weight / 2, rtol=1e-5, atol=1e-6)
            torch.testing.assert_close(source.reader("exp_avg_sq")(part), weight**2 / 4, rtol=1e-5, atol=1e-6)
    assert source.optimizer_state()["steps"] == steps
    return source


@pytest.mark.parametrize("kind", ["fp32", "fp16", "distributed"])
@pytest.mark.parametrize(("config", "tp", "pp", "virtual"), [(GPT, 2, 2, 2), (LLAMA, 2, 2, 1), (GPT, 1, 1, 1)])
def test_a_plain_state_is_placed_by_its_order(config, tp, pp, virtual, kind, tmp_path):
    source = assert_placed(write_plain(tmp_path, config, tp, pp, virtual, kind), config)
    assert source.optimizer_state()["loss_scaler"] == (None if kind == "fp32" else MEGATRONS_SCALER)


def test_conversion_keeps_the_masters_and_the_run_unless_told_not_to(tmp_path):
    source = open_checkpoint(write_plain(tmp_path / "old", LLAMA, 2, 2, kind="fp16"))
    convert(source, tmp_path / "new", "native")
    converted = assert_placed(tmp_path / "new", LLAMA)
    assert (converted.iteration, converted.optimizer_state()["loss_scaler"]) == (4, MEGATRONS_SCALER)
    convert(source, tmp_path / "weights", "native", weights_only=True)
    stripped = open_checkpoint(tmp_path / "weights")
    assert (stripped.iteration, stripped.training, stripped.moments()) == (0, None, {})


def test_sgds_momentum_is_placed(tmp_path):
    source = open_checkpoint(write_plain(tmp_path, GPT, 2, optimizer="sgd"))
    assert (source.optimizer_state()["name"], list(source.moments())) == ("sgd", ["momentum_buffer"])
    for part in logical_tensors(source.config).values():
        assert torch.equal(source.reader("momentum_buffer")(part), source.read(part))


@pytest.mark.parametrize(("ranks", "separates"), [(1, False), (2, False), (2, True)])
def test_each_expert_gets_its_own_state(ranks, separates, tmp_path):
    config = replace(GPT, num_experts=(4,), expert_interval=2, mlp_type="residual")
    write_expert_states(write_experts(tmp_path, config), config, ranks, separates)
    assert_placed(tmp_path, config)


FP16 = {"fp16": {"enabled": True, "initial_scale_power": 3}}
BF16 = {"bf16": {"enabled": True}}


def zero(stage, **options):
    return {"zero_optimization": {"stage": stage, **options}}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("options", "frozen"),
    [
        (FP16 | zero(2, round_robin_gradients=True), "position_embeddings"),
        (FP16 | zero(3, sub_group_size=500), "position_embeddings"),
        (FP16, None),
        (BF16 | zero(1) | {"data_types": {"grad_accum_dtype": "fp32"}}, None),
        slow(BF16, None),
        slow(zero(0), None),
        slow(zero(1, elastic_checkpoint=True), None),
        slow(BF16 | zero(2, offload_optimizer={"device": "cpu"}) | {"zero_force_ds_cpu_optimizer": False}, None),
        slow(BF16 | zero(3, offload_optimizer={"device": "cpu"}) | {"zero_force_ds_cpu_optimizer": False}, None),
    ],
    ids=str,
)
def test_what_deepspeed_saves_is_placed_despite_its_padding(options, frozen, tmp_path):
    steps, _ = on_ranks(2, write_by_engine, tmp_path, ODD, options, frozen)
    dtype = torch.float16 if "fp16" in options else torch.bfloat16 if "bf16" in options else torch.float32
    source = assert_placed(tmp_path, ODD, dtype, frozen or "nothing", steps)
    scaler = source.optimizer_state()["loss_scaler"]
    assert (scaler and (scaler["scale"], scaler["updates"])) == ((8.0, 1) if "fp16" in options else None)
    assert source.training["upstream"]["skips_weight_decay"] == (options.get("zero_optimization", {}).get("stage") == 3)


class _MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_code_in_an_optimizers_file_is_refused_and_not_run(tmp_path):
    old = write_plain(tmp_path / "old", GPT, kind="distributed")
    torch.save(_MakesFolder(tmp_path / "made"), old / "iter_0000004/mp_rank_00/distrib_optim.pt")
    with pytest.raises(UsageError, match=r"mkdir, which loading could run as code.*--no-load-optim"):
        open_checkpoint(old).optimizer_state()
    assert not (tmp_path / "made").exists()


def _freeze_one(state):
    state["optimizer"]["optimizer"]["param_groups"][1]["params"].pop()


def _swap_masters(state):
    masters = state["optimizer"]["fp32_from_fp16_params"][0]
    masters[2], masters[6] = masters[6], masters[2]  # of two layers


def _reverse_states(state):
    state["optimizer"]["optimizer"]["param_groups"][0]["params"].reverse()


def _add_moment(state):
    state["optimizer"]["optimizer"]["state"][0]["max_exp_avg_sq"] = torch.zeros(1)


def _skip_updates(state):
    state["optimizer"]["optimizer"]["param_groups"][1]["step"] = 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_freeze_one, "some may have been frozen"),
        (_swap_masters, "master of layers.0.attention.query.weight differs"),
        (_reverse_states, "is that of word_embeddings.weight, but it has shape"),
        (_add_moment, "max_exp_avg_sq, which is not the state of --optimizer adam"),
        (_skip_updates, "from 1 to 3 updates"),
        (lambda state: state.update(optimizer={"unknown": 1}), "an unknown way"),
    ],
)
def test_a_state_that_cannot_be_placed_is_refused_but_leaves_the_weights_usable(change, message, tmp_path):
    source = open_checkpoint(write_plain(tmp_path / "old", GPT, kind="fp16", change=change))
    with pytest.raises(UsageError, match=f"{message}.*--no-load-optim.*--finetune.*--weights-only"):
        convert(source, tmp_path / "new", "native")
    assert not (tmp_path / "new").exists()
    convert(source, tmp_path / "new", "native", weights_only=True)

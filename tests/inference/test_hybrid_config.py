"""How the hybrid engine reads a DeepSpeed config."""

import pytest
import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.fp16.loss_scaler import LossScaleConfig, LossScaleProfile

from megatron.errors import UsageError
from megatron.inference.hybrid import _hybrid_block, _portable
from tests.arguments.test_deepspeed_json import FP16, read_by_deepspeed, zero


def hybrid_optimizer(kind, params):
    """What DeepSpeed's engine builds from the hybrid engine's config."""
    engine = DeepSpeedEngine.__new__(DeepSpeedEngine)
    engine._config = read_by_deepspeed(_portable({"optimizer": {"type": kind, "params": params}}))
    engine.client_optimizer = None
    engine.destroy = lambda: None  # it was never started
    return engine._configure_basic_optimizer([torch.nn.Parameter(torch.ones(1))])


@pytest.mark.parametrize("kind", ["Adam", "AdamW"])
@pytest.mark.parametrize(
    ("params", "decay"),
    [
        ({}, 0),
        ({"bias_correction": True, "set_grad_none": True}, 0),
        ({"weight_decay": 0.1}, 0.1),
        ({"torch_adam": True}, 0.01),
    ],
)
def test_the_hybrid_engines_adam_decays_as_the_one_that_deepspeed_would_build(kind, params, decay):
    optimizer = hybrid_optimizer(kind, params)
    assert (type(optimizer), optimizer.defaults["weight_decay"]) == (torch.optim.AdamW, decay)


def test_the_hybrid_engine_leaves_adam_without_bias_correction_to_deepspeed():
    optimizer = {"type": "Adam", "params": {"bias_correction": False}}
    assert _portable({"optimizer": dict(optimizer)})["optimizer"] == optimizer


@pytest.mark.parametrize(
    ("content", "stage"),
    [
        ({"bf16": {"enabled": True}}, 1),
        ({"bfloat16": {"enabled": True}, "zero_optimization": False}, 1),
        ({"bf16": {"enabled": True}, **zero(stage="auto")}, 1),
        ({"bf16": {"enabled": True}, "zero_optimization": None}, 1),
        ({"bf16": {"enabled": True}, "zero_optimization": True}, 1),
        ({"bf16": {"enabled": True}, **zero(stage=3)}, 3),
        ({"bf16": {"enabled": "auto"}}, 0),
        ({"bf16": {"enabled": "false"}}, 0),
        ({"fp16": {"enabled": True}}, 0),
    ],
)
def test_the_hybrid_engine_leaves_stage_0_only_in_bf16(content, stage):
    assert read_by_deepspeed(_portable(content)).zero_optimization_stage == stage


def test_the_hybrid_engine_stays_at_stage_0_without_an_optimizer():
    assert read_by_deepspeed(_portable({"bf16": {"enabled": True}}, trains=False)).zero_optimization_stage == 0


@pytest.mark.parametrize("fp16", [{}, FP16])
def test_at_stage_0_fp16_scales_the_loss_for_torchs_adam_as_for_deepspeeds(fp16):
    content = {"fp16": {"enabled": True, **fp16}, "optimizer": {"type": "Adam"}}

    def scaling(document, profile):
        arguments = read_by_deepspeed(document).float16_config.dynamic_loss_scale_args()
        return LossScaleConfig(torch.float16, True, 0, arguments, profile=profile)

    assert scaling(_portable(content), LossScaleProfile.UNFUSED) == scaling(content, LossScaleProfile.FUSED)


@pytest.mark.parametrize(
    "block",
    [
        {"enabled": "false", "inference_tp_size": 3},
        {"enabled": "True", "inference_tp_size": "1", "tp_gather_partition_size": 4.0},
        {"enabled": 1, "inference_tp_size": "auto", "tp_gather_partition_size": "auto", "max_out_tokens": "auto"},
    ],
)
def test_the_hybrid_block_means_what_it_means_to_deepspeed(block):
    ours, theirs = _hybrid_block(block), read_by_deepspeed({"hybrid_engine": block}).hybrid_engine
    assert ours == {
        name: getattr(theirs, name) for name in ("enabled", "inference_tp_size", "tp_gather_partition_size")
    }


def test_the_hybrid_engine_is_on_unless_it_is_turned_off():
    assert _hybrid_block({})["enabled"] is _hybrid_block({"enabled": "auto"})["enabled"] is True


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"enabled": "maybe"}, "enabled must be true or false"),
        ({"inference_tp_size": "two"}, "inference_tp_size must be a positive whole number"),
        ({"tp_gather_partition_size": "0"}, "tp_gather_partition_size must be a positive whole number"),
        (True, "must be a section"),
    ],
)
def test_a_hybrid_block_that_means_nothing_is_refused_by_name(block, message):
    with pytest.raises(UsageError, match=message):
        _hybrid_block(block)

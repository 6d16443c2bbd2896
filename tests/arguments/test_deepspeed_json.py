import gzip
import inspect
import json
from contextlib import suppress

import pytest
import torch
from deepspeed.ops.adam import FusedAdam
from deepspeed.runtime.config import DeepSpeedConfig, DtypeEnum
from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from deepspeed.runtime.zero.offload_config import DeepSpeedZeroOffloadOptimizerConfig

from megatron.config.deepspeed_json import read_deepspeed_json
from megatron.errors import UsageError
from megatron.parallel import Mesh
from megatron.training.engine import deepspeed_config
from tests.arguments.command_line import parse, refusal


@pytest.fixture
def config(tmp_path):
    """Writes the JSON, and returns the flag that names it."""

    def write(content):
        path = tmp_path / "ds.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        return f"--deepspeed_config {path}"

    return write


def zero(**entries):
    return {"zero_optimization": entries}


FP16 = {"loss_scale": 0, "initial_scale_power": 11, "loss_scale_window": 500, "hysteresis": 3, "min_loss_scale": 2}
ADAM = {"lr": 0.5, "betas": [0.8, 0.95], "eps": 1e-6, "weight_decay": 0.1, "torch_adam": True, "adam_w_mode": True}


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ({"train_batch_size": 8, "gradient_clipping": 0}, "--global-batch-size 8 --clip-grad 0"),
        ({"gradient_accumulation_steps": 3}, "--global-batch-size 12"),
        (
            {"fp16": {"enabled": True, **FP16}},
            "--fp16 --initial-loss-scale 2048 --loss-scale-window 500 --hysteresis 3 --min-loss-scale 2",
        ),
        ({"fp16": {"enabled": True, "loss_scale": 128}}, "--fp16 --loss-scale 128"),
        ({"fp16": {"enabled": False, **FP16}, "bfloat16": {"enabled": True}}, "--bf16"),
        (
            {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}},
            "--bf16 --accumulate-allreduce-grads-in-fp32",
        ),
        (zero(stage=2, offload_optimizer={"device": "cpu"}), "--zero-stage 2 --cpu-optimizer"),
        (zero(cpu_offload=True), "--zero-stage 1 --cpu-optimizer"),
        (
            zero(reduce_bucket_size=5e8, reduce_scatter=True),
            "--zero-reduce-bucket-size 500000000 --zero-reduce-scatter",
        ),
    ],
)
def test_the_json_fills_flags_that_were_not_typed_and_may_repeat_those_that_were(config, content, flags):
    expected = parse(flags, world_size=2)
    assert parse(config(content), world_size=2) == expected
    assert parse(f"{flags} {config(content)}", world_size=2) == expected


@pytest.mark.parametrize(
    ("optimizer", "flags"),
    [
        ({"type": "AdamW", "params": ADAM}, "--adam-beta1 0.8 --adam-beta2 0.95 --adam-eps 1e-6 --weight-decay 0.1"),
        ({"type": "SGD", "params": {"lr": 0.5, "momentum": 0}}, "--optimizer sgd --sgd-momentum 0"),
    ],
)
def test_the_optimizer_section_fills_the_optimizers_flags(config, optimizer, flags):
    assert parse(config({"optimizer": optimizer}), without="--lr") == parse(f"--lr 0.5 {flags}")


def test_any_two_batch_numbers_give_the_third(config):
    flag = config({"train_batch_size": 24, "gradient_accumulation_steps": 4})
    assert parse(flag, without="--micro-batch-size", world_size=2).schedule.micro_batch_size == 3
    assert "gradient_accumulation_steps 4" in refusal(flag, world_size=2)


def test_the_jsons_stage_beats_the_default_of_deepspeed(config):
    assert parse("--deepspeed " + config(zero(stage=0))).optimizer.zero_stage == 0
    assert parse("--deepspeed " + config({})).optimizer.zero_stage == 1


@pytest.mark.parametrize(
    "content",
    [
        {
            "train_batch_size": "auto",
            "fp16": {"enabled": "auto", **FP16},
            **zero(stage="auto", reduce_bucket_size="auto"),
        },
        {"optimizer": {"type": "Adam", "params": {"lr": "auto", "betas": "auto"}}, "gradient_clipping": None},
        {"curriculum_learning": {"enabled": False, "min_difficulty": 8}, "aio": {"block_size": 1024}},
        {"data_efficiency": {"enabled": True, "data_routing": {"enabled": False, "random_ltd": {"enabled": True}}}},
        {"compression_training": {"weight_quantization": {"shared_parameters": {"enabled": False}}}},
        zero(offload_param={"device": "none", "pin_memory": True}, offload_optimizer={"device": "none", "ratio": 0.3}),
        zero(zero_quantized_weights=False, sub_group_size=1e9),
        zero(offload_param={"pin_memory": True}, gather_16bit_weights_on_model_save=True),
        zero(stage=0, offload_param={"device": "cpu"}),
        {"amp": {"enabled": "auto", "opt_level": "auto"}, "tensorboard": {"output_path": "logs"}},
        {"wandb": {"enabled": "false"}, "steps_per_print": "inf", "checkpoint": {"tag_validation": "Ignore"}},
        {"bfloat16": {"enabled": "auto", **FP16}, "activation_checkpointing": {"partition_activations": True}},
        {"optimizer": {"type": "AdamW", "params": {"adam_w_mode": False}}},
        {"pipeline": {"enabled": False, "stages": 4}},
        {"pipeline": {"stages": "auto", "pipe_partitioned": False}, "comms_logger": {"enabled": True}},
    ],
)
def test_auto_and_sections_that_are_off_change_nothing(config, content):
    assert parse(config(content)) == parse()


@pytest.mark.parametrize(
    ("flag", "content", "entry"),
    [
        ("--micro-batch-size 2", {"train_micro_batch_size_per_gpu": 4}, "train_micro_batch_size_per_gpu 4"),
        ("--clip-grad 1.0", {"gradient_clipping": 0.5}, "gradient_clipping 0.5"),
        ("--zero-stage 1", zero(stage=2), "zero_optimization.stage 2"),
        ("--fp16", {"fp16": {"enabled": False}}, "fp16.enabled false"),
        ("--fp16", {"bf16": {"enabled": True}}, "bf16.enabled true"),
        ("--loss-scale 12.0", {"fp16": {"enabled": True, "loss_scale": 0}}, "fp16.loss_scale 0"),
        (
            "--cpu-optimizer",
            zero(offload_optimizer={"device": "none"}),
            'zero_optimization.offload_optimizer.device "none"',
        ),
        ("--global-batch-size 8", {"gradient_accumulation_steps": 2}, "gradient_accumulation_steps 2"),
    ],
)
def test_a_typed_flag_that_contradicts_the_json_shows_both_values(config, flag, content, entry):
    assert f"{flag} contradicts {entry} in " in refusal(f"{flag} {config(content)}")


def test_with_deepspeed_the_jsons_loss_scale_overrules_the_flags_and_that_is_said(config):
    content = {"fp16": {"enabled": True, "loss_scale": 0}}
    with pytest.warns(UserWarning, match="fp16.loss_scale 0 in .* overrules --loss-scale 12.0"):
        optimizer = parse(f"--deepspeed --loss-scale 12 --hysteresis 5 {config(content)}").optimizer
    assert (optimizer.loss_scale, optimizer.hysteresis) == (None, 5)


def test_tuning_keys_go_to_deepspeed_as_they_are(config):
    tuning = {"overlap_comm": True, "reduce_scatter": False, "stage3_max_live_parameters": 3e9}
    content = {"steps_per_print": 5, **zero(stage=3, offload_optimizer={"device": "cpu", "pin_memory": True}, **tuning)}
    options = parse("--zero-allgather-bucket-size 64 " + config(content)).optimizer.deepspeed_options
    assert options == {
        "steps_per_print": 5,
        **zero(offload_optimizer={"pin_memory": True}, allgather_bucket_size=64, **tuning),
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"gradient_cliping": 1}, "did you mean gradient_clipping?"),
        (zero(stge=1), "did you mean zero_optimization.stage?"),
        (zero(offload_optimizer={"device": "nvme"}), 'device "nvme" is not built; use cpu or none'),
        (zero(zero_hpz_partition_size=2), "zero_hpz_partition_size 2 is not built"),
        (zero(offload_param={"device": "cpu"}), "offload_param is not built"),
        (zero(zero_quantized_weights=True), "zero_quantized_weights true is not built"),
        (zero(stage=0, cpu_offload=True), "needs ZeRO, but zero_optimization.stage 0"),
        ({"prescale_gradients": True, **zero(stage=2)}, "prescale_gradients true does not work with ZeRO stage 2"),
        ({"curriculum_learning": {"enabled": True}}, "curriculum_learning.curriculum_type is missing"),
        ({"data_efficiency": {"enabled": True, "data_sampling": {"enabled": True}}}, "data_efficiency is not built"),
        ({"optimizer": {"type": "Lamb"}}, 'optimizer.type "Lamb" is not built'),
        ({"optimizer": {"params": {"adam_w_mode": False}}}, "adam_w_mode false is not built"),
        ({"optimizer": {"params": {"betas": [0.9]}}}, "must be two numbers"),
        ({"scheduler": {"type": "OneCycle"}}, 'scheduler.type "OneCycle" is not built; use WarmupLR or'),
        ({"fp16": True}, "fp16 must be a section"),
        ({"fp16": {"enabled": "maybe"}}, 'must be true or false, not "maybe"'),
        ({"gradient_clipping": "nan"}, "must be a number"),
        (zero(stage=3, offload_param={"device": "cpu"}), "offload_param is not built"),
        ({"gradient_allreduce_op": "sum"}, 'is not built; use "mean"'),
        ({"bfloat16": {"check_grad_overflow": "false"}}, "is not built; use true"),
        ({"wandb": {"enabled": True}}, "--wandb-project"),
        ({"communication_data_type": "int8"}, "use fp32 or bf16 or fp16"),
        ({"communication_data_type": "fp16", "bf16": {"enabled": True}}, "needs --fp16"),
        ({"communication_data_type": "bf16", "data_types": {"grad_accum_dtype": "fp32"}}, "contradicts"),
        ({"communication_data_type": "bf16", "data_types": {"grad_accum_dtype": "fp16"}}, "contradicts"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "contradicts bf16.enabled true"),
        ({"fp16": {"initial_scale_power": 65536}}, "it is an exponent"),
        ({"data_types": {"grad_accum_dtype": "bf16"}}, "needs --bf16"),
        ({"train_batch_size": 2.5}, "must be a whole number"),
        ({"train_batch_size": True}, "must be a whole number"),
        ('{\n"train_batch_size": GBSIZE\n}', 'not "GBSIZE"'),
        ('{"fp16": {"enabled": true, "enabled": false}}', "enabled is given twice, as true and false"),
        ('{"train_batch_size": 8', "is not valid UTF-8 JSON"),
        ("\n", "is empty"),
        ("[1]", "must hold one JSON object"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(config, content, message):
    assert message in refusal(config(content))


def test_all_bad_keys_are_reported_at_once(config):
    assert len(refusal(config({"one": 1, "two": 2, **zero(three=3)})).splitlines()) == 3


def test_a_missing_file_is_named(tmp_path):
    assert "absent.json: No such file" in refusal(f"--deepspeed_config {tmp_path}/absent.json")


def test_comments_trailing_commas_and_a_byte_order_mark_are_read(config):
    content = '\ufeff{\r\n  // eight samples\r\n  "train_batch_size": 8,\r\n}'
    assert parse(config(content)).schedule.global_batch_size == 8


def test_a_file_that_was_cut_short_gives_no_values(tmp_path):
    text, path = json.dumps({"train_batch_size": 16, "optimizer": {"params": ADAM}}, indent=1), tmp_path / "ds.json"
    for length in range(len(text)):
        path.write_text(text[:length])
        with suppress(UsageError):
            assert not read_deepspeed_json(str(path)).settings


def test_a_packed_file_from_windows_gives_the_same_run(tmp_path):
    (tmp_path / "ds.json.gz").write_bytes(gzip.compress(b'\xef\xbb\xbf{\r\n\r\n"gradient_clipping": 0.25\r\n}'))
    assert parse(f"--deepspeed_config {tmp_path}/ds.json.gz") == parse("--clip-grad 0.25")


def read_by_deepspeed(content):
    return DeepSpeedConfig({"train_micro_batch_size_per_gpu": 2} | content)


def given_to_deepspeed(flags):
    run = parse(flags)
    return DeepSpeedConfig(deepspeed_config(run.optimizer, run.model.params_dtype, Mesh.single()))


def defaults(model, by_alias=False):
    return json.loads(model().model_dump_json(by_alias=by_alias))


@pytest.mark.parametrize(
    "content",
    [
        {"zero_optimization": True, "allgather_size": 2e8},
        {"zero_optimization": False},
        zero(stage=3, max_live_parameters=0, max_reuse_distance=1e6, prefetch_bucket_size="4096"),
        zero(stage=3, param_persistence_threshold=10, model_persistence_threshold=1e7),
        zero(stage=2.0, overlap_comm="true", reduce_scatter=0, contiguous_gradients="False", reduce_bucket_size="64"),
        zero(stage=2, offload_optimizer={"device": "cpu", "pin_memory": "no"}),
        zero(stage=2, cpu_offload=True, cpu_offload_use_pin_memory=True),
        {"bfloat16": {"enabled": "true"}, "gradient_clipping": 0.5, **zero(stage=1)},
        {"bf16": {"enabled": 1}, "fp16": {"enabled": "false"}, **zero(stage=2)},
        {"fp16": {"enabled": "True", **FP16, "initial_scale_power": "12", "consecutive_hysteresis": True}}
        | zero(stage=1),
    ],
)
def test_deepspeed_gets_what_it_would_have_read_from_the_file(config, content):
    ours, theirs = given_to_deepspeed(config(content)), read_by_deepspeed(content)
    ignored = {"cpu_offload", "cpu_offload_use_pin_memory"}
    assert ours.zero_config.model_dump(exclude=ignored) == theirs.zero_config.model_dump(exclude=ignored)
    assert ours.bfloat16_config == theirs.bfloat16_config
    assert ours.float16_config.enabled == theirs.float16_config.enabled
    if theirs.float16_config.enabled:
        assert ours.float16_config.model_dump() == theirs.float16_config.model_dump()
    if theirs.zero_enabled:  # at stage 0 the engine clips by itself
        assert ours.gradient_clipping == theirs.gradient_clipping


@pytest.mark.parametrize("by_alias", [False, True])
def test_every_field_of_deepspeeds_sections_is_accepted_at_its_default(config, by_alias):
    partitioning = defaults(DeepSpeedZeroConfig, by_alias)
    partitioning["offload_optimizer"] = defaults(DeepSpeedZeroOffloadOptimizerConfig) | {"device": "cpu"}
    for name, model in (("fp16", DeepSpeedFP16Config), ("bf16", DeepSpeedBF16Config)):
        content = {name: defaults(model) | {"enabled": True}, "zero_optimization": partitioning | {"stage": 3}}
        assert given_to_deepspeed(config(content)).zero_config.stage == 3


@pytest.mark.parametrize("name", ["float32", "float", "torch.float32", "bfloat16", "torch.bfloat16", "half", "float16"])
def test_every_name_of_a_dtype_means_that_dtype(config, name):
    precision = "--fp16" if DtypeEnum(name) is DtypeEnum.fp16 else "--bf16"
    given = given_to_deepspeed(f"{precision} {config({'data_types': {'grad_accum_dtype': name}})}")
    assert DtypeEnum(given.grad_accum_dtype) is DtypeEnum(name)


@pytest.mark.parametrize(
    ("content", "sums", "communication"),
    [
        ({}, "fp32", torch.float32),
        ({"communication_data_type": "fp32"}, "fp32", torch.float32),
        ({"communication_data_type": "fp32", "data_types": {"grad_accum_dtype": "bf16"}}, "bf16", torch.float32),
        ({"communication_data_type": "bf16"}, "bf16", None),  # None is the model's dtype
    ],
)
def test_gradients_travel_in_the_dtype_that_the_file_names(config, content, sums, communication):
    given = given_to_deepspeed(f"--bf16 {config(content)}")
    assert (given.grad_accum_dtype, given.communication_data_type) == (sums, communication)


def test_the_defaults_that_differ_are_those_in_the_manual(config):
    content = {"fp16": {"enabled": True}, "optimizer": {"type": "Adam"}}
    ours, theirs = given_to_deepspeed(config(content)), read_by_deepspeed(content)
    assert theirs.float16_config.initial_scale_power == 16
    assert ours.float16_config.model_dump() == theirs.float16_config.model_dump() | {"initial_scale_power": 32}
    assert ours.gradient_clipping == theirs.gradient_clipping == 1.0
    run, adam = parse(config(content)), inspect.signature(FusedAdam).parameters
    assert (run.optimizer.adam_beta1, run.optimizer.adam_beta2) == adam["betas"].default
    assert run.optimizer.adam_eps == adam["eps"].default
    assert (run.schedule.weight_decay, adam["weight_decay"].default) == (0.01, 0)

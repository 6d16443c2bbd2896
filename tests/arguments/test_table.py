import json
from dataclasses import MISSING, fields
from pathlib import Path
from typing import get_type_hints

import pytest

from megatron.config import ModelConfig, run
from megatron.config.arguments import SHORTHANDS, SYNONYMS, parse_run
from megatron.config.flags import FLAGS, SECTIONS, Kind
from megatron.config.flags.parser import build_parser
from megatron.config.run import RunConfig
from tests.arguments.command_line import parse, refusal

UPSTREAM = Path(__file__).parents[3] / "shared/upstream/flags.json"
FIELDS = {field.name: field for config in get_type_hints(RunConfig).values() for field in fields(config)}
OUR_OWN = {
    *("lora_rank", "lora_alpha", "lora_dropout", "lora_targets"),
    "qkv_layout",
    "context_parallel_size",
    *("layers_without_experts", "moe_router_pre_softmax", "moe_ffn_hidden_size", "moe_shared_expert_gate"),
    "moe_shared_expert_intermediate_size",
    *("qk_layernorm", "qk_layernorm_all_heads", "norm_placement", "parallel_residual", "geglu", "add_qkv_bias"),
    *("embedding_scale", "attention_scale", "attention_window", "attention_window_layers", "layers_without_rotary"),
    *(name for name in FIELDS if name.startswith("rope_") and name != "rope_theta"),
    *("rotary_base", "rotary_scaling_factor", "rope_type", "use_rope_scaling", "no_rope_freq"),
    "attention_backend",
    "fused_kernels",
    "compile",
    "optimizer_backend",
    "keep_checkpoints",
    "async_save",
    "calculate_per_token_loss",
}


def of_kind(*kinds):
    return [flag for flag in FLAGS.values() if flag.kind in kinds]


def with_another_value(flag):
    if flag.choices:
        return flag.spell(next(choice for choice in flag.choices if choice != flag.default))
    return flag.spell(7)


@pytest.mark.skipif(not UPSTREAM.exists(), reason="needs the recorded flags of Megatron-DeepSpeed")
def test_the_parser_has_every_upstream_option():
    actions = {action.dest: action for action in build_parser()._actions if action.dest != "help"}
    options = json.loads(UPSTREAM.read_text())
    assert set(actions) - OUR_OWN == {option["dest"] for option in options}
    for option in options:
        dest = option["dest"]
        action = actions[dest]
        assert (action.option_strings, action.const) == (option["flags"], option["const"])
        assert (action.nargs or None) == (option["nargs"] or None), dest
        assert action.default == (None if dest in ("zero_stage", "distributed_backend") else option["default"]), dest
        assert set(action.choices or ()) - {"ByteTokenizer"} == set(option["choices"] or ()), dest
        if option["type"]:
            wider = dest in ("rope_theta", "exit_duration_in_mins", "distributed_timeout_minutes")
            assert action.type.__name__ == ("float" if wider else option["type"]), dest


def test_no_two_rows_share_a_destination():
    assert len(FLAGS) == sum(map(len, SECTIONS.values()))


def test_the_built_flags_are_those_that_reach_a_field():
    tuning = {
        "zero_reduce_scatter",
        "zero_contigious_gradients",
        "zero_reduce_bucket_size",
        "zero_allgather_bucket_size",
    }
    indirect = {*SYNONYMS, *SHORTHANDS, *tuning, "deepspeed", "deepspeed_config", "use_distributed_optimizer"}
    indirect |= {"rope_type", "no_rope_freq", "aml_data_download_path"}
    without_flags = set(FIELDS) - set(FLAGS)
    assert {flag.dest for flag in of_kind(Kind.BUILT)} - indirect == set(FIELDS) - without_flags
    from_json = {"deepspeed_options", "deepspeed_scheduler", "deepspeed_curriculum"}
    assert without_flags == {"world_size", *from_json, "embedding_dropout", "embedding_padding_id"}


def test_a_flag_and_its_field_have_one_default_but_for_upstreams_random_routing():
    differing = set()
    for flag in of_kind(Kind.BUILT):
        if flag.dest in FIELDS and flag.default is not None and FIELDS[flag.dest].default is not MISSING:
            default = tuple(flag.default) if isinstance(flag.default, list) else flag.default
            if default != FIELDS[flag.dest].default:
                differing.add(flag.dest)
    assert differing == {"moe_token_dropping", "moe_top2_2nd_expert_sampling"}


@pytest.mark.parametrize("with_json", [False, True])
def test_what_is_not_given_has_the_default_of_its_field(with_json, tmp_path):
    path = tmp_path / "ds.json"
    path.write_text(json.dumps({"optimizer": {"params": {"lr": 0.01}}, "zero_optimization": {"stage": "auto"}}))
    assert parse(f"--deepspeed_config {path}" if with_json else "") == RunConfig(
        model=ModelConfig(num_layers=2, hidden_size=32, num_attention_heads=4, max_position_embeddings=16),
        parallel=run.ParallelConfig(),
        tokenizer=run.TokenizerConfig(tokenizer_type=run.DEFAULT_TOKENIZER),
        data=run.DataConfig(seq_length=16),
        optimizer=run.OptimizerConfig(),
        schedule=run.ScheduleConfig(micro_batch_size=2, global_batch_size=2, train_iters=10, lr=0.01),
        loop=run.LoopConfig(),
        checkpoint=run.CheckpointConfig(),
        logging=run.LoggingConfig(),
    )


def test_no_ops_and_settings_of_features_that_are_off_leave_the_run_unchanged():
    assert parse(" ".join(map(with_another_value, of_kind(Kind.NO_OP, Kind.SETTING)))) == parse()


def test_all_flags_that_are_not_built_are_refused_at_once_with_a_way_out():
    flags = of_kind(Kind.REFUSED)
    lines = refusal(" ".join(map(with_another_value, flags))).splitlines()
    assert [line.split()[0] for line in lines] == [flag.names[0] for flag in flags]
    assert all(line.endswith(flag.note.way_out) for line, flag in zip(lines, flags, strict=True))


def test_flags_that_are_not_built_accept_their_neutral_value():
    neutral = "--num-experts-teacher 1 1 --remote-device none"
    assert parse(neutral) == parse()


@pytest.mark.parametrize(
    "flag", ["--tokenizer-type BertWordPieceCase", "--distributed-backend ccl", "--num-experts-switch 8"]
)
def test_a_value_that_is_not_built_is_refused(flag):
    assert refusal(flag).startswith(f"{flag} is not built")


def test_help_lists_every_flag(capsys):
    with pytest.raises(SystemExit) as stop:
        parse_run(["--help"])
    words = set(capsys.readouterr().out.replace(",", " ").split())
    assert stop.value.code == 0
    assert {name for flag in FLAGS.values() for name in flag.names} <= words

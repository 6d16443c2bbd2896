"""A config's rotary settings mean what they mean in transformers, and an export states new ones so that it follows."""

import json
from dataclasses import replace

import pytest
import torch

import megatron
from megatron.checkpointing import hf_files, native
from megatron.checkpointing.convert import convert
from megatron.checkpointing.formats import open_checkpoint
from megatron.checkpointing.source import logical_tensors
from megatron.errors import UsageError
from megatron.parallel.group import Group
from tests.checkpointing.sources import IDS, VARIANTS, load_hf, make_hf
from tests.checkpointing.test_families import read
from tests.models import assert_matches

ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 3.0, ORIGINAL: 8, "beta_slow": 0.05}
FACTORS = {"short_factor": [1.0, 1.1, 1.2, 1.5], "long_factor": [1.5, 2.0, 3.0, 4.0]}
LONGROPE = {"rope_type": "longrope", ORIGINAL: 8, **FACTORS}


def assert_same_logits(ours, theirs, lengths=(8, 9, 14)):
    """LongRoPE's threshold in these tests is 8 or 10."""
    with torch.no_grad():
        for length in lengths:
            assert_matches(ours(IDS[:, :length])[0], theirs(IDS[:, :length]).logits, name=f"length {length}")


def by_kind(full, sliding):
    parameters = {"full_attention": {"rope_theta": 90.0, **full}, "sliding_attention": {"rope_theta": 90.0, **sliding}}
    return {"rope_scaling": None, "rope_parameters": parameters}


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("llama", {"rope_scaling": {**YARN, "mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("llama", {"rope_scaling": {**YARN, "mscale": 2.0, "beta_fast": 0}}),
        ("mistral", {"rope_scaling": {**YARN, "factor": None, "truncate": False}}),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
        ("llama", {"rope_scaling": LONGROPE}),
        ("smollm3", {"rope_scaling": {**LONGROPE, "factor": 9.0}}),
        ("olmo2", {"rope_scaling": {**LONGROPE, "attention_factor": 1.4}}),
        ("phi3, longrope", {}),
        ("phi3", {"partial_rotary_factor": 1.0, ORIGINAL: 8, "rope_scaling": {"type": "su", **FACTORS}}),
        ("gpt-neox", {"rope_scaling": YARN}),
        ("olmo3", by_kind(YARN, YARN)),
        ("olmo3", by_kind(YARN, {"rope_type": "default", "rope_theta": 7.0})),
        ("gemma3", {"layer_types": ["full_attention"] * 2}),
        ("gemma3", {"layer_types": ["sliding_attention"] * 2}),
    ],
)
def test_a_scaling_is_read_and_exported_as_transformers_computes_it(variant, changes, tmp_path):
    theirs = make_hf(tmp_path / "in", variant, **changes)
    model_type, settings = VARIANTS[variant]
    as_given = {"model_type": model_type, **settings, **changes}  # transformers saved it in its present spelling
    (tmp_path / "in/config.json").write_text(json.dumps(as_given))
    ours = megatron.from_pretrained(tmp_path / "in")
    assert_same_logits(ours, theirs)
    convert(open_checkpoint(tmp_path / "in"), tmp_path / "out", "hf")
    exported = load_hf(tmp_path / "out")
    assert type(exported) is type(theirs)
    assert_same_logits(ours, exported)


def extended(folder, variant, fields, **changes):
    """A run's checkpoint: the weights and files of a transformers model, under a new config."""
    make_hf(folder / "in", variant, **changes)
    start = open_checkpoint(folder / "in")
    config = replace(start.config, max_position_embeddings=80, **fields)
    tensors = [("weights", part, start.read(part)) for part in logical_tensors(config).values()]
    native.save(folder / "run", 1, config, tensors, {}, Group(), hf_files.gather(start.hf_files, None))
    return open_checkpoint(folder / "run")


STRETCH = {"rope_scaling_factor": 8.0, "rope_original_max_position_embeddings": 10}
TO_YARN = {"rope_scaling": "yarn", "rope_beta_slow": 0.05, **STRETCH}
TO_LONGROPE = {"rope_scaling": "longrope", "rope_short_factors": (1, 2, 3), "rope_long_factors": (4, 5, 6), **STRETCH}


@pytest.mark.parametrize(
    ("variant", "changes", "fields"),
    [
        ("llama3", {ORIGINAL: 16, "sliding_window": 32}, TO_YARN),
        ("qwen3", {}, {"rope_scaling": None, "rope_theta": 70.0}),
        ("gemma3", {}, {**TO_YARN, "rope_theta": 70.0, "rope_local_theta": 5.0}),
        ("olmo3", {}, TO_YARN),
        ("phi3", {}, TO_LONGROPE),
        ("phi3, longrope", {}, {**TO_LONGROPE, "rope_scaling_factor": 3.0}),
        ("phi3, longrope", {}, {"rope_scaling": None, "rope_theta": 70.0}),
        ("gpt-neox", {"rope_theta": 50, "partial_rotary_factor": 0.5}, {**TO_YARN, "rope_theta": 70.0}),
    ],
)
def test_an_export_states_a_new_context_under_the_old_keys_and_under_the_new(variant, changes, fields, tmp_path):
    convert(extended(tmp_path, variant, fields, **changes), tmp_path / "out", "hf")
    ours, path = megatron.from_pretrained(tmp_path / "run"), tmp_path / "out/config.json"
    written = json.loads(path.read_text())
    assert written["model_type"] == json.loads((tmp_path / "in/config.json").read_text())["model_type"]
    assert written["max_position_embeddings"] == 80
    legacy_keys = ("rope_scaling", "rope_theta", "rope_local_base_freq", "rotary_pct", "rotary_emb_base")
    for dropped in ((), ("rope_parameters",), legacy_keys):
        path.write_text(json.dumps({key: value for key, value in written.items() if key not in dropped}))
        assert_same_logits(ours, load_hf(path.parent), lengths=(10, 11))


def test_phi3s_legacy_scaling_has_only_the_keys_that_transformers_4_allows_or_comes_with_a_note(tmp_path):
    notes = convert(extended(tmp_path / "a", "phi3", TO_LONGROPE), tmp_path / "out", "hf")
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert set(written["rope_scaling"]) == {"type", "short_factor", "long_factor"}
    assert "transformers 4" not in " ".join(notes)
    notes = convert(extended(tmp_path / "b", "phi3", TO_LONGROPE | {"rope_scaling_factor": 3.0}), tmp_path / "c", "hf")
    assert "load the export with transformers 5" in " ".join(notes)


def test_a_phi3_with_yarn_is_exported_as_the_family_that_can_state_it(tmp_path):
    source = extended(tmp_path, "phi3", TO_YARN, partial_rotary_factor=1.0)
    assert "written as transformers' MistralForCausalLM" in convert(source, tmp_path / "out", "hf")
    assert_same_logits(megatron.from_pretrained(tmp_path / "run"), load_hf(tmp_path / "out"), lengths=(10, 11))


@pytest.mark.parametrize(
    ("variant", "fields", "message"),
    [
        ("phi3", TO_YARN, "Phi3ForCausalLM cannot state rope_scaling yarn, only longrope"),
        ("gemma3", TO_YARN | {"rope_truncate": False}, "gemma3_text: rope_parameters.truncate False"),
    ],
)
def test_a_scaling_that_the_family_cannot_state_is_refused_by_name(variant, fields, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        convert(extended(tmp_path, variant, fields), tmp_path / "out", "hf")


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("qwen3", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type 'dynamic'"),
        ("qwen3", {"rope_scaling": {"type": "linear", "factor": None}}, "factor must be a positive number"),
        ("olmo2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ("gemma3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ("gemma3", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_parameters.type 'linear'"),
        ("olmo3", by_kind(YARN, {**YARN, "factor": 2.0}), "sliding_attention with a scaling of its own"),
        ("olmo3", {"rope_scaling": None, "rope_parameters": YARN}, "transformers ignores it in this family"),
        ("gpt-neox", {"rope_theta": 1e6}, "rope_theta 1000000.0 is not supported: transformers 5 uses 50"),
    ],
)
def test_rotary_settings_that_cannot_be_followed_are_refused_by_name(variant, changes, message):
    with pytest.raises(UsageError, match=message):
        read(variant, **changes)

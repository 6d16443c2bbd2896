"""The flags of rotary positions, from scratch and on a loaded model."""

from dataclasses import replace

import pytest

from megatron.config import ModelConfig, adoption, arguments
from megatron.errors import UsageError
from tests.arguments.command_line import argv, parse, refusal

ROTARY = "--use-rotary-position-embeddings"
PLAIN = ModelConfig(
    num_layers=4, hidden_size=32, num_attention_heads=4, max_position_embeddings=32, use_rotary_position_embeddings=True
)
YARN = replace(
    PLAIN, rope_scaling="yarn", rope_scaling_factor=4, rope_original_max_position_embeddings=32, rope_beta_fast=16
)
LINEAR = replace(PLAIN, max_position_embeddings=64, rope_scaling="linear", rope_scaling_factor=2)


def adopted(loaded, flags):
    args = arguments.parse_pretrain_args(argv(flags, without="--num-layers --max-position-embeddings"))
    notes = adoption.adopt(args, loaded, None)
    return arguments.run_config_from_args(args).model, notes


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--rotary-base 500000", "--rotary-position-embeddings-theta 5e5"),
        ("--rope-type rope", ""),
        ("--rope-type yarn --rotary-scaling-factor 4", "--rope-scaling yarn --rope-scaling-factor 4"),
        ("--use-rope-scaling --rope-type rope", "--rope-scaling llama3 --rope-scaling-factor 8"),
        ("--use-rope-scaling --rope-scaling-factor 32", "--rope-scaling llama3 --rope-scaling-factor 32"),
        ("--num-layers 9 --no-rope-freq 4", "--num-layers 9 --layers-without-rotary 3 7"),
    ],
)
def test_megatron_lms_spellings_give_the_same_run(theirs, ours):
    assert parse(f"{ROTARY} {theirs}") == parse(f"{ROTARY} {ours}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rope-scaling-factor 4", "--rope-scaling-factor is read only by --rope-scaling linear or llama3 or yarn"),
        ("--use-rope-scaling --no-rope-truncate", "--no-rope-truncate is read only by --rope-scaling yarn"),
        ("--rope-scaling yarn", "--rope-scaling yarn needs --rope-scaling-factor"),
        ("--attention-window-layers 0", "--attention-window-layers needs layers with an --attention-window"),
        ("--rope-local-theta 50", "--rope-local-theta needs layers with an --attention-window"),
        ("--rope-type yarn --use-rope-scaling", "--use-rope-scaling contradicts --rope-type yarn"),
        ("--rotary-base 5 --rotary-position-embeddings-theta 6", "contradicts --rotary-base 5"),
        ("--no-rope-freq 2 --layers-without-rotary 1", "keep one"),
        ("--no-rope-freq 3", "--no-rope-freq must be from 1 to --num-layers 2"),
    ],
)
def test_a_flag_that_would_do_nothing_or_contradicts_another_is_refused(flags, message):
    assert message in refusal(f"{ROTARY} {flags}")


@pytest.mark.parametrize(
    ("loaded", "flags", "factor", "original", "beta"),
    [
        (PLAIN, "--seq-length 96 --rope-scaling yarn", 3, 32, 32),
        (PLAIN, "--seq-length 96 --rope-scaling yarn --rope-scaling-factor 8", 8, 32, 32),
        (PLAIN, "--seq-length 96 --rope-scaling yarn --rope-original-max-position-embeddings 16", 6, 16, 32),
        (YARN, "--seq-length 64 --rope-scaling yarn", 4, 32, 16),
        (YARN, "--seq-length 256 --rope-scaling yarn", 8, 32, 16),
        (YARN, "--seq-length 256 --rope-scaling llama3", 8, 32, 32),
        (LINEAR, "--seq-length 256 --rope-scaling yarn", 8, 32, 32),
    ],
)
def test_what_is_left_out_of_a_scaling_follows_from_the_loaded_model(loaded, flags, factor, original, beta):
    model, _ = adopted(loaded, flags)
    assert (model.rope_scaling_factor, model.rope_original_max_position_embeddings) == (factor, original)
    assert model.rope_beta_fast == beta


def test_derived_values_are_printed_as_changes_and_not_as_the_checkpoints():
    _, (taken, changed) = adopted(PLAIN, "--seq-length 96 --rope-scaling yarn")
    assert changed.endswith("--rope-scaling yarn --rope-scaling-factor 3.0 --rope-original-max-position-embeddings 32")
    assert "--rope" not in taken
    assert "--max-position-embeddings" not in taken


@pytest.mark.parametrize(
    ("loaded", "length", "warns"), [(PLAIN, 32, False), (PLAIN, 33, True), (YARN, 128, False), (YARN, 129, True)]
)
def test_only_a_length_past_the_scaled_context_gets_a_warning(loaded, length, warns):
    _, notes = adopted(loaded, f"--seq-length {length}")
    assert any(note.startswith("warning") for note in notes) == warns


@pytest.mark.parametrize(
    ("loaded", "flags", "message"),
    [
        (PLAIN, "--seq-length 32 --rope-scaling yarn", "has nothing to stretch"),
        (YARN, "--seq-length 256 --rope-scaling linear --rope-beta-fast 8", "this model's scaling is linear"),
        (replace(PLAIN, max_position_embeddings=None), "--rope-scaling linear", "does not record its length"),
        (replace(PLAIN, use_rotary_position_embeddings=False), "--rotary-base 5", "the loaded model has none"),
    ],
)
def test_a_scaling_that_the_loaded_model_cannot_complete_is_refused(loaded, flags, message):
    with pytest.raises(UsageError, match=message):
        adopted(loaded, flags)


def test_the_layers_without_rotary_may_be_counted_in_a_loaded_model():
    assert adopted(PLAIN, "--no-rope-freq 2")[0].layers_without_rotary == (1, 3)

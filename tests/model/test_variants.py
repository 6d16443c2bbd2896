"""What the covering array does not reach of the layer's variants."""

from dataclasses import replace

import pytest
import torch

from megatron.errors import UsageError
from megatron.model import GPTModel
from megatron.parallel import Mesh
from tests import reference
from tests.models import LLAMA, assert_matches, build, expected_weights, sample, with_heads
from tests.parallel.test_layouts import check_training, in_layout

LONGROPE = replace(
    LLAMA,
    rope_scaling="longrope",
    rope_scaling_factor=4.0,
    rope_original_max_position_embeddings=8,
    rope_short_factors=(1.0, 1.1, 1.3, 1.6),
    rope_long_factors=(1.5, 2.0, 3.0, 4.0),
)
LOCAL = replace(LLAMA, attention_window=3, attention_window_layers=(0,), rope_local_theta=50.0)


@pytest.mark.parametrize(("heads", "tp"), [((6, 2), 1), ((6, 2), 4), ((9, 3), 2)], ids=str)
def test_a_layernorm_over_all_heads_counts_each_head_once_however_ranks_share_them(heads, tp):
    in_layout(check_training, with_heads(*heads, qk_layernorm_all_heads=True, apply_layernorm_1p=True), tp, 1)


def check_lengths_around_the_original(config, mesh):
    model, weights = build(config, mesh), expected_weights(config)
    for length in (8, 9):
        ids, positions = sample(length=length)[0], torch.arange(length)[None]
        expected = reference.gpt(config, weights, ids)[0]
        for own_positions in (None, mesh.split(positions, 1)):
            assert_matches(mesh.join(model(mesh.split(ids, 1), own_positions)[0], 1), expected)


@pytest.mark.parametrize("chunks", [False, True])
def test_longrope_follows_the_whole_length_though_only_the_last_rank_or_chunk_passes_the_original(chunks):
    fpdt = {"ds_sequence_parallel_fpdt": chunks, "ds_sequence_parallel_fpdt_offloading": chunks}
    config = replace(LONGROPE, **fpdt, ds_sequence_parallel_fpdt_chunk_size=4)
    in_layout(check_lengths_around_the_original, config, 1, 2)


def test_with_their_own_lengths_packed_documents_get_the_angles_that_they_get_alone():
    model, ids = build(LONGROPE), sample(length=13)[0][:1]
    documents = torch.tensor([[1] * 3 + [2] * 10])
    positions, lengths = torch.tensor([[*range(3), *range(10)]]), torch.tensor([[3] * 3 + [10] * 10])
    alone = torch.cat([model(part)[0] for part in ids.split([3, 10], 1)], 1)
    assert_matches(model(ids, positions, documents, rotary_lengths=lengths)[0], alone)
    with pytest.raises(UsageError, match=r"rotary_lengths has shape \[1, 2\]"):
        model(ids, positions, documents, rotary_lengths=lengths[:, :2])


def test_zero_centred_norms_start_as_plain_ones_do():
    logits = []
    for is_centred in (False, True):
        torch.manual_seed(0)
        config = replace(LLAMA, apply_layernorm_1p=is_centred, qk_layernorm=True, norm_placement="both")
        logits.append(GPTModel(config, mesh=Mesh.single())(sample()[0])[0])
    assert_matches(*logits)


def test_a_small_zero_centred_weight_counts_in_bf16():
    norm = GPTModel(replace(LLAMA, apply_layernorm_1p=True, bf16=True), mesh=Mesh.single()).encoder.final_layernorm
    hidden = torch.randn(50, 2, 32).bfloat16()
    plain = norm(hidden)
    torch.nn.init.constant_(norm.weight, 2**-9)  # which bf16 cannot add to 1
    assert norm(hidden).dtype == torch.bfloat16
    assert norm(hidden).float().abs().sum() > plain.float().abs().sum()


def test_one_given_rotary_table_is_refused_for_a_model_that_needs_two():
    with pytest.raises(UsageError, match="layers with a window need another"):
        build(LOCAL).encoder(torch.randn(4, 1, 32), rotary_pos_emb=torch.zeros(4, 1, 1, 8))


@pytest.mark.parametrize(
    ("base", "changes", "message"),
    [
        (LLAMA, {"geglu": True}, "--swiglu and --geglu"),
        (LLAMA, {"layers_without_rotary": (2,)}, "layers_without_rotary .* count from 0"),
        (LLAMA, {"embedding_scale": 0.0}, "--embedding-scale must be positive"),
        (LLAMA, {"rope_scaling": "yarn", "rope_beta_slow": 40.0}, "--rope-beta-fast must be at least"),
        (LONGROPE, {"rope_long_factors": (1.0, 2.0)}, "--rope-long-factors with 4 positive numbers"),
        (LONGROPE, {"rope_short_factors": None}, "--rope-short-factors with 4 positive numbers"),
        (LOCAL, {"use_rotary_position_embeddings": False}, "rope_local_theta needs"),
    ],
)
def test_fields_that_describe_no_model_are_refused(base, changes, message):
    with pytest.raises(UsageError, match=message):
        replace(base, **changes)

"""Experts on real ranks, in the cases that the covering array's equal batches do not reach."""

from dataclasses import replace

import pytest
import torch

from megatron.errors import UsageError
from megatron.parallel import Mesh, launch
from tests.experts.models import RESIDUAL, SHARED, TOP_1, check_losses_and_gradients
from tests.experts.test_layer import FPDT
from tests.models import assert_matches, build, sample
from tests.ranks import on_ranks


@pytest.mark.parametrize("changes", [{}, FPDT], ids=["plain", "fpdt"])
def test_expert_parallel_ranks_may_have_sequences_of_different_lengths(changes):
    on_ranks(2, check_losses_and_gradients, replace(SHARED, **changes), (7, 17), ep=2)


def test_a_rank_may_hold_no_expert():
    on_ranks(4, check_losses_and_gradients, RESIDUAL, sp=2, ep=4)


def test_experts_are_split_over_tensor_and_expert_parallel_ranks_at_once():
    config = replace(RESIDUAL, sequence_parallel=True, **FPDT)
    # The terms of a mixing bias's gradient nearly cancel, and fp32's rounding alone reaches the bound.
    on_ranks(4, check_losses_and_gradients, config, (4, 13), dtype=torch.float64, tp=2, ep=2)


@pytest.mark.parametrize("sizes", [{"tp": 2}, {"pp": 2}, {"cp": 2, "ep": 2}], ids=str)
def test_every_rank_gets_the_whole_balance_loss(sizes):
    on_ranks(2, check_losses_and_gradients, RESIDUAL, **sizes)


def check_dropping():
    config = replace(TOP_1, topk=2, moe_token_dropping=True, moe_train_capacity_factor=0.5)
    results = []
    with torch.device(launch.local_device()):
        for mesh in (Mesh(), Mesh(ep=2)):
            model, (ids, labels, segments, _) = build(config, mesh), sample(seed=mesh.dp_rank)
            losses, _ = model(ids, None, segments, labels=labels)
            losses.mean().backward()
            results.append([losses, model.embedding.word_embeddings.weight.grad])
        without_limit, _ = build(replace(config, moe_token_dropping=False))(ids, None, segments, labels=labels)
    for with_ep, without_ep in zip(*results, strict=True):
        assert_matches(with_ep, without_ep)
    assert (losses - without_limit).abs().max() > 0.1


def test_dropped_tokens_that_are_not_sent_give_what_a_weight_of_zero_gives():
    on_ranks(2, check_dropping)


def test_ep_must_divide_the_ranks():
    with pytest.raises(UsageError, match="ep=2 must divide 1"):
        Mesh(ep=2)

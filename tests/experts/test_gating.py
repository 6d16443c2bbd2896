"""The router against DeepSpeed's own gating functions."""

from dataclasses import replace

import pytest
import torch

from megatron.execution.balance import Balance, Routing
from megatron.model.router import choose_experts
from tests.experts.models import TOP_1
from tests.models import assert_matches

TOKENS, EXPERTS = 250, 5


# With a factor of 1.1 the capacity is 55 tokens for each choice, and rounding in fp64 would add one.
@pytest.mark.parametrize(("factor", "least"), [(1.0, 4), (1.1, 0), (0.3, 0), (0.1, 20), (None, 0)])
@pytest.mark.parametrize("topk", [1, 2, 3])
def test_weights_dropped_tokens_and_the_balance_loss_are_deepspeeds(topk, factor, least):
    from deepspeed.moe.sharded_moe import top1gating, top2gating, topkgating

    logits = torch.randn(TOKENS, EXPERTS, generator=torch.Generator().manual_seed(0)) + torch.arange(EXPERTS) / 2
    limit = {"capacity_factor": factor or 1.0, "min_capacity": least, "drop_tokens": factor is not None}
    if topk == 1:
        their_loss, by_slot, *_ = top1gating(logits, **limit)
    elif topk == 2:
        their_loss, by_slot, *_ = top2gating(logits, **limit, top2_2nd_expert_sampling=False)
    else:
        their_loss, by_slot, *_ = topkgating(logits, topk, **limit)
    theirs = by_slot.sum(2)

    config = replace(TOP_1, num_layers=1, num_experts=EXPERTS, topk=topk, moe_min_capacity=least)
    config = replace(config, moe_token_dropping=factor is not None, moe_train_capacity_factor=factor or 1.0)
    balance = Balance(config)
    experts, weights, _ = choose_experts(logits, config, 0, Routing(seed=0, balance=balance), trains=True)
    ours = torch.zeros_like(logits).scatter(1, experts, weights)

    assert_matches(balance.losses(logits, [0], [])[0], their_loss)
    assert torch.equal(ours.count_nonzero(0), theirs.count_nonzero(0))
    if topk == 1:  # each keeps a random subset
        in_both = (ours != 0) & (theirs != 0)
        ours, theirs = ours[in_both], theirs[in_both]
    assert_matches(ours, theirs)

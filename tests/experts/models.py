"""Small models with experts, and their check against the float64 reference."""

from dataclasses import replace

import torch

from megatron.parallel import Mesh, launch
from tests import reference
from tests.models import GPT, LLAMA, assert_gradients_match, assert_matches, build, expected_weights, sample

TOP_1 = replace(GPT, num_experts=3, expert_interval=1)
RESIDUAL = replace(GPT, num_layers=4, num_experts=(5, 2), topk=2, mlp_type="residual")
SHARED = replace(
    LLAMA,
    num_experts=5,
    expert_interval=1,
    topk=3,
    moe_router_pre_softmax=True,
    moe_ffn_hidden_size=22,
    moe_shared_expert_intermediate_size=18,
    moe_shared_expert_gate=True,
)
MODELS = {"top 1": TOP_1, "residual": RESIDUAL, "shared": SHARED}


def reference_losses(config, weights, ids, labels, segments, loss_mask):
    """The mean loss, and each expert layer's balance loss."""
    routers = []
    logits, _ = reference.gpt(config, weights, ids, segments, routers=routers)
    mean = (reference.token_losses(logits, labels) * loss_mask).sum() / loss_mask.sum()
    return mean, torch.stack([reference.balance_loss(each[segments != 0], config.topk) for each in routers])


def check_losses_and_gradients(config, lengths=(13, 13), tolerance=1e-5, dtype=torch.float32, **sizes):
    """Data-parallel rank r has a batch of its own, with `lengths[r]` tokens."""
    with torch.device(launch.local_device()):
        mesh = Mesh(**sizes)
        model, weights = build(config, mesh).to(dtype), expected_weights(config)
        batches = [sample(length=lengths[rank], seed=rank) for rank in range(mesh.dp)]
        expected = [reference_losses(config, weights, *batch) for batch in batches]
        factors = torch.arange(1, len(expected[0][1]) + 1)
        (sum(mean + (balance * factors).sum() for mean, balance in expected) / mesh.dp).backward()

        ids, labels, segments, loss_mask = batches[mesh.dp_rank]
        ids, labels = (mesh.split(each, 1, config=config) for each in (ids, labels))
        mean, balance = model(ids, None, segments, labels=labels, loss_mask=loss_mask)
        assert_matches(mean, expected[mesh.dp_rank][0], tolerance)
        assert_matches(torch.stack(balance), expected[mesh.dp_rank][1], tolerance)
        (mean + (torch.stack(balance) * factors).sum()).backward()
        mesh.reduce_gradients(model)
        assert_gradients_match(model, weights)

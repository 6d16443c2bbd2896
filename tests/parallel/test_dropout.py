from dataclasses import replace

import pytest
import torch

from megatron.model import ParallelAttention, ParallelTransformerLayer
from megatron.parallel import Mesh, launch
from tests.models import GPT, LLAMA, build, sample
from tests.ranks import on_ranks


def hidden_mask(tp, sp, sequence_parallel):
    mesh = Mesh(tp=tp, sp=sp)
    config = replace(GPT, hidden_dropout=0.5, sequence_parallel=sequence_parallel)
    layer = build(config, mesh, ParallelTransformerLayer).to(launch.local_device())
    # Ranks of one replica disagree on the seed, and the replicas agree: neither may show.
    torch.manual_seed(mesh.model_group.rank)
    output, _ = layer(torch.zeros(8, 2, 32, device=launch.local_device()))
    return (output == 0).cpu()


@pytest.mark.parametrize(
    ("tp", "sp", "sequence_parallel", "owners"),
    [(2, 2, False, [0, 0, 2, 2]), (2, 1, False, [0, 0, 2, 2]), (2, 2, True, [0, 1, 2, 3]), (1, 2, False, [0, 1, 2, 3])],
)
def test_ranks_share_a_hidden_mask_exactly_when_they_hold_the_same_tokens(tp, sp, sequence_parallel, owners):
    masks = on_ranks(4, hidden_mask, tp, sp, sequence_parallel)
    assert [next(rank for rank, other in enumerate(masks) if torch.equal(mask, other)) for mask in masks] == owners
    assert all(0.15 < mask.float().mean() < 0.35 for mask in masks)


def score_masks(tp, sp):
    mesh, device = Mesh(tp=tp, sp=sp), launch.local_device()
    module = build(replace(GPT, attention_dropout=0.5), mesh, ParallelAttention).to(device)
    seen = []
    module.dense.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    torch.manual_seed(0)
    # Every token sees itself alone, so a head's output is zero exactly where its one score was dropped.
    module(mesh.split(torch.randn(16, 4, 32, device=device)), torch.arange(1, 17, device=device).expand(4, 16))
    return (mesh.join(seen[0]).unflatten(2, (-1, 8))[..., 0] == 0).cpu()


@pytest.mark.parametrize(("tp", "sp"), [(2, 2), (2, 1)])
def test_every_head_of_every_replica_has_its_own_attention_mask(tp, sp):
    masks = on_ranks(4, score_masks, tp, sp)
    heads = torch.cat(masks[:2] if sp == 2 else masks, dim=2).flatten(0, 1).T
    assert len(heads.unique(dim=0)) == len(heads) == 16 // sp


def check_replay(sequence_parallel):
    mesh, runs = Mesh(tp=2, sp=2), []
    noisy = replace(LLAMA, attention_dropout=0.3, hidden_dropout=0.3, sequence_parallel=sequence_parallel)
    with torch.device(launch.local_device()):
        ids, labels, segments, loss_mask = sample()
        for granularity in (None, "selective", "full"):
            model = build(replace(noisy, recompute_granularity=granularity), mesh)
            torch.manual_seed(1)
            model(mesh.split(ids, 1), None, segments, labels=mesh.split(labels, 1), loss_mask=loss_mask)[0].backward()
            runs.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert torch.equal(runs[0], runs[1])
    assert torch.equal(runs[0], runs[2])


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_recomputation_replays_the_masks_across_ranks(sequence_parallel):
    on_ranks(4, check_replay, sequence_parallel)

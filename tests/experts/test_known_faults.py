"""Faults that other libraries' experts have had."""

from dataclasses import replace

import pytest
import torch

from megatron.config.run import OptimizerConfig
from megatron.model import GPTModel
from megatron.parallel import Mesh, launch
from megatron.parallel.slices import load_logical, parameter_layouts
from tests import reference
from tests.experts.models import SHARED, TOP_1, check_losses_and_gradients, reference_losses
from tests.features import Combination
from tests.models import assert_matches, reader, sample
from tests.ranks import on_ranks
from tests.training.combined import check_run


def test_both_losses_are_right_with_packed_documents_sequence_parallelism_and_a_micro_batch_of_three(corpus, tmp_path):
    row = Combination("top1", "tp2", "sequence-parallel", "reset-attention-mask")
    check_run(row, corpus, tmp_path, schedule="--micro-batch-size 3 --global-batch-size 6")


@pytest.mark.parametrize("stages", ["pp1", "pp2", "pp2 interleaved", "pp4"])
def test_the_balance_loss_and_the_routers_gradients_do_not_grow_with_the_stages(stages, corpus, tmp_path):
    """SGD's momentum, which is saved and compared, is a sum of the gradients."""
    check_run(Combination("top1", *stages.split()), corpus, tmp_path, schedule="--num-layers 4 --global-batch-size 8")


def weights_that_starve_the_last_expert(config):
    weights = reference.random_weights(config)
    for layer in range(config.num_layers):
        weights[f"layers.{layer}.mlp_norm.bias"] += 1
        weights[f"layers.{layer}.mlp.router.weight"][-1] -= 0.5
    return weights


def check_steps_with_an_idle_rank():
    from megatron.training.engine import Engine

    mesh, initial, rate = Mesh(ep=2), weights_that_starve_the_last_expert(TOP_1), 0.02

    def build():
        model = GPTModel(TOP_1, mesh=mesh)
        load_logical(model, reader(initial))
        return model

    engine = Engine(build, TOP_1, OptimizerConfig(optimizer="sgd", zero_stage=2, clip_grad=1.0), mesh)
    with torch.device(launch.local_device()):
        weights, batches = reference.leaves(initial), [sample(length=7 + 3 * n, seed=n) for n in range(mesh.dp)]
    optimizer = torch.optim.SGD(weights.values(), lr=rate, momentum=0.9)
    ids, labels, segments, loss_mask = batches[mesh.dp_rank]
    for _ in range(3):
        optimizer.zero_grad()
        with torch.device(launch.local_device()):
            expected = [reference_losses(TOP_1, weights, *batch) for batch in batches]
        (sum(mean + balance.sum() for mean, balance in expected) / mesh.dp).backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()

        mean, balance = engine(ids, None, segments, labels=labels, loss_mask=loss_mask)
        assert not balance.tokens_per_expert[:, 2].any(), "the second rank's one expert must get no token"
        assert_matches(mean, expected[mesh.dp_rank][0])
        engine.backward(mean + sum(balance), 1)
        assert engine.step(rate, 0.0).grad_norm == pytest.approx(norm.item(), rel=1e-5)
    for parameter, layout in parameter_layouts(engine.model):
        assert_matches(parameter, layout.assemble(reader(weights), torch.float64), name=layout.slices[0].name)
    engine.close()


@pytest.mark.parametrize("ranks", [2, 4])
def test_zero_2_takes_its_steps_when_a_ranks_experts_get_no_token_and_the_lengths_differ(ranks):
    on_ranks(ranks, check_steps_with_an_idle_rank)


def test_full_recomputation_gives_the_adapters_gradients_when_the_lengths_differ():
    config = replace(SHARED, lora_rank=3, recompute_granularity="full", recompute_method="uniform")
    on_ranks(2, check_losses_and_gradients, config, (7, 12), ep=2)

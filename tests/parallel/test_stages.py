"""A model on a mesh with pipeline stages, called as any other."""

from dataclasses import replace

import pytest
import torch

from megatron.errors import UsageError
from megatron.model import GPTModel, ParallelTransformer
from megatron.parallel import Mesh, launch
from megatron.parallel.slices import parameter_layouts
from tests import reference
from tests.model.test_cache import flat
from tests.models import GPT, LLAMA, assert_gradients_match, assert_matches, build, expected_weights, sample
from tests.parallel.test_layouts import check_training
from tests.ranks import on_ranks


def in_pipeline(check, config, tp=1, sp=1, pp=2):
    return on_ranks(tp * sp * pp, _on_device, check, replace(config, num_layers=5), tp, sp, pp)


def _on_device(check, config, *sizes):
    with torch.device(launch.local_device()):
        return check(config, Mesh(*sizes))


def test_tied_embeddings_get_their_gradient_across_stages_that_hold_none():
    in_pipeline(check_training, GPT, pp=4)


def check_stack(config, mesh):
    stack, weights = build(config, mesh, ParallelTransformer), expected_weights(config)
    torch.manual_seed(0)
    hidden = torch.randn(32, 2, 11).permute(2, 1, 0)
    expected, _ = reference.transformer(
        config, weights, hidden.double(), reference.visibility(11, 11), torch.arange(11)[None]
    )
    output, _ = stack(hidden)
    assert_matches(output, expected)
    for result in (output, expected):
        result.sin().mean().backward()
    assert_gradients_match(stack, weights)


def test_the_stack_alone_runs_over_the_stages():
    in_pipeline(check_stack, LLAMA)


@torch.no_grad()
def check_cache(config, mesh):
    model, ids = build(config, mesh), sample()[0]
    expected, cache = reference.gpt(config, expected_weights(config), ids)
    first, past = model(ids[:, :9], get_present=True)
    second, past = model(ids[:, 9:], layer_past=past, get_present=True)
    assert len(past) == len(model.encoder.layers)
    assert_matches(torch.cat([first, second], dim=1), expected)
    assert_matches(flat(mesh.join_cache(past)), flat(cache))


def test_each_stage_caches_its_own_layers():
    in_pipeline(check_cache, LLAMA, tp=2)


def check_initial_weights(config, mesh):
    torch.manual_seed(mesh.world.rank)
    ours = GPTModel(config, mesh=mesh)
    torch.manual_seed(0)
    whole = {layout.slices[0].name: p for p, layout in parameter_layouts(GPTModel(config, mesh=Mesh.single()))}
    assert all(torch.equal(p, whole[layout.slices[0].name]) for p, layout in parameter_layouts(ours))
    with pytest.raises(UsageError, match="4 pipeline stages need as many layers"):
        GPTModel(replace(config, num_layers=3), mesh=mesh)


def test_one_seed_gives_the_weights_of_one_process():
    in_pipeline(check_initial_weights, GPT, pp=4)

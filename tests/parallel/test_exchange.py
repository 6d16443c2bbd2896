import pytest
import torch

from megatron.config import ModelConfig
from megatron.parallel import Mesh, launch
from megatron.parallel.group import even_lengths
from megatron.parallel.heads import Heads, tensor_parallel_heads
from megatron.parallel.projection import QueryKeyValueLinear
from megatron.parallel.sequence.ulysses import Ulysses
from megatron.parallel.slices import load_logical
from tests import reference
from tests.models import assert_matches, reader, with_heads
from tests.ranks import on_ranks


def check_exchange(length, heads, batch_first):
    mesh, count = Mesh(sp=2), 3 * length * 3 * heads * 8
    numbers = torch.arange(count, dtype=torch.float32, device=launch.local_device())
    whole = (
        numbers.view(3, 3, length, heads, 8).transpose(1, 2) if batch_first else numbers.view(3, length, 3, heads, 8)
    )
    parts = [mesh.split(tensor).requires_grad_() for tensor in whole]
    ulysses, lengths = Ulysses(mesh.sp_group, Heads(range(heads), 1)), even_lengths(length, 2)
    scattered = ulysses.scatter(*parts, lengths)
    for tensor, part, ours in zip(whole, parts, scattered, strict=True):
        assert torch.equal(ours, tensor.tensor_split(2, dim=2)[mesh.sp_rank])
        back = ulysses.gather(ours, lengths)
        assert torch.equal(back, part)
        (grad,) = torch.autograd.grad(back, part, 2 * part.detach(), retain_graph=True)
        assert torch.equal(grad, 2 * part)


@pytest.mark.parametrize(("length", "heads"), [(8, 4), (10, 4), (10, 6), (7, 5)])
@pytest.mark.parametrize("batch_first", [False, True])
def test_each_rank_gets_exactly_its_heads_and_the_way_back_restores_the_input(length, heads, batch_first):
    on_ranks(2, check_exchange, length, heads, batch_first)


def check_projection(key_values, tp):
    config, mesh = with_heads(8, key_values), Mesh(tp=tp)
    weights, name = reference.random_weights(config), "layers.0.attention"
    projection = QueryKeyValueLinear(config, mesh, name)
    load_logical(projection, reader(weights))
    hidden = torch.randn(5, 2, 32, generator=torch.Generator().manual_seed(0))
    own = [projection.heads.queries, projection.heads.key_values, projection.heads.key_values]
    split = projection.to(launch.local_device())(hidden.to(launch.local_device()))
    for part, ours, heads in zip(("query", "key", "value"), split, own, strict=True):
        separate = hidden @ weights[f"{name}.{part}.weight"].T + weights[f"{name}.{part}.bias"]
        assert_matches(ours, separate.unflatten(2, (-1, 8))[:, :, heads])


@pytest.mark.parametrize(("key_values", "tp"), [(8, 1), (2, 1), (2, 2), (1, 1), (1, 2)])
def test_the_fused_projection_equals_three_separate_ones(key_values, tp):
    on_ranks(2, check_projection, key_values, tp)


def test_every_head_is_dealt_exactly_once_for_all_small_sizes():
    for groups in range(1, 6):
        for queries in range(groups, 4 * groups + 1, groups):
            config = ModelConfig(
                num_layers=1, hidden_size=queries, num_attention_heads=queries, num_key_value_heads=groups
            )
            for tp in range(1, queries + 1):
                ranks = tensor_parallel_heads(config, tp, 1)
                assert [head for rank in ranks for head in rank.queries] == list(range(queries))
                assert [head for rank in ranks for head in rank.owned_key_values] == list(range(groups))
                assert all(rank.queries and len(rank.runs()) == 1 for rank in ranks)

"""The expert layer and its balance loss, in one process."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from megatron.errors import UsageError
from megatron.execution.balance import BalanceGroups, Routing
from megatron.kernels import grouped
from megatron.model import ParallelTransformer, ParallelTransformerLayer
from megatron.model.router import choose_experts
from megatron.parallel import Mesh
from megatron.parallel.slices import load_logical
from tests import reference
from tests.experts.models import MODELS, SHARED, TOP_1, check_losses_and_gradients
from tests.models import GPT, assert_gradients_match, assert_matches, build, expected_weights, reader, sample

pytestmark = pytest.mark.usefixtures("device")

FPDT = {"ds_sequence_parallel_fpdt": True, "ds_sequence_parallel_fpdt_chunk_size": 5}
EXECUTIONS = {"plain": {}, "recomputed": {"recompute_granularity": "full"}, "fpdt": FPDT}


@pytest.mark.parametrize("execution", EXECUTIONS)
@pytest.mark.parametrize("name", MODELS)
def test_losses_and_gradients_match_the_reference(name, execution):
    check_losses_and_gradients(replace(MODELS[name], **EXECUTIONS[execution]))


@pytest.mark.slow
def test_a_compiled_layer_matches_the_reference():
    check_losses_and_gradients(replace(SHARED, compile=True))


def test_torchs_grouped_product_gives_the_same():
    """It is what runs in bf16 on an H100."""
    config = replace(TOP_1, ffn_hidden_size=48, num_experts=40, topk=2)  # so that some experts get no token
    with mock.patch.object(grouped, "is_one_kernel", return_value=True):
        check_losses_and_gradients(config)


@pytest.mark.parametrize("execution", EXECUTIONS)
def test_each_backward_pass_has_only_the_losses_that_it_starts_from(execution):
    config = replace(SHARED, **EXECUTIONS[execution])
    model, weights, (ids, *_) = build(config), expected_weights(config), sample()
    routers = []
    expected, _ = reference.gpt(config, weights, ids, routers=routers)
    logits, balance = model(ids)

    reference.balance_loss(routers[1].flatten(0, 1), config.topk).backward(retain_graph=True)
    balance[1].backward(retain_graph=True)
    assert_matches(model.encoder.layers[1].mlp.router.weight.grad, weights["layers.1.mlp.router.weight"].grad)
    expected.sin().mean().backward()
    logits.sin().mean().backward()
    assert_gradients_match(model, weights)


def test_groups_are_balanced_each_alone():
    model, weights, (ids, _, segments, _) = build(TOP_1), expected_weights(TOP_1), sample()
    routers = []
    reference.gpt(TOP_1, weights, ids, segments, routers=routers)
    by_group = [
        (segments == group).sum() * reference.balance_loss(routers[1][segments == group], 1) for group in (1, 2)
    ]
    _, balance = model(ids, None, segments, balance_groups=BalanceGroups(segments, 0.25))
    assert_matches(balance[1], sum(by_group) / 4)
    assert balance.tokens_per_expert[1].tolist() == routers[1][segments != 0].argmax(1).bincount(minlength=3).tolist()
    balance[1].backward()
    (sum(by_group) / 4).backward()
    assert_matches(model.encoder.layers[1].mlp.router.weight.grad, weights["layers.1.mlp.router.weight"].grad)


def test_a_cache_gives_the_logits_of_the_whole_sequence():
    model, (ids, *_) = build(SHARED).eval(), sample()
    _, past = model(ids[:, :-1], get_present=True)
    assert_matches(model(ids[:, -1:], layer_past=past, get_present=True)[0], model(ids)[0][:, -1:])


def test_the_num_experts_argument_builds_experts():
    config, hidden = replace(GPT, num_layers=4), torch.randn(7, 2, GPT.hidden_size)
    stack = ParallelTransformer(config, num_experts=[3, 2], mesh=Mesh.single())
    layers = [
        ParallelTransformerLayer(config, number, num_experts=count) for number, count in enumerate((1, 3, 1, 2), 1)
    ]
    for module in (stack, *layers):
        load_logical(module, reader(reference.random_weights(stack.config)))
    expected, balance = stack(hidden)
    total = torch.zeros(())
    for layer in layers:
        hidden, total = layer(hidden, aggregated_moe_loss=total)
    assert len(balance) == 2
    assert_matches(stack.final_layernorm(hidden), expected)
    assert_matches(total, sum(balance))


def test_a_layer_that_hides_the_context_from_its_experts_is_refused():
    model = build(TOP_1)
    layer = model.encoder.layers[1]
    layer.after_attention = lambda hidden, attended, context: layer.mlp(hidden, context.tp_lengths)
    with pytest.raises(UsageError, match=r"router of layer 1 .*mlp_options"):
        model(sample()[0])


def choices(logits, groups=None, seed=0, trains=True, **changes):
    config = replace(TOP_1, **{"moe_token_dropping": True, "moe_min_capacity": 0, **changes})
    return choose_experts(torch.as_tensor(logits), config, 0, Routing(groups, seed), trains)


def test_a_full_expert_keeps_first_choices_and_early_tokens_and_a_lone_survivor_weighs_1():
    logits = [[2.0, 1, 0], [2.0, 1, 0], [2.0, 0, 1], [1.0, 2, 0]]  # the capacity is 2 x 0.75 x 4 / 3 = 2
    experts, weights, is_kept = choices(logits, topk=2, moe_train_capacity_factor=0.75)
    assert experts.tolist() == [[0, 1], [0, 1], [0, 2], [1, 0]]
    assert is_kept.tolist() == [[True, True], [True, False], [False, True], [True, False]]
    assert weights[1:].tolist() == [[1, 0], [0, 1], [1, 0]]
    assert choices(logits, trains=False, topk=2, moe_eval_capacity_factor=1.5).is_kept.all()
    assert choices(logits, topk=2, moe_train_capacity_factor=0.75, moe_min_capacity=4).is_kept.all()


def test_with_one_choice_a_full_expert_keeps_a_random_subset_of_its_real_tokens():
    groups = torch.tensor([0] * 6 + [1] * 9)
    kept = torch.stack([choices([[1.0, 0, 0]] * 15, groups, seed).is_kept[:, 0] for seed in range(30)])
    assert kept.sum(1).tolist() == [3] * 30
    assert kept.any(0).tolist() == groups.bool().tolist()


def test_the_second_expert_is_drawn_by_the_probabilities_of_the_rest():
    logits = torch.tensor([0.6, 0.3, 0.1]).log().expand(4000, 3)
    experts = choices(logits, topk=2, moe_token_dropping=False, moe_top2_2nd_expert_sampling=True).experts
    assert (experts[:, 0] == 0).all()
    assert (experts[:, 1].bincount() / 4000).tolist() == pytest.approx([0, 0.75, 0.25], abs=0.03)


def test_recomputation_repeats_the_random_choices():
    config, (ids, labels, *_) = (
        replace(TOP_1, topk=2, moe_token_dropping=True, moe_top2_2nd_expert_sampling=True),
        sample(),
    )
    gradients = []
    for granularity in (None, "full"):
        model = build(replace(config, recompute_granularity=granularity))
        torch.manual_seed(0)
        losses, balance = model(ids, labels=labels)
        (losses.mean() + sum(balance)).backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert_matches(*gradients)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_experts": (4, 4, 4)}, "has 3 numbers.*makes 2 expert layers"),
        ({"num_experts": 0}, "positive whole numbers"),
        ({"topk": 4}, "--topk 4 is more than a layer's 3 experts"),
        ({"expert_interval": 3}, "none of the 2 layers"),
        ({"layers_without_experts": (2,)}, "count from 0"),
        ({"moe_shared_expert_gate": True}, "needs --moe-shared-expert-intermediate-size"),
        ({"lora_rank": 2, "lora_targets": ("q_proj", "up_proj")}, "take no adapter"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(changes, message):
    with pytest.raises(UsageError, match=message):
        replace(TOP_1, **changes)

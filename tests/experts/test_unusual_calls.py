"""Models with experts on inputs and in modes that a plain run does not meet."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch

from megatron.errors import UsageError
from megatron.model import GPTModel
from megatron.parallel import Mesh
from megatron.training.balance import BatchBalance
from tests.experts.models import SHARED, TOP_1
from tests.models import assert_matches, build, sample

RANDOM = replace(SHARED, topk=2, moe_token_dropping=True, moe_top2_2nd_expert_sampling=True)
CONFIGS = pytest.mark.parametrize("config", [SHARED, RANDOM], ids=["fixed", "random"])


@CONFIGS
def test_a_batch_of_padding_has_no_balance_loss(config):
    model, (ids, *_) = build(config), sample()
    logits, balance = model(ids, None, torch.zeros_like(ids))
    (logits.sum() + sum(balance)).backward()
    assert not torch.stack(balance).any()
    assert not balance.tokens_per_expert.any()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@CONFIGS
def test_a_nan_in_a_router_reaches_the_loss_and_its_gradient(config):
    """By those the loop knows to skip the step."""
    model, (ids, labels, segments, loss_mask) = build(config), sample()
    router = model.encoder.layers[0].mlp.router.weight
    router.data[1, 0] = torch.nan
    loss, balance = model(ids, None, segments, labels=labels, loss_mask=loss_mask)
    (loss + sum(balance)).backward()
    assert loss.isnan()
    assert router.grad.isnan().any()


def test_a_frozen_router_passes_the_balance_gradient_on():
    free, frozen, (ids, *_) = build(TOP_1), build(TOP_1), sample()
    for layer in frozen.encoder.layers:
        layer.mlp.router.requires_grad_(False)
    for model in (free, frozen):
        sum(model(ids)[1]).backward()
    assert_matches(*(model.embedding.word_embeddings.weight.grad for model in (frozen, free)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_model_and_its_results_can_be_copied(duplicate):
    model, (ids, *_) = build(SHARED), sample()
    with torch.inference_mode():
        expected, expected_balance = model(ids)
    logits, balance = duplicate(torch.no_grad(duplicate(model).forward)(ids))
    assert_matches(logits, expected)
    assert_matches(torch.stack(balance), torch.stack(expected_balance))
    assert torch.equal(balance.tokens_per_expert, expected_balance.tokens_per_expert)


class LogitsOnly(GPTModel):
    def forward(self, *arguments, **options):
        return super().forward(*arguments, **options)[0]


def test_the_loop_refuses_a_model_that_hides_its_balance_loss():
    model, balance = build(TOP_1, kind=LogitsOnly), BatchBalance(TOP_1, Mesh.single())
    with balance.watching(model):
        loss = model(sample()[0][:1]).sum()
    assert balance.added_to(loss, is_included=True) is loss
    with pytest.raises(UsageError, match=r"no balance loss.*subclass of GPTModel"):
        balance.added_to(loss, is_included=False)

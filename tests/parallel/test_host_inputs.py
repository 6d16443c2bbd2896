"""A call that is told what the host already knows exchanges no lengths or seeds, and gives the same answer."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from megatron.errors import UsageError
from megatron.parallel import Mesh, launch
from megatron.parallel.group import Group
from tests.models import GPT, LLAMA, build, sample
from tests.parallel.test_fpdt import chunked
from tests.ranks import on_ranks


def check_same_loss(config):
    mesh, device = Mesh(sp=2), launch.local_device()
    model = build(replace(config, hidden_dropout=0.3, attention_dropout=0.3), mesh).to(device)
    ids, labels, segments, loss_mask = sample()
    inputs = {"input_ids": mesh.split(ids, 1, config=config), "labels": mesh.split(labels, 1, config=config)}
    inputs |= {"attention_mask": segments, "loss_mask": loss_mask}

    torch.manual_seed(1)
    asked, _ = model(**{name: tensor.to(device) for name, tensor in inputs.items()})
    torch.manual_seed(1)
    with mock.patch.object(Group, "gather_ints", side_effect=AssertionError("the ranks exchanged numbers")):
        told, _ = model(**inputs, sequence_length=13, dropout_seed=int(torch.randint(2**62, ())))
    assert torch.equal(told, asked)
    with pytest.raises(UsageError, match=r"part of sequence_length=20 is \d+; cut the sequence with mesh.split"):
        model(**inputs, sequence_length=20)


@pytest.mark.parametrize("config", [GPT, chunked(LLAMA, 5)], ids=["gpt", "llama under fpdt"])
def test_host_inputs_with_a_length_and_a_seed_give_the_same_loss(config):
    on_ranks(2, check_same_loss, config)

"""What a run settles before it trains."""

import os
from unittest import mock

import torch

from megatron.parallel import Mesh, launch
from tests.ranks import on_ranks
from tests.training.runs import ADAM, MODELS, _refusal, words


def refusal_without_gloo(argv):
    from megatron.training.engine import Engine

    with (
        mock.patch.object(Mesh, "side_group", side_effect=RuntimeError("Gloo connectFullMesh failed")),
        mock.patch.object(Engine, "__init__", side_effect=AssertionError("the model was built first")),
    ):
        return _refusal(argv)


def test_async_save_finds_out_at_the_start_that_gloo_cannot_connect(corpus, tmp_path):
    argv = words(corpus, MODELS["gpt"], ADAM, f"--save {tmp_path} --async-save")
    for message in on_ranks(2, refusal_without_gloo, argv):
        assert all(part in message for part in ("--async-save", "connectFullMesh", "GLOO_SOCKET_IFNAME"))


def local_ranks_that_deepspeed_sees():
    from megatron.training import zero

    names = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")
    with (
        mock.patch.dict(os.environ, dict.fromkeys(names, "3")),
        mock.patch.object(launch, "local_device", return_value=torch.device("cuda", 0)),
    ):
        with zero.on_current_device():
            within = [os.environ[name] for name in names]
        return within, [os.environ[name] for name in names]


def test_deepspeed_is_given_the_gpu_that_a_rank_shares_and_not_its_local_rank():
    assert on_ranks(1, local_ranks_that_deepspeed_sees) == [(["0", "0"], ["3", "3"])]

"""The choice of GPU and back end, on real ranks whose torch.cuda is a stand-in."""

import io
import os
import socket
from contextlib import contextmanager, redirect_stderr
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import megatron
from megatron.errors import UsageError
from megatron.parallel import Mesh, functional, launch, placement
from megatron.parallel.group import Group
from tests.inference.models import make
from tests.ranks import on_ranks


@contextmanager
def visible_gpus(names, chosen=None, **environment):
    """A process that sees these GPUs, and whose script has called set_device(chosen). None unsets a variable."""
    cuda = SimpleNamespace(current=chosen or 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(placement, "_has_chosen", False)
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "is_initialized", lambda: chosen is not None)
        patch.setattr(torch.cuda, "device_count", lambda: len(names))
        patch.setattr(torch.cuda, "current_device", lambda: cuda.current)
        patch.setattr(torch.cuda, "set_device", lambda index: setattr(cuda, "current", index))
        patch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=names[index]))
        for name, value in environment.items():
            patch.setenv(name, str(value))  # so that it is put back, whoever sets it later
            if value is None:
                patch.delenv(name)
        yield patch


def _enter(way):
    if way == "init_distributed":
        launch.init_distributed()
    elif way == "mesh":
        Mesh(tp=2)
    else:
        placement.choose_gpu()


def _gpu_in_a_running_group(case, way, chosen, environment):
    rank = dist.get_rank()
    with visible_gpus("abcd", chosen[rank], **{"LOCAL_RANK": rank} | environment[rank]) as patch:
        patch.setattr(socket, "gethostname", lambda: case)  # the ranks keep their store between tests
        _enter(way)
        return launch.local_device().index, os.environ.get("LOCAL_RANK")


def slurm(rank, tasks, local):
    return {"LOCAL_RANK": None, "SLURM_PROCID": rank, "SLURM_NTASKS": tasks, "SLURM_LOCALID": local}


@pytest.mark.parametrize("way", ["init_distributed", "mesh", "choose_gpu"])
@pytest.mark.parametrize(
    ("chosen", "expected"),
    [([None, None], [0, 1]), ([0, 0], [0, 1]), ([2, 3], [2, 3]), ([1, 0], [1, 0])],
    ids=["none", "cuda-only-initialised", "others", "reversed"],
)
def test_ranks_that_a_script_started_get_their_gpus_unless_it_chose(request, way, chosen, expected):
    results = on_ranks(2, _gpu_in_a_running_group, request.node.name, way, chosen, [{}, {}])
    assert [gpu for gpu, _ in results] == expected


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ([{"LOCAL_RANK": None}] * 2, [0, 1]),
        ([slurm(0, 2, 0), slurm(1, 2, 0)], [0, 0]),
        ([slurm(0, 1, 0)] * 2, [0, 1]),
    ],
    ids=["spawn", "slurm-on-two-machines", "spawn-in-one-slurm-task"],
)
def test_a_missing_local_rank_is_worked_out(request, environment, expected):
    results = on_ranks(2, _gpu_in_a_running_group, request.node.name, "mesh", [None, None], environment)
    assert results == [(gpu, str(gpu)) for gpu in expected]


def test_init_inference_takes_the_ranks_gpu_even_without_a_process_group():
    model, init_inference = make(), megatron.init_inference
    with visible_gpus("abcd", LOCAL_RANK=2) as patch:
        patch.setattr("megatron.inference.engine.inject", inject := mock.Mock(side_effect=InterruptedError))
        with pytest.raises(InterruptedError):
            init_inference(model)
    assert inject.call_args.args[3] == torch.device("cuda", 2)


def _what_the_hybrid_engine_tells_deepspeed():
    import deepspeed

    rank, init_hybrid_engine = dist.get_rank(), megatron.init_hybrid_engine  # imported while torch.cuda is real
    with visible_gpus("a", LOCAL_RANK=rank) as patch:
        patch.setattr("megatron.training.zero.connect", lambda: None)
        patch.setattr(deepspeed, "initialize", lambda args, *_, **__: (os.environ["LOCAL_RANK"], args.local_rank))
        config = {"hybrid_engine": {"enabled": False}}
        return init_hybrid_engine(SimpleNamespace(local_rank=rank), torch.nn.Identity(), config=config)


def test_the_hybrid_engine_keeps_deepspeed_on_a_shared_gpu():
    assert on_ranks(2, _what_the_hybrid_engine_tells_deepspeed) == [("0", -1)] * 2


def _gpu_bound_to_the_group():
    with visible_gpus("abcd", LOCAL_RANK=dist.get_rank()) as patch:
        patch.setattr(dist.ProcessGroup, "bound_device_id", torch.device("cuda", 3 * (1 - dist.get_rank())))
        patch.setattr(socket, "gethostname", lambda: "bound")
        launch.init_distributed()
        bound = launch.local_device().index
        torch.cuda.set_device(2)
        launch.init_distributed()
        return bound, launch.local_device().index


def test_the_device_id_of_the_group_and_a_later_set_device_hold():
    assert on_ranks(2, _gpu_bound_to_the_group) == [(3, 2), (0, 2)]


def _start(case, gpus, backend):
    """What a rank would start torch.distributed with."""
    rank, started, said = dist.get_rank(), [], io.StringIO()
    store = dist.PrefixStore(case, dist.group.WORLD.get_group_store())
    with visible_gpus(gpus[rank], LOCAL_RANK=rank) as patch, redirect_stderr(said):
        patch.setattr(dist, "is_initialized", lambda: False)
        patch.setattr(dist, "is_backend_available", lambda _: True)
        patch.setattr(dist, "rendezvous", lambda *_, **__: iter([(store, rank, 2)]))
        patch.setattr(dist, "init_process_group", lambda backend, **_: started.append(backend))
        try:
            launch.init_distributed(backend)
        except UsageError as error:
            return str(error)
        return started[0], launch.local_device().index, said.getvalue()


@pytest.mark.parametrize(
    ("gpus", "asked", "backend", "indices"),
    [
        (["ab", "ab"], None, "nccl", [0, 1]),
        (["a", "b"], None, "nccl", [0, 0]),
        (["a", "b"], "nccl", "nccl", [0, 0]),
        (["ab", "ab"], "gloo", "gloo", [0, 1]),
        (["a", "a"], "gloo", "gloo", [0, 0]),
    ],
)
def test_the_back_end_follows_the_gpus_and_not_their_indices(request, gpus, asked, backend, indices):
    assert on_ranks(2, _start, request.node.name, gpus, asked) == [(backend, index, "") for index in indices]


@pytest.mark.parametrize("gpus", [["a", "a"], ["b", "ab"]])
def test_ranks_that_share_a_gpu_all_use_gloo_and_say_so_once(request, gpus):
    first, second = on_ranks(2, _start, request.node.name, gpus, None)
    assert first[0] == second[0] == "gloo"
    assert "2 ranks share 1 GPU, so they talk over gloo" in first[2]
    assert second[2] == ""


def test_nccl_on_a_shared_gpu_is_refused_on_every_rank(request):
    for message in on_ranks(2, _start, request.node.name, ["a", "a"], "nccl"):
        assert "2 ranks share 1 GPU, but --distributed-backend nccl" in message


@pytest.mark.parametrize(
    ("backend", "device"),
    [("nccl", "cuda:1"), ("undefined", "cuda:1"), ("cpu:gloo,cuda:nccl", "cuda:1"), ("gloo", "cpu")],
)
def test_messages_lie_on_the_gpu_whenever_nccl_carries_them(backend, device):
    with visible_gpus("ab", chosen=1) as patch:
        patch.setattr(torch._C, "_get_accelerator", lambda: torch.device("cuda"))
        patch.setattr(dist, "get_backend_config", lambda _: str(dist.BackendConfig(backend)))
        group = Group(object(), 0, 2)
        assert group.device == torch.device(device)
        assert group.uses_nccl == (device != "cpu")
        assert Group().device == torch.device("cpu")


def _gather_as_on_a_shared_gpu():
    group = Mesh(tp=2).tp_group
    part = torch.arange(6.0, device=launch.local_device()).view(2, 3).T + 10 * group.rank
    with pytest.MonkeyPatch.context() as patch:
        if not group.uses_nccl:
            patch.setattr(torch.Tensor, "is_cuda", True, raising=False)
            patch.delattr(functional, "all_gather")
        return functional.wait(group.start_all_gather(part)).cpu()


def test_cuda_tensors_stay_away_from_the_one_gather_that_gloo_cannot_do_on_them():
    part = torch.arange(6.0).view(2, 3).T
    for whole in on_ranks(2, _gather_as_on_a_shared_gpu):
        assert torch.equal(whole, torch.cat([part, part + 10]))

"""Joins the processes that a launcher started."""

import os
import re
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from megatron.config.run import ParallelConfig
from megatron.errors import UsageError
from megatron.parallel import placement


def world_size() -> int:
    return placement.world_size()


def local_device() -> torch.device:
    """The device that this rank computes on."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def ranks_on_this_machine() -> int:
    """If the launcher does not say, a machine is taken to have one rank for each GPU or, without GPUs, all ranks."""
    given = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE")  # torchrun's name, and DeepSpeed's
    return int(given) if given else min(world_size(), torch.cuda.device_count() or world_size())


def own_cores() -> int:
    """This rank's share of the machine's cores. torch's thread count does not tell: torchrun sets it to 1."""
    cores = os.cpu_count() or 1
    # A launcher that binds each rank to some cores has made the shares already.
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    return max(1, min(allowed, cores // ranks_on_this_machine()))


def peak_memory() -> int:
    """The most bytes that this rank has had in tensors on its GPU or, without one, resident in all."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    # getrusage would report the launcher's peak if that was higher.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def init_distributed(
    backend: str | None = None, timeout_minutes: float = ParallelConfig.distributed_timeout_minutes
) -> None:
    """Choose this rank's GPU, and start torch.distributed unless it is running.

    The default back end is NCCL if each rank has a GPU of its own, else gloo.
    """
    if dist.is_initialized():
        placement.choose_gpu()
    else:
        _start(backend, timedelta(minutes=timeout_minutes))
    # DeepSpeed reads this even in a single process, and takes it for the index of the GPU.
    index = torch.cuda.current_device() if torch.cuda.is_available() else placement.local_rank()
    os.environ.setdefault("LOCAL_RANK", str(index))


def _start(backend: str | None, timeout: timedelta) -> None:
    has_cuda = torch.cuda.is_available()
    if backend and (not dist.is_backend_available(backend) or (backend == "nccl" and not has_cuda)):
        raise UsageError(f"--distributed-backend {backend} is not available here; leave it out to get one that is")
    store, rank, ranks = _meet(timeout)
    placement.choose_gpu(store)
    if has_cuda and backend != "gloo":
        backend = _backend_for_gpus(backend, placement.count_gpus(store, rank, ranks), rank, ranks)
    # The prefix is the one that torch gives a store of its own making.
    own_keys = dist.PrefixStore("default_pg", store)
    dist.init_process_group(backend or "gloo", timeout=timeout, store=own_keys, rank=rank, world_size=ranks)


def _meet(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """The store through which the ranks talk before they have a back end, this rank, and their number."""
    if world_size() == 1:
        return dist.HashStore(), 0, 1
    store, rank, ranks = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    return store, rank, ranks


def _backend_for_gpus(asked: str | None, gpus: int, rank: int, ranks: int) -> str:
    if gpus == ranks:
        return asked or "nccl"
    sharing = f"{ranks} ranks share {gpus} GPU{'s' if gpus > 1 else ''}"
    if asked == "nccl":
        raise UsageError(f"{sharing}, but --distributed-backend nccl needs one for each; leave it out to use gloo")
    if asked is None and rank == 0:
        print(f"> {sharing}, so they talk over gloo, which is slower than NCCL", file=sys.stderr, flush=True)
    return asked or "gloo"

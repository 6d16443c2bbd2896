"""Joins the processes that a launcher started."""

import os
import re
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from megatron.errors import UsageError


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def local_device() -> torch.device:
    """The device that this rank computes on."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def peak_memory() -> int:
    """The most bytes that this rank has had in tensors on its GPU or, without one, resident in all."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    # getrusage would report the launcher's peak if that was higher.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def init_distributed(backend: str | None = None, timeout_minutes: float = 10) -> None:
    """Start torch.distributed unless it is running: NCCL where there is CUDA, else gloo."""
    # DeepSpeed reads this even in a single process.
    local_rank = int(os.environ.setdefault("LOCAL_RANK", "0"))
    if dist.is_initialized():
        return
    has_cuda = torch.cuda.is_available()
    backend = backend or ("nccl" if has_cuda else "gloo")
    if not dist.is_backend_available(backend) or (backend == "nccl" and not has_cuda):
        raise UsageError(f"--distributed-backend {backend} is not available here; leave it out to get one that is")
    if has_cuda:
        if backend == "nccl" and local_rank >= torch.cuda.device_count():
            raise UsageError(f"local rank {local_rank} has no GPU: this machine has {torch.cuda.device_count()}")
        torch.cuda.set_device(local_rank % torch.cuda.device_count())
    timeout = timedelta(minutes=timeout_minutes)
    if world_size() == 1:
        dist.init_process_group(backend, timeout=timeout, store=dist.HashStore(), rank=0, world_size=1)
    else:
        dist.init_process_group(backend, timeout=timeout)

"""Which GPU each rank computes on."""

import os
import socket
import time

import torch
import torch.distributed as dist

# Launchers that do not set LOCAL_RANK: their names for the rank, the number of ranks and the rank within a machine.
_OTHER_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
)
_PATIENCE = 60  # seconds that a rank waits to hear whether GPU 0 is taken
_has_chosen = False


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def local_rank() -> int:
    """This rank's place on its machine. If no launcher says, as under mp.spawn, its place among all ranks."""
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))
    for rank_name, size_name, local_name in _OTHER_LAUNCHERS:
        # Ranks that one Slurm task has spawned all inherit that task's variables.
        started_this_rank = (os.environ.get(rank_name), os.environ.get(size_name)) == (str(rank), str(world_size()))
        if started_this_rank and local_name in os.environ:
            return int(os.environ[local_name])
    return rank


def choose_gpu(store: dist.Store | None = None) -> None:
    """Make this rank's GPU the current one, unless the script has chosen one. Ranks take the visible GPUs in turn.

    `store` is the ranks' store, if torch.distributed has not started yet.
    """
    global _has_chosen
    if not torch.cuda.is_available():
        return
    if dist.is_initialized():
        world = dist.group.WORLD
        assert world is not None
        store = world.get_group_store()
        if world.bound_device_id is not None and not _has_chosen:  # init_process_group(device_id=...)
            torch.cuda.set_device(world.bound_device_id.index)
            _has_chosen = True

    # set_device initialises CUDA, so a script that has not done so has not chosen.
    may_have_chosen = torch.cuda.is_initialized()
    current, own = torch.cuda.current_device(), local_rank() % torch.cuda.device_count()
    if own == 0:
        if store is not None and torch.cuda.device_count() > 1:
            store.set(_first_gpu_key(), str(current))
    elif not _has_chosen:
        _has_chosen = True
        if current == 0 and not (may_have_chosen and _is_gpu_0_free(store)):
            torch.cuda.set_device(own)


def _is_gpu_0_free(store: dist.Store | None) -> bool:
    """Choosing GPU 0 looks just like not choosing. It was a choice if the script moved that GPU's own rank away."""
    if store is None:
        return False
    deadline = time.monotonic() + _PATIENCE
    while not store.check([_first_gpu_key()]):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return store.get(_first_gpu_key()) != b"0"


def _first_gpu_key() -> str:
    return f"lockstep/gpu-of-first-rank/{socket.gethostname()}"


def count_gpus(store: dist.Store, rank: int, ranks: int) -> int:
    """How many different GPUs the ranks have chosen. All ranks call this, and get the same answer.

    Indices cannot tell: a launcher may show each rank another GPU as its GPU 0.
    """
    uuid = torch.cuda.get_device_properties(torch.cuda.current_device()).uuid
    keys = [f"lockstep/gpu-of-rank/{each}" for each in range(ranks)]
    store.set(keys[rank], f"{socket.gethostname()} {uuid}")
    return len(set(store.multi_get(keys)))

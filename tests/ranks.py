"""Runs a function on real ranks. The processes are kept between tests, because starting them costs seconds.

With a GPU for each they talk over NCCL. With fewer they share the GPUs, or use the CPU, and talk over gloo.
"""

import gc
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

PRELOADED = ["tests.preloaded"]
_pools = {}


def on_ranks(size, function, *args, timeout=120, **kwargs):
    """Each rank's result. `function` must be importable; tensors should come back on the CPU."""
    if size not in _pools:
        _pools[size] = _Pool(size)
    try:
        return _pools[size].run(pickle.dumps((function, args, kwargs)), timeout)
    except BaseException:
        _pools.pop(size).close()
        raise


def close_pools(larger_than=0):
    for size in [size for size in _pools if size > larger_than]:
        _pools.pop(size).close()


class _Pool:
    def __init__(self, size):
        # A fork server imports once for all ranks, but CUDA does not survive a fork.
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        context.set_forkserver_preload(PRELOADED)
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = rank, size, f"file://{self.folder.name}/store", torch.cuda.device_count(), theirs
            self.processes.append(context.Process(target=_serve, args=arguments))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, job, timeout):
        for pipe in self.pipes:
            pipe.send_bytes(job)
        results, deadline = {}, time.monotonic() + timeout
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = wait(waiting, deadline - time.monotonic())
            if not ready:
                raise TimeoutError(f"ranks {[self.pipes.index(pipe) for pipe in waiting]} hung")
            for pipe in ready:
                failure, results[pipe] = pickle.loads(pipe.recv_bytes())
                if failure:
                    raise AssertionError(f"rank {self.pipes.index(pipe)} failed:\n{failure}")
        return [results[pipe] for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def _serve(rank, size, address, gpus, pipe):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    multiprocessing.set_start_method(None, force=True)  # data loaders start their workers as they do for users
    if hasattr(os, "SCHED_BATCH"):
        # With more ranks than cores, gloo's poller would preempt the thread that it is waiting for, and spin.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if gpus:
        torch.cuda.set_device(rank % gpus)
        os.environ["LOCAL_RANK"] = str(rank % gpus)  # DeepSpeed's GPU, in tests that make an engine as a script would
    else:
        os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    dist.init_process_group("nccl" if gpus >= size else "gloo", address, timedelta(minutes=5), size, rank)
    modules = 0
    while True:
        function, args, kwargs = pickle.loads(pipe.recv_bytes())
        if len(sys.modules) > modules:  # as in preloaded.py, for what has been imported since
            modules = len(sys.modules)
            gc.collect()
            gc.freeze()
        try:
            pipe.send_bytes(pickle.dumps((None, function(*args, **kwargs))))
        except BaseException:
            pipe.send_bytes(pickle.dumps((traceback.format_exc(), None)))

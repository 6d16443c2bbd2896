"""Tells a run, as it starts and if it fails, that it has too little memory and that `plan` can help."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch

from megatron.config.devices import DEVICES, GIB, Device
from megatron.config.run import RunConfig
from megatron.parallel import Mesh, launch
from megatron.planning import cpu
from megatron.planning.layouts import Layout
from megatron.planning.machine import Machine
from megatron.planning.rough.memory import RoughMemory
from megatron.planning.rough.sizes import Sizes

_WORTH_TRACING = 0.5  # of the memory. Tracing takes some seconds, which a run with room to spare does not pay
_TRACE_SECONDS = 120


def warn_if_too_large(run: RunConfig, mesh: Mesh) -> None:
    """All ranks call it, before the model is built."""
    if mesh.world.rank == 0 and not run.loop.skip_train:
        with suppress(Exception):  # an estimate that fails must not stop the run
            machine = _this_machine(mesh.world.size)
            if excess := _excess(run, machine):
                print(f"> warning: this run is estimated to need {excess}; {_advice(machine)}", flush=True)
    mesh.world.gather_ints(0)  # so that no rank fails before that is said


@contextmanager
def pointing_to_plan(mesh: Mesh) -> Iterator[None]:
    """Adds the way out to an out-of-memory error."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            error.add_note(f"The run is out of memory; {_advice(_this_machine(mesh.world.size))}")
        raise


def _excess(run: RunConfig, machine: Machine) -> str:
    """What the run needs and does not have, or nothing."""
    sizes = Sizes(run.model, run.data.seq_length, run.schedule.global_batch_size, machine)
    load = machine.load(*map(sum, RoughMemory(sizes).of(Layout.of(run))))
    if load < _WORTH_TRACING:
        return ""
    try:
        return _traced_excess(run, machine)
    except (subprocess.SubprocessError, OSError):
        return "more memory than a rank has" if load > 1 else ""


def _traced_excess(run: RunConfig, machine: Machine) -> str:
    """It gives up well before the other ranks, which wait for this one, would."""
    seconds = min(_TRACE_SECONDS, 60 * run.parallel.distributed_timeout_minutes / 2)
    question = pickle.dumps((run, machine))
    # It imports from where this process does. The current folder may have another package of the same name.
    command = [sys.executable, "-P", "-m", "megatron.planning.check"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment, start_new_session=True
    ) as process:
        try:
            answer, _ = process.communicate(question, timeout=seconds)
        finally:
            if process.returncode is None:  # its traces are processes too, and would keep their memory for ever
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return answer.decode().splitlines()[-1]


def _this_machine(ranks: int) -> Machine:
    neighbours = launch.ranks_on_this_machine()
    host_share = cpu.machine_bytes() / neighbours / GIB
    device = replace(DEVICES["cpu"], memory=host_share)
    if launch.local_device().type == "cuda":
        device = replace(this_gpu(), host_memory=host_share)
    return Machine(device, ranks, neighbours)


def this_gpu() -> Device:
    """Only its memory and its kernels matter here."""
    gpu = torch.cuda.get_device_properties(launch.local_device())
    name = next((name for name in DEVICES if name in gpu.name.lower()), "gpu")
    known = DEVICES.get(name, DEVICES["a100"])
    return replace(known, name=name, memory=gpu.total_memory / GIB, capability=max(8, gpu.major + gpu.minor / 10))


def _advice(machine: Machine) -> str:
    device = machine.device
    flags = f"--ranks {machine.ranks}"
    if not device.is_cpu:
        flags += f" --device {device.name},memory={device.memory:.1f}"
    return f"`python -m megatron plan {flags}` lists the layouts that fit, given the run's other flags"

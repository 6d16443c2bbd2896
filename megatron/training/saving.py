"""Saves a run, at once or while it trains on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from megatron.checkpointing import hf_files, native
from megatron.checkpointing.lock import locked
from megatron.config import ModelConfig
from megatron.config.run import RunConfig
from megatron.errors import UsageError
from megatron.parallel import Mesh
from megatron.training import resume
from megatron.training.engine import Engine
from megatron.training.frozen_base import FrozenBase
from megatron.training.memory import save_buffer_bytes
from megatron.training.schedule import Schedule


def destination_locked(run: RunConfig, mesh: Mesh) -> AbstractContextManager[None]:
    """A run that only evaluates saves nothing, and may read a folder that another run is saving to."""
    if run.checkpoint.save and not run.loop.skip_train:
        resume.refuse_foreign_destination(Path(run.checkpoint.save))
        return locked(Path(run.checkpoint.save), mesh.world)
    return nullcontext()


def connect_background_saves(mesh: Mesh) -> None:
    """Find out at the start, and not at the first save, whether the ranks can reach each other over gloo."""
    try:
        mesh.side_group().gather_ints(0)
    except RuntimeError as error:
        raise UsageError(
            f"--async-save needs the ranks to reach each other over gloo, and they cannot: {error}\n"
            "Name a network interface that joins the machines in GLOO_SOCKET_IFNAME, or leave --async-save out"
        ) from error


class Saver:
    """Every rank makes the same calls. Each gives the folders that have become whole since the last."""

    def __init__(
        self,
        run: RunConfig,
        mesh: Mesh,
        files: hf_files.Files,
        flags_model: ModelConfig,
        base: FrozenBase,
        task_state: Callable[[], dict[str, Any]],
    ) -> None:
        self._task_state = task_state
        self._run, self._mesh, self.files, self.base = run, mesh, files, base
        self._origin = {} if flags_model == run.model else {"flags_model": asdict(flags_model)}
        self._pending: Future[Path] | None = None

    def save(self, progress: resume.Progress, schedule: Schedule, engine: Engine, prunes: bool = True) -> list[Path]:
        finished = self.wait()
        options = self._run.checkpoint
        keep = options.keep_checkpoints if prunes else None
        assert options.save
        state = resume.run_state(self._run, progress, schedule, engine) | self._origin | self._task_state()
        base, has_base = None, False
        if self._run.model.lora_rank:
            state["base_model"] = self.base.name
            names, world = engine.tensors.base_names(), self._mesh.world
            base = self.base.saved_files(names) if world.rank == 0 else None
            has_base = any(world.gather_ints(int(base is not None)))
        tensors = engine.state.tensors(with_optimizer=not options.no_save_optim, with_base=not has_base)
        write = partial(
            native.save,
            Path(options.save),
            progress.iteration,
            self._run.model,
            state=state,
            files=self.files,
            file_bytes=save_buffer_bytes(engine.model),
            keep=keep,
            base=base,
        )
        if not options.async_save:
            return self._finished(write(tensors, ranks=self._mesh.world))
        copies = [(kind, part, values.detach().to("cpu", copy=True)) for kind, part, values in tensors]
        thread = ThreadPoolExecutor(1)
        self._pending = thread.submit(write, copies, ranks=self._mesh.side_group())
        thread.shutdown(wait=False)
        return finished

    def poll(self) -> list[Path]:
        """A failure in the background is raised here, on all ranks in the same iteration."""
        is_done = self._pending is not None and all(self._mesh.world.gather_ints(int(self._pending.done())))
        return self.wait() if is_done else []

    def wait(self) -> list[Path]:
        pending, self._pending = self._pending, None
        return self._finished(pending.result()) if pending else []

    def _finished(self, folder: Path) -> list[Path]:
        self.base.folder = folder
        return [folder]

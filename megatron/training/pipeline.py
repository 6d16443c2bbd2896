"""The order in which a rank takes its stages' forward and backward passes: 1F1B, plain or interleaved."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from megatron.parallel import Mesh
from megatron.parallel.slices import one_seed
from megatron.parallel.stage import Stage
from megatron.training.engine import Engine
from megatron.training.task import Loss, Task

Batches = Sequence[Iterator[Any]]  # the same micro-batches for each of this rank's stages


class Pass(NamedTuple):
    is_forward: bool
    stage: int  # among this rank's
    micro_batch: int


def passes(rank: int, ranks: int, stages: int, micro_batches: int) -> list[Pass]:
    """Micro-batches go through a rank's stages in groups, one for each rank.

    The order is that of whole groups, with the missing micro-batches left out, which cannot cause a deadlock.
    """
    groups = [range(start, start + ranks) for start in range(0, micro_batches, ranks)]
    forward = [Pass(True, stage, index) for group in groups for stage in range(stages) for index in group]
    backward = [Pass(False, stages - 1 - stage, index) for _, stage, index in forward]
    later = ranks - 1 - rank
    warm_up = min(len(forward), later if stages == 1 else 2 * later + (stages - 1) * ranks)
    steady = [each for pair in zip(forward[warm_up:], backward, strict=False) for each in pair]
    order = [*forward[:warm_up], *steady, *backward[len(forward) - warm_up :]]
    return [each for each in order if each.micro_batch < micro_batches]


def run_passes(engine: Engine, task: Task, batches: Batches, micro_batches: int, trains: bool) -> list[Loss]:
    """One batch on an engine of `Stages`. It gives the results of this rank's last stage, detached."""
    mesh = engine.mesh
    results: list[Loss] = []
    order = passes(mesh.pp_rank, mesh.pp, len(batches), micro_batches)
    waiting: dict[tuple[int, int], Tensor] = {}

    def forward(stage: int, model: nn.Module) -> Tensor:
        loss, named = task.loss(batches[stage], model)
        if stage == len(batches) - 1:
            detached = {name: value.detach() if isinstance(value, Tensor) else value for name, value in named.items()}
            results.append((loss.detach(), detached))
        return loss

    for each in order:
        if each.is_forward:
            with task.timers("forward-compute", log_level=2):
                waiting[each[1:]] = engine(each.stage, partial(forward, each.stage))
        elif trains:
            with task.timers("backward-compute", log_level=2):
                engine.backward(waiting.pop(each[1:]), micro_batches, is_last=each is order[-1])
    if mesh.pp > 1:
        mesh.links.finish()
    return results


class Stages(nn.ModuleList):
    """This rank's parts of the model, as the one module of its engine."""

    @classmethod
    def build(cls, make: Callable[[Stage], nn.Module], mesh: Mesh, count: int) -> "Stages":
        parts = []
        with one_seed(mesh):
            for index in range(mesh.pp_rank, count * mesh.pp, mesh.pp):
                stage = Stage(mesh, index, count * mesh.pp, is_scheduled=True)
                with stage.active():
                    parts.append(make(stage))
        return cls(parts)

    def forward(self, stage: int, work: Callable[[nn.Module], Tensor]) -> Tensor:
        return work(self[stage])

"""The order in which a rank takes its stages' forward and backward passes: 1F1B, plain or interleaved."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from megatron.parallel import Mesh
from megatron.parallel.links import BACKWARD, FORWARD
from megatron.parallel.slices import one_seed
from megatron.parallel.stage import Stage
from megatron.training.engine import Engine
from megatron.training.task import Loss, Task

Batches = Sequence[Iterator[Any]]  # the same micro-batches for each of this rank's stages


class Pass(NamedTuple):
    is_forward: bool
    stage: int  # among this rank's
    micro_batch: int

    @property
    def step(self) -> int:
        return FORWARD if self.is_forward else BACKWARD

    def has_source(self, rank: int, ranks: int, stages: int) -> bool:
        """Whether another stage sends it its input."""
        return 0 <= self.stage * ranks + rank - self.step < stages * ranks


def rounds(rank: int, ranks: int, stages: int, micro_batches: int, trains: bool = True) -> list[list[Pass]]:
    """Before each round a rank sends what the last one made and receives what this one needs, all at once."""
    later = ranks - 1 - rank
    if stages == 1:
        forward, backward = ([[Pass(way, 0, index)] for index in range(micro_batches)] for way in (True, False))
        if not trains or micro_batches <= later:
            return [*forward, [], *backward * trains, []]
        steady = [each for pair in zip(forward[later:], backward, strict=False) for each in pair]
        return [*forward[:later], *steady, *backward[micro_batches - later :], []]

    # Micro-batches go through the stages in groups, one for each rank, and move on by one rank in each round.
    groups = [range(start, start + ranks) for start in range(0, micro_batches, ranks)]
    order = [(stage, index) for group in groups for stage in range(stages) for index in group]
    warm_up = 2 * later + (stages - 1) * ranks
    result: list[list[Pass]] = [[] for _ in range(len(order) + warm_up + 1)]
    for turn, (stage, index) in enumerate(order):
        if index < micro_batches:
            result[turn].insert(0, Pass(True, stage, index))
            result[turn + warm_up] += [Pass(False, stages - 1 - stage, index)] * trains
    return result


def run_passes(engine: Engine, task: Task, batches: Batches, micro_batches: int, trains: bool) -> list[Loss]:
    """One batch on an engine of `Stages`. It gives the results of this rank's last stage, detached."""
    mesh, stages = engine.mesh, len(batches)
    schedule = rounds(mesh.pp_rank, mesh.pp, stages, micro_batches, trains)
    results: list[Loss] = []
    waiting: dict[tuple[int, int], Tensor] = {}

    def forward(stage: int, model: nn.Module) -> Tensor:
        loss, named = task.loss(batches[stage], model)
        if stage == stages - 1:
            detached = {name: value.detach() if isinstance(value, Tensor) else value for name, value in named.items()}
            results.append((loss.detach(), detached))
        return loss

    for passes in schedule:
        if mesh.pp > 1:
            with task.timers("send-recv", log_level=2):
                mesh.links.exchange([each.step for each in passes if each.has_source(mesh.pp_rank, mesh.pp, stages)])
        for each in passes:
            with task.timers("forward-compute" if each.is_forward else "backward-compute", log_level=2):
                if each.is_forward:
                    waiting[each[1:]] = engine(each.stage, partial(forward, each.stage))
                else:
                    engine.backward(waiting.pop(each[1:]), micro_batches, is_last=each[1:] == (0, micro_batches - 1))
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

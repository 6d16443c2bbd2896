"""The order in which a rank takes its stages' forward and backward passes: 1F1B, plain or interleaved."""

from collections.abc import Callable
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

from torch import Tensor, nn

from megatron.errors import UsageError
from megatron.parallel import Mesh
from megatron.parallel.links import BACKWARD, FORWARD, Links, TensorSpec
from megatron.parallel.stage import Stage
from megatron.training.balance import BatchBalance
from megatron.training.batches import Batches
from megatron.training.engine import Engine
from megatron.training.task import Loss, Task


class Pass(NamedTuple):
    is_forward: bool
    stage: int  # among this rank's
    micro_batch: int

    @property
    def key(self) -> tuple[int, int]:
        """A forward pass and its backward pass have the same."""
        return self.stage, self.micro_batch

    @property
    def step(self) -> int:
        return FORWARD if self.is_forward else BACKWARD

    def has_source(self, rank: int, ranks: int, stages: int) -> bool:
        """Whether another stage sends it its input."""
        return 0 <= self.stage * ranks + rank - self.step < stages * ranks

    def has_target(self, rank: int, ranks: int, stages: int) -> bool:
        """Whether it sends its result to another stage."""
        return 0 <= self.stage * ranks + rank + self.step < stages * ranks


class Exchange(NamedTuple):
    """The messages that set off together in one direction."""

    is_forward: bool
    sender: Pass | None  # the pass that has just made one
    receiver: Pass | None  # the pass that will take one


def rounds(rank: int, ranks: int, stages: int, micro_batches: int, trains: bool = True) -> list[list[Pass]]:
    """A round has at most one pass in each direction. What it makes is needed in the neighbour's next round."""
    if stages == 1:
        return _plain_rounds(ranks - 1 - rank, micro_batches, trains)
    return _interleaved_rounds(rank, ranks, stages, micro_batches, trains)


def _plain_rounds(later_ranks: int, micro_batches: int, trains: bool) -> list[list[Pass]]:
    """A forward pass for each later rank, then one forward and one backward in turn, then the remaining backward."""
    forward = [[Pass(True, 0, index)] for index in range(micro_batches)]
    backward = [[Pass(False, 0, index)] for index in range(micro_batches)] if trains else []
    if not trains or micro_batches <= later_ranks:
        return [*forward, [], *backward, []]
    steady = chain.from_iterable(zip(forward[later_ranks:], backward, strict=False))
    return [*forward[:later_ranks], *steady, *backward[micro_batches - later_ranks :], []]


def _interleaved_rounds(rank: int, ranks: int, stages: int, micro_batches: int, trains: bool) -> list[list[Pass]]:
    """Micro-batches go through the stages in groups, one for each rank, and move on by one rank in each round."""
    groups = [range(start, start + ranks) for start in range(0, micro_batches, ranks)]
    order = [(stage, index) for group in groups for stage in range(stages) for index in group]
    warm_up = 2 * (ranks - 1 - rank) + (stages - 1) * ranks
    result: list[list[Pass]] = [[] for _ in range(len(order) + warm_up + 1)]
    for turn, (stage, index) in enumerate(order):
        if index < micro_batches:
            result[turn].insert(0, Pass(True, stage, index))
            if trains:
                result[turn + warm_up].append(Pass(False, stages - 1 - stage, index))
    return result


def actions(schedule: list[list[Pass]], rank: int, ranks: int, stages: int, is_early: bool) -> list[Pass | Exchange]:
    """A rank's rounds, with the points at which messages set off.

    Each round sends what it has made, and starts to receive what the next one needs. With `is_early` the hidden states
    set off before the round's backward pass, and travel under it. Both orders end even if every exchange blocks.
    """
    result: list[Pass | Exchange] = []
    for passes, next_passes in pairwise([[], *schedule]):
        senders = {each.is_forward: each for each in passes if each.has_target(rank, ranks, stages)}
        receivers = {each.is_forward: each for each in next_passes if each.has_source(rank, ranks, stages)}
        hidden_states = _exchanges(True, senders.get(True), receivers.get(True))
        gradients = _exchanges(False, senders.get(False), receivers.get(False))
        forward = [each for each in passes if each.is_forward]
        backward = [each for each in passes if not each.is_forward]
        if is_early:
            result += [*forward, *hidden_states, *backward, *gradients]
        else:
            result += [*forward, *backward, *hidden_states, *gradients]
    return result


def _exchanges(is_forward: bool, sender: Pass | None, receiver: Pass | None) -> list[Exchange]:
    """One, or none if there is nothing to send or to receive."""
    return [Exchange(is_forward, sender, receiver)] if sender or receiver else []


class _Messages:
    """Starts a batch's exchanges. Without a `promised` shape, a header goes before each hidden state."""

    def __init__(self, links: Links, promised: TensorSpec | None) -> None:
        self._links, self._promised = links, promised
        self._sent: dict[tuple[int, int], TensorSpec] = {}  # by stage and micro-batch; the gradients are alike

    def start(self, exchange: Exchange) -> None:
        is_forward, sender, receiver = exchange
        if not is_forward:
            self._links.backward.start(self._sent.pop(receiver.key) if receiver else None)
            return
        link = self._links.forward
        if sender:
            self._sent[sender.key] = spec = link.posted_spec()
            if self._promised and spec != self._promised:
                raise UsageError(
                    f"a stage's hidden states are {spec}, but its task promised the next stage {self._promised}; "
                    "if they vary, let the task's hidden_spec give None"
                )
        if self._promised:
            link.start(self._promised if receiver else None)
        else:
            link.start(link.swap_headers(receives=receiver is not None))

    def finish(self) -> None:
        self._links.forward.finish_sending()
        self._links.backward.finish_sending()


def run_passes(
    engine: Engine,
    task: Task,
    batches: Batches,
    micro_batches: int,
    trains: bool,
    weights: Tensor | None = None,
    balance: BatchBalance | None = None,
) -> list[Loss]:
    """One batch on an engine of `Stages`. It gives the results of this rank's last stage, detached.

    `weights` multiply the micro-batches' gradients, but not those results, nor the balance loss that is added.
    """
    mesh, stages = engine.mesh, len(batches)
    schedule = rounds(mesh.pp_rank, mesh.pp, stages, micro_batches, trains)
    results: list[Loss] = []
    waiting: dict[tuple[int, int], Tensor] = {}

    def forward(each: Pass, model: nn.Module) -> Tensor:
        loss, named = task.loss(batches[each.stage], model)
        if each.stage == stages - 1:
            detached = {name: value.detach() if isinstance(value, Tensor) else value for name, value in named.items()}
            results.append((loss.detach(), detached))
        loss = loss if weights is None else loss * weights[each.micro_batch]
        return loss if balance is None else balance.added_to(loss, is_included=task.adds_balance_loss(model))

    def run(each: Pass) -> None:
        with task.timers("forward-compute" if each.is_forward else "backward-compute", log_level=2):
            if each.is_forward:
                waiting[each.key] = engine(each.stage, partial(forward, each))
            else:
                engine.backward(waiting.pop(each.key), micro_batches, is_last=each.key == (0, micro_batches - 1))

    if mesh.pp == 1:
        for each in chain.from_iterable(schedule):
            run(each)
        return results

    promised = task.hidden_spec(next(engine.model.children()))
    timer = task.timers("send-recv", log_level=2)
    messages = _Messages(mesh.links, promised)
    # In plain 1F1B an early receive is for a tensor that is still being made. Reading its header, or a timer that waits
    # for the device, would hold the backward pass up until it is.
    is_early = stages > 1 or (promised is not None and not timer.is_exact)
    for action in actions(schedule, mesh.pp_rank, mesh.pp, stages, is_early):
        if isinstance(action, Pass):
            run(action)
        else:
            with timer:
                messages.start(action)
    with timer:
        messages.finish()
    return results


class Stages(nn.ModuleList):
    """This rank's parts of the model, as the one module of its engine."""

    @classmethod
    def build(cls, make: Callable[[Stage], nn.Module], mesh: Mesh, count: int) -> "Stages":
        total = count * mesh.pp
        stages = [Stage(mesh, index, total, is_scheduled=True) for index in range(mesh.pp_rank, total, mesh.pp)]
        return cls([make(stage) for stage in stages])

    def forward(self, stage: int, work: Callable[[nn.Module], Tensor]) -> Tensor:
        return work(self[stage])

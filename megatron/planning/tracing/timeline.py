"""Traces the real training loop on one rank, and cuts a step into spans at the ends of its layers."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from megatron.config.devices import Device
from megatron.config.run import RunConfig
from megatron.execution.chunks import Chunks
from megatron.model import ParallelTransformerLayer
from megatron.parallel import Mesh
from megatron.parallel.initialization import UNINITIALIZED
from megatron.planning.tracing import attention, fake_machine
from megatron.planning.tracing.clock import Clock
from megatron.planning.tracing.fake_machine import replace_attributes
from megatron.planning.tracing.heap import Heap
from megatron.planning.tracing.memory import Memory
from megatron.planning.tracing.samples import full_length_task
from megatron.training import loop
from megatron.training.engine import Engine
from megatron.training.memory import save_buffer_bytes
from megatron.training.starting_point import find_gpt

# A pass has the part before the layers, one for each group of layers, and the part after them.
START, END = -1, -2


class Request(NamedTuple):
    run: RunConfig  # with a vocabulary, and with nothing to load or save
    rank: int
    group_size: int  # layers in one span
    steps: int  # the last is recorded
    follows_heap: bool = False


class Place(NamedTuple):
    """Where in a step a span lies."""

    is_forward: bool
    call: int  # counts the forward passes. A backward pass has the number of its forward pass
    stage: int  # among the rank's own
    part: int  # START, END, or the number of a group within the stage


@dataclass(frozen=True)
class Span:
    """Bytes are pairs, of the device's and the host's."""

    place: Place | None  # None for the update
    before: np.ndarray
    peak: np.ndarray
    after: np.ndarray
    cost: np.ndarray  # see clock.py


@dataclass(frozen=True)
class Timeline:
    spans: list[Span]  # of the last step
    earlier_peak: np.ndarray  # while the model was built, and in the earlier steps
    layers: list[range]  # of each of the rank's stages
    # Bytes on the device.
    weights: int
    gradients: int  # after the last backward pass
    optimizer: int
    hidden_state: int  # that a layer takes
    save_buffer: int  # on the host
    heap: int  # the most that was resident, if that was followed


def trace(request: Request, device: Device, ranks_per_node: int) -> Timeline:
    """The process can do nothing else afterwards."""
    run = request.run
    tracer = fake_machine.install(device, request.rank, run.parallel.world_size)
    memory = tracer.memory
    memory.heap = Heap() if request.follows_heap else None
    tracer.listener = clock = Clock(device, run.model.params_dtype, ranks_per_node, memory)
    attention.trace_each_call_once(memory, clock)
    replace_attributes(loop, check_weights_fit=lambda *_: None)

    mesh = Mesh.for_run(run.parallel)
    with UNINITIALIZED.as_default():
        trainer = loop.Trainer(run, mesh, None, full_length_task(run, mesh))
    trainer.task.begin(trainer, None)
    engine, stages = trainer.engine, [find_gpt(stage) for stage in trainer.stages]
    with closing(trainer.task.reader(trainer.train_data, 0, trainer)) as batches:
        for _ in range(request.steps - 1):
            samples = run.schedule.global_batch_size if mesh.pp > 1 else run.schedule.micro_batch_size * mesh.dp
            trainer.run_batch(batches.read(samples), trains=True).read()
            engine.step(0, 0)
        earlier_peak = np.array(memory.take_peak())
        recorder = _Recorder(memory, clock)
        recorder.watch(engine, [list(gpt.encoder.layers) for gpt in stages], request.group_size)
        trainer.step(batches)
        recorder.begin(None)

    weights = engine.partitions.weights()
    moments = [tensor for state in engine.optimizer.state.values() for tensor in state.values()]
    with_state = memory.device_bytes([*weights, *engine.partitions.masters(), *moments])
    return Timeline(
        spans=recorder.spans,
        earlier_peak=earlier_peak,
        layers=[gpt.stage.layers(run.model.num_layers) for gpt in stages],
        weights=memory.device_bytes(weights),
        gradients=recorder.gradients,
        optimizer=with_state - memory.device_bytes(weights),
        hidden_state=recorder.hidden_state,
        save_buffer=save_buffer_bytes(engine.model),
        heap=memory.heap.peak if memory.heap else 0,
    )


class _Recorder:
    def __init__(self, memory: Memory, clock: Clock) -> None:
        self.spans: list[Span] = []
        self.gradients = self.hidden_state = 0
        self._memory, self._clock = memory, clock
        self._place: Place | None = None
        self._before: np.ndarray | None = None
        self._start = clock.read()

    def begin(self, place: Place | None) -> None:
        """Ends the present span."""
        live, now = np.array(self._memory.live), self._clock.read()
        if self._before is not None:
            self.spans.append(
                Span(self._place, self._before, np.array(self._memory.take_peak()), live, now - self._start)
            )
        self._place, self._before, self._start = place, live, now

    def watch(self, engine: Engine, stages: list[list[Any]], group_size: int) -> None:
        """Methods are wrapped, because a hook on a layer would make FPDT join its chunks."""
        call, backward, step = Engine.__call__, Engine.backward, Engine.step
        forward = ParallelTransformerLayer.forward
        places = {layer: (index, len(layers)) for layers in stages for index, layer in enumerate(layers)}
        passes: dict[int, Place] = {}  # by the id of their loss
        calls = iter(range(2**62))

        def traced_call(engine: Engine, stage: int, work: Callable[..., Tensor]) -> Tensor:
            place = Place(True, next(calls), stage, START)
            self.begin(place)
            loss = call(engine, stage, work)
            passes[id(loss)] = place
            return loss

        def traced_layer(layer: ParallelTransformerLayer, hidden: Tensor | Chunks, **named: Any) -> Any:
            if not self._place or not self._place.is_forward:  # it is being recomputed
                return forward(layer, hidden, **named)
            index, count = places[layer]
            place = self._place._replace(part=index // group_size)
            if index % group_size == 0:
                self.begin(place)
            if index == 0:
                pieces = hidden.contents().values.stored.values() if isinstance(hidden, Chunks) else [hidden]
                self.hidden_state = sum(piece.nbytes for piece in pieces)
                self._begin_at_gradient(hidden, place._replace(part=START))
            results = forward(layer, hidden, **named)
            if (index + 1) % group_size == 0 or index + 1 == count:
                self._begin_at_gradient(results[0], place)
            if index + 1 == count:
                self.begin(place._replace(part=END))
            return results

        def traced_backward(engine: Engine, loss: Tensor, *args: Any, **kwargs: Any) -> None:
            self.begin(passes.pop(id(loss))._replace(is_forward=False, part=END))
            backward(engine, loss, *args, **kwargs)

        def traced_step(engine: Engine, *args: Any) -> Any:
            self.gradients = self._memory.device_bytes(engine.partitions.gradients())
            self.begin(None)
            return step(engine, *args)

        replace_attributes(Engine, __call__=traced_call, backward=traced_backward, step=traced_step)
        replace_attributes(ParallelTransformerLayer, forward=traced_layer)

    def _begin_at_gradient(self, hidden: Tensor | Chunks, place: Place) -> None:
        tensor = hidden.link if isinstance(hidden, Chunks) else hidden
        if tensor.requires_grad:
            tensor.register_hook(lambda grad: self.begin(place._replace(is_forward=False)))

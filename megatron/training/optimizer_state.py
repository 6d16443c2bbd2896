"""The weights and the optimizer's moments as logical tensors, whatever the ZeRO stage."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.checkpointing.native import BASE, MASTER, WEIGHTS
from megatron.parallel import Mesh, launch
from megatron.parallel.slices import Layout, Reader, Slice
from megatron.training import zero
from megatron.training.model_tensors import ModelTensors, load_values, weight_slices
from megatron.training.zero import Fragment, Partitions

_STATISTICS = {"weight": MASTER, "momentum": "exp_avg", "variance": "exp_avg_sq", "variance_sqrt": "exp_avg_sq"}
_NORM_ORDERS = {"l2": 2, "l1": 1, "abs_max": torch.inf}


class OptimizerState:
    """Kinds of tensor are `MASTER` and the `moments`. At most one parameter is ever whole on a rank.

    A frozen parameter or a buffer has no moments, and is its own master.
    """

    def __init__(
        self, tensors: ModelTensors, optimizer: torch.optim.Optimizer, partitions: Partitions, mesh: Mesh
    ) -> None:
        self._tensors, self._optimizer, self._partitions, self._mesh = tensors, optimizer, partitions, mesh
        self._trained = [(each, layout) for each, layout in tensors.parameters() if each.requires_grad]
        self._frozen = [(each, layout) for each, layout in tensors.parameters() if not each.requires_grad]
        self.steps = 0
        self.name = "sgd" if isinstance(optimizer, torch.optim.SGD) else "adam"
        self.moments: Sequence[str] = ("exp_avg", "exp_avg_sq")
        if self.name == "sgd":
            self.moments = ("momentum_buffer",) if optimizer.defaults["momentum"] else ()
        # torch would make these in the first step; a checkpoint is loaded before it.
        for master in partitions.masters():
            optimizer.state[master] = {moment: torch.zeros_like(master) for moment in self.moments}
        self._set_steps(0)
        if not isinstance(optimizer, torch.optim.AdamW | torch.optim.SGD):
            optimizer.register_step_pre_hook(self._set_group_steps)

    def _set_group_steps(self, *_: object) -> None:
        """FusedAdam counts its calls in each group; ZeRO-3 makes several a step, and stage 0 one for a skipped step."""
        for group in self._optimizer.param_groups:
            group["step"] = self.steps

    def _set_steps(self, steps: int) -> None:
        self.steps = steps
        if isinstance(self._optimizer, torch.optim.AdamW):
            for master in self._partitions.masters():
                self._optimizer.state[master]["step"] = master.new_tensor(steps, dtype=torch.float32)

    def _values(self, fragment: Fragment, kind: str) -> Tensor:
        return fragment.within(fragment.master if kind == MASTER else self._optimizer.state[fragment.master][kind])

    def state_dict(self) -> dict[str, Any]:
        return {"name": self.name, "steps": self.steps, "loss_scaler": self._partitions.scaler_state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._set_steps(state["steps"])
        self._partitions.load_scaler_state(state["loss_scaler"])

    def tensors(self, with_optimizer: bool = True, with_base: bool = True) -> Iterator[tuple[str, Slice, Tensor]]:
        """This rank's share of a checkpoint. Ranks with the same model take its parameters in turn."""
        self._tensors.warn_of_unequal_buffers()
        replicas = self._mesh.replica_group
        loads = [0] * replicas.size

        def next_writer(layout: Layout) -> int:
            writer = loads.index(min(loads))
            loads[writer] += torch.Size(layout.shape).numel()
            return writer

        kinds = [MASTER, *self.moments] if with_optimizer else [MASTER]
        for parameter, layout in self._trained:
            if self._tensors.is_counted(layout):
                writer = next_writer(layout)
                for kind in kinds:
                    yield from self._slices(parameter, layout, kind, writer, with_optimizer)
        for parameter, layout in self._frozen:
            kind = BASE if self._tensors.is_base(parameter, layout) else WEIGHTS
            if self._tensors.is_counted(layout) and (with_base or kind != BASE):
                yield from weight_slices(parameter, layout, replicas.rank == next_writer(layout), kind)
        for buffer, layout in self._tensors.buffers():
            if self._tensors.is_counted(layout):
                yield from weight_slices(buffer, layout, is_writer=replicas.rank == 0)

    def _slices(
        self, parameter: Tensor, layout: Layout, kind: str, writer: int, with_optimizer: bool
    ) -> Iterator[tuple[str, Slice, Tensor]]:
        """The whole tensor is freed when this ends, before the next is collected."""
        whole = self._collect(parameter, layout, kind, writer)
        if self._mesh.replica_group.rank != writer:
            return
        for part, values in layout.views(whole):
            if kind == MASTER:
                yield WEIGHTS, part, values.to(parameter.dtype)
            if kind != MASTER or (with_optimizer and parameter.dtype != torch.float32):
                yield kind, part, values

    def _collect(self, parameter: Tensor, layout: Layout, kind: str, writer: int) -> Tensor:
        replicas, fragment = self._mesh.replica_group, self._partitions.fragment(parameter)
        whole = torch.zeros(layout.shape, dtype=torch.float32, device=replicas.device)
        if fragment:
            whole.view(-1)[fragment.span] = self._values(fragment, kind)
        if self._partitions.stage and replicas.size > 1:
            dist.reduce(whole, group_dst=writer, group=replicas.handle)
        return whole

    def load(self, readers: Mapping[str, Reader], kept: Collection[str] = ()) -> None:
        """Set the kinds that `readers` has. The tensors named in `kept` stay as they are."""
        for parameter, layout in self._trained:
            fragment = self._partitions.fragment(parameter)
            if fragment and layout.slices[0].name not in kept:
                for kind, read in readers.items():
                    whole = layout.assemble(read, torch.float32, "cpu")
                    self._values(fragment, kind).copy_(whole.view(-1)[fragment.span])
                    del whole  # before the next one is read
        self._partitions.publish()
        if MASTER in readers:
            load_values(self._frozen + self._tensors.buffers(), readers[MASTER], kept)

    def _own_values(self, kind: str) -> Iterator[Tensor]:
        """This rank's share of the parameters, such that all ranks together have each element once."""
        is_first_replica = self._mesh.replica_group.rank == 0
        for parameter, layout in self._trained:
            fragment = self._partitions.fragment(parameter)
            if fragment and self._tensors.is_counted(layout) and (self._partitions.stage or is_first_replica):
                yield self._values(fragment, kind)
        for parameter, layout in self._frozen:
            if kind == MASTER and self._tensors.is_counted(layout):
                values = zero.whole(parameter)
                if is_first_replica:
                    yield values.float()

    def norm(self, kind: str = MASTER, order: float = 2, root: bool = False) -> float:
        """Over the whole model; with `root`, of the values' square roots."""
        parts = torch.zeros(len(self._trained) + len(self._frozen), dtype=torch.float64, device=launch.local_device())
        for index, values in enumerate(self._own_values(kind)):
            parts[index] = torch.linalg.vector_norm(values.sqrt() if root else values, order)
        own = torch.linalg.vector_norm(parts, order, keepdim=True).to(self._mesh.world.device)
        return torch.linalg.vector_norm(self._mesh.world.all_gather(own), order).item()

    def statistics(self) -> dict[str, float]:
        """The norms that --log-optimizer-states-to-tensorboard draws."""
        norms = {}
        for name, kind in _STATISTICS.items():
            if kind == MASTER or kind in self.moments:
                for suffix, order in _NORM_ORDERS.items():
                    norms[f"{name}_{suffix}"] = self.norm(kind, order, root=name == "variance_sqrt")
        return norms

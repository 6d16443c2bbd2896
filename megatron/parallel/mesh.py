"""The arrangement of the ranks."""

from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.config.run import ParallelConfig
from megatron.errors import UsageError
from megatron.parallel import collectives, launch
from megatron.parallel.group import Group
from megatron.parallel.heads import key_value_heads_by_rank
from megatron.parallel.links import Links
from megatron.parallel.sequence.cut import Cut, chunk_lengths
from megatron.parallel.sequence.implicit_cut import ImplicitChunkSize
from megatron.parallel.slices import parameter_layouts


class Mesh:
    """Tensor-parallel ranks are neighbours, then come Ulysses, context-parallel and data-parallel ranks, and stages.

    Expert parallelism takes no ranks of its own. Of the Ulysses, context-parallel and data-parallel ranks, each `ep`
    neighbours split the experts among them, and keep their own tokens.

    Every rank must build the same meshes in the same order.
    """

    _default: ClassVar["Mesh | None"] = None

    def __init__(
        self,
        tp: int = 1,
        sp: int = 1,
        pp: int = 1,
        cp: int = 1,
        ep: int = 1,
        *,
        timeout_minutes: float = ParallelConfig.distributed_timeout_minutes,
    ) -> None:
        sizes = {"tp": tp, "sp": sp, "pp": pp} | ({} if cp == 1 else {"cp": cp})
        named = [f"{name}={size!r}" for name, size in sizes.items()]
        if not all(isinstance(size, int) and size > 0 for size in (tp, sp, pp, cp)):
            raise UsageError(f"a mesh's sizes must be positive whole numbers, not {', '.join(named)}")
        ranks, replica = launch.world_size(), tp * sp * pp * cp
        if ranks % replica:
            raise UsageError(
                f"{' x '.join(named)} needs a multiple of {replica} ranks, but {ranks} are running; "
                f"start them with torchrun --nproc-per-node {replica}"
            )
        if not isinstance(ep, int) or ep < 1 or ranks // (tp * pp) % ep:
            raise UsageError(
                f"ep={ep!r} must divide {ranks // (tp * pp)}, the number of ranks for each tensor-parallel rank of a "
                "stage; lower it, or start more ranks with torchrun"
            )
        if ranks > 1 or dist.is_initialized():
            launch.init_distributed(timeout_minutes=timeout_minutes)
        timeout = timedelta(minutes=timeout_minutes) if dist.is_initialized() else None
        self._arrange(pp, ranks // replica, cp, sp, tp, timeout, ep)

    def _arrange(self, pp: int, dp: int, cp: int, sp: int, tp: int, timeout: timedelta | None, ep: int = 1) -> None:
        def along(*axes: int, sizes: Sequence[int] = (pp, dp, cp, sp, tp), is_second: bool = False) -> Group:
            if timeout is None:
                return Group()
            grid = torch.arange(pp * dp * cp * sp * tp, device="cpu").view(*sizes)
            members = grid.movedim(axes, tuple(range(len(axes)))).flatten(0, len(axes) - 1)
            partition = tuple(map(tuple, members.reshape(len(members), -1).T.tolist()))
            return _group(dist.group.WORLD, partition, timeout, is_second=is_second)

        self.tp, self.sp, self.cp, self.pp, self.dp, self._timeout = tp, sp, cp, pp, dp, timeout
        self.implicit_chunk_size = ImplicitChunkSize()
        self.pp_group, self.dp_group, self.cp_group, self.sp_group, self.tp_group = (along(axis) for axis in range(5))
        self.sequence_group = along(2, 3)  # the ranks that each hold a part of one sequence
        self.model_group = along(2, 3, 4)  # the ranks that work on one sample at the same time
        self.sample_group = along(0, 2, 3, 4)  # those of all stages
        self.sequence_data_group = along(1, 2, 3)  # the ranks that hold the same weights, but for the experts
        by_experts = pp, dp * cp * sp // ep, ep, tp
        self.ep_group = along(2, sizes=by_experts) if ep > 1 else Group()
        self.ep, self.ep_rank = ep, self.ep_group.rank
        self.replica_group = along(1, sizes=by_experts)  # the ranks that hold the same weights
        self.weights_group = along(0, 2, 3, sizes=by_experts)  # the ranks that together hold all weights
        self.world = along(0, 1, 2, 3, 4)
        self.cp_rank, self.sequence_rank = self.cp_group.rank, self.sequence_group.rank
        self.pp_rank = self.pp_group.rank
        if pp > 1:
            self.links = Links(self.pp_group, along(0, is_second=True))
        self.dp_rank, self.sp_rank, self.tp_rank = self.dp_group.rank, self.sp_group.rank, self.tp_group.rank

    @classmethod
    def for_run(cls, config: ParallelConfig) -> "Mesh":
        """Starts torch.distributed even for one process, since DeepSpeed needs it."""
        launch.init_distributed(config.distributed_backend, config.distributed_timeout_minutes)
        sizes = config.tensor_model_parallel_size, config.ds_sequence_parallel_size, config.pipeline_model_parallel_size
        others = config.context_parallel_size, config.moe_expert_parallel_size
        return cls(*sizes, *others, timeout_minutes=config.distributed_timeout_minutes)

    @classmethod
    def single(cls) -> "Mesh":
        """This process alone, even if others are running."""
        mesh = cls.__new__(cls)
        mesh._arrange(1, 1, 1, 1, 1, None)
        return mesh

    @classmethod
    def default(cls) -> "Mesh":
        """The mesh that `initialize_megatron` made, else this process alone."""
        return cls._default or cls.single()

    @classmethod
    def has_default(cls) -> bool:
        return cls._default is not None

    def make_default(self) -> None:
        Mesh._default = self

    def __repr__(self) -> str:
        others = "".join(f", {name}={size}" for name, size in (("cp", self.cp), ("ep", self.ep)) if size > 1)
        return f"Mesh(tp={self.tp}, sp={self.sp}, pp={self.pp}{others}) x {self.dp} data parallel"

    def side_group(self) -> Group:
        """All ranks, on the CPU, for a thread that talks while the others train."""
        if self._timeout is None:
            return Group()
        return _group(dist.group.WORLD, (tuple(range(self.world.size)),), self._timeout, "gloo")

    def draw_seed(self, all_stages: bool = False) -> int:
        """A seed from torch's generator that the ranks working on one sample agree on, however they were seeded."""
        ranks = self.sample_group if all_stages else self.model_group
        return ranks.gather_ints(int(torch.randint(2**62, (), device="cpu")))[0]

    def _chunk_size(self, config: ModelConfig | None, sequence_parallel: bool) -> int | None:
        if config is not None:
            return config.chunk_size
        if self.sequence_group.size == 1 and (self.tp == 1 or not sequence_parallel):
            return None
        return self.implicit_chunk_size.get()

    def cut(self, tokens: int, chunk_size: int | None) -> Cut:
        """How a sequence is cut over the ranks that share it."""
        return Cut.even(chunk_lengths(tokens, chunk_size), self.sp, self.cp)

    def ulysses_lengths(self, lengths: Sequence[int]) -> Sequence[int]:
        """Of the lengths of all parts of a sequence, those in this rank's Ulysses group."""
        first = self.cp_rank * self.sp
        return lengths[first : first + self.sp]

    def split(
        self, tensor: Tensor, dim: int = 0, *, sequence_parallel: bool = False, config: ModelConfig | None = None
    ) -> Tensor:
        """This rank's part of a sequence that lies along `dim`, as a model with this config expects it.

        With `sequence_parallel` it is cut again over TP, as the hidden states of a model with that setting are.
        """
        whole = tensor.movedim(dim, 0)
        cut = self.cut(len(whole), self._chunk_size(config, sequence_parallel))
        part = cut.part(whole, self.sequence_rank)
        if sequence_parallel:
            cut = Cut.even(cut.held_by(self.sequence_rank), self.tp)
            part = collectives.split(cut.by_rank(part), self.tp_group, cut.lengths)
        return part.movedim(0, dim)

    def join(
        self, part: Tensor, dim: int = 0, *, sequence_parallel: bool = False, config: ModelConfig | None = None
    ) -> Tensor:
        """The inverse of `split`, on every rank. Backward takes this rank's slice."""
        whole = part.movedim(dim, 0)
        sp_cut, tp_cut = self.find_cuts(len(whole), self._chunk_size(config, sequence_parallel), sequence_parallel)
        for group, cut in ((self.tp_group, tp_cut), (self.sequence_group, sp_cut)):
            whole = cut.in_order(collectives.join(whole, group, cut.lengths)) if cut else whole
        return whole.movedim(0, dim)

    def find_cuts(self, tokens: int, chunk_size: int | None, sequence_parallel: bool) -> tuple[Cut, Cut | None]:
        """From each rank's number of tokens: how the sequence is cut over its ranks, and this rank's part over TP."""
        tp_lengths = self.tp_group.gather_ints(tokens) if sequence_parallel and self.tp > 1 else [tokens]
        sp_lengths = self.sequence_group.gather_ints(sum(tp_lengths))
        chunks = chunk_lengths(sum(sp_lengths), chunk_size)
        sp_cut = Cut.even(chunks, self.sp, self.cp) if len(chunks) > 1 or self.cp > 1 else Cut([sp_lengths])
        tp_cut = Cut.even(sp_cut.held_by(self.sequence_rank), len(tp_lengths)) if len(chunks) > 1 else Cut([tp_lengths])
        for cut, lengths in ((sp_cut, sp_lengths), (tp_cut, tp_lengths)):
            if cut.lengths != lengths:
                how = f"in chunks of {chunk_size}" if len(chunks) > 1 else "under context parallelism"
                raise UsageError(
                    f"the ranks hold {lengths} tokens, but {how} they should hold {cut.lengths}; "
                    "cut the sequence with mesh.split"
                )
        return sp_cut, tp_cut if len(tp_lengths) > 1 else None

    def join_cache(
        self, presents: Sequence[Sequence[Tensor]], config: ModelConfig | None = None
    ) -> tuple[tuple[Tensor, Tensor], ...]:
        """A stack's cache with every layer and K/V head, as one process would hold it.

        Ranks may share a head. A cache that a module returned knows which; one of plain tensors needs `config`.
        """
        own = [self._join_layer(layer, config or getattr(layer, "config", None)) for layer in presents]
        if self.pp == 1 or not own:
            return tuple(own)
        stacked = torch.stack([torch.stack(layer).detach() for layer in own])
        layers = self.pp_group.all_gather(stacked, self.pp_group.gather_ints(len(own)))
        return tuple((key, value) for key, value in layers)

    def _join_layer(self, layer: Sequence[Tensor], config: ModelConfig | None) -> tuple[Tensor, Tensor]:
        key, value = layer
        if self.tp == self.sp == 1:
            return key, value
        if config is None:
            raise UsageError("a cache of plain tensors does not say which heads it holds; give join_cache the config")
        held = key_value_heads_by_rank(config, self.tp, self.sp) * self.cp
        in_order = [head for heads in held for head in heads]
        first_copies = [in_order.index(head) for head in range(config.num_key_value_heads)]
        key, value = (
            self.model_group.all_gather(t.movedim(2, 0), [len(heads) for heads in held])[first_copies].movedim(0, 2)
            for t in (key.detach(), value.detach())
        )
        return key, value

    def shared(self, parameter: Tensor, config: ModelConfig) -> Tensor:
        """A parameter of a layer's own, for use on this TP rank's heads or features. Its gradient is all ranks' sum.

        Under `config.sequence_parallel` the gradients of a layer's own parameters are summed in any case.
        """
        return parameter if config.sequence_parallel else collectives.fan_out(parameter, self.tp_group)

    def counted_once(self, parameter: Tensor) -> Tensor:
        """A parameter for use on what every rank of a sequence holds whole, such as the loss.

        The ranks' gradients are summed, so all but the first get zeros. ZeRO needs a gradient on every rank.
        """
        return parameter if self.sequence_rank == 0 else parameter.detach() + 0 * parameter

    def reduce_gradients(self, module: nn.Module) -> None:
        """Sum the gradients over a sequence's ranks and average them over data-parallel ones, as the engine does.

        Tied embeddings get the sum over the first stage and the last, or no gradient if either has frozen them. A
        user's own parameter gets the sum over the stages that share it, and over TP ranks that hold other tokens.
        """
        from megatron.parallel.own_gradients import reduce_own_gradients  # which imports this module

        for table in module.modules():
            if getattr(table, "is_tied_across_stages", False):
                weight = table.get_parameter("weight")
                if self.links.sum_over_ends(weight.new_full((1,), weight.grad is None)).item():
                    weight.grad = None
                elif weight.grad is not None:
                    weight.grad.copy_(self.links.sum_over_ends(weight.grad))
        reduce_own_gradients(module, self)
        experts = {id(parameter) for parameter, layout in parameter_layouts(module) if layout.is_expert}
        self._reduce([each for each in module.parameters() if id(each) not in experts], self.sequence_data_group)
        self._reduce([each for each in module.parameters() if id(each) in experts], self.replica_group)

    def _reduce(self, parameters: Sequence[Tensor], ranks: Group) -> None:
        """A parameter that only some ranks have used gets its gradient on all."""
        if not parameters or ranks.size == self.dp == 1:
            return
        has_grad = torch.tensor([each.grad is not None for each in parameters], dtype=torch.long, device=ranks.device)
        for parameter, users in zip(parameters, ranks.all_reduce(has_grad).tolist(), strict=True):
            if users:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                parameter.grad.copy_(ranks.all_reduce(parameter.grad / self.dp))


@cache
def _group(
    world: Any,
    partition: tuple[tuple[int, ...], ...],
    timeout: timedelta,
    backend: str | None = None,
    is_second: bool = False,
) -> Group:
    """This rank's group among `partition`. Groups hold sockets or GPU memory, so meshes share them.

    `is_second` gives another of the same ranks, whose messages do not queue behind the first one's.
    """
    if len(partition) == 1 and not backend and not is_second:
        return Group.of(world)
    handle, _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in partition], timeout, backend)
    return Group.of(handle)

"""Finds each parameter's fp32 master and moments in the states of Megatron-DeepSpeed's and DeepSpeed's optimizers."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate, product
from operator import getitem
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron.checkpointing.megads.files import Entry, Save, Shard
from megatron.checkpointing.megads.parameters import Parameter, Registration
from megatron.checkpointing.megads.places import Sharding
from megatron.checkpointing.pickles import Pickles
from megatron.checkpointing.source import MASTER, some
from megatron.errors import UsageError

_MOMENTS = {"adam": ("exp_avg", "exp_avg_sq"), "sgd": ("momentum_buffer",)}
# For each wrapper of an optimizer: the key of its masters, and that of the wrapped optimizer's state.
_ZERO_3 = "fp32_flat_groups"
_FLAT = {
    "single_partition_of_fp32_groups": "base_optimizer_state",  # ZeRO-1, ZeRO-2 and BF16_Optimizer
    "fp32_groups_flat": "optimizer_state_dict",  # FP16_Optimizer
    _ZERO_3: "optimizer_state_dict",
}
_SHAPED = {
    "fp32_from_fp16_params": "optimizer",  # Float16OptimizerWithFloat16Params
    "fp32_groups": "optimizer_state_dict",  # FP16_UnfusedOptimizer
}


def unusable(folder: Path, cause: object) -> UsageError:
    return UsageError(
        f"cannot take the optimizer's state from {folder}: {cause}. Add --no-load-optim to keep the weights, the "
        "position and the schedule, or --finetune to start a new run; for `convert`, add --weights-only"
    )


@dataclass(frozen=True)
class _Node:
    """A value in a file. It holds no tensor, so the file can be closed."""

    pickles: Pickles
    path: Path
    route: tuple[Any, ...] = ()

    def __getitem__(self, key: Any) -> "_Node":
        return replace(self, route=(*self.route, key))

    def get(self) -> Any:
        return reduce(getitem, self.route, self.pickles[self.path])


_Found = Iterator[tuple[str, Parameter, Entry]]  # with its kind


class OptimizerFiles:
    """`shards` has, for each kind, each TP rank's tensors under the keys of the weights. Without a state it is empty.

    ZeRO names its parameters. Any other state is placed by their order, and checked by their shapes.
    """

    def __init__(self, save: Save, sharding: Sharding) -> None:
        self._save = save
        self.name: str = getattr(save.args, "optimizer", "adam")
        self.shards: dict[str, list[Shard]] = defaultdict(lambda: [{} for _ in range(save.tp)])
        self.outer: Mapping[str, Any] = {}  # the first rank's state, less its tensors and other containers
        self.groups: list[Mapping[str, Any]] = []  # the settings of the parameter groups
        self._steps: set[int] = set()
        try:
            self._order = Registration(save, sharding)
            self.exists = bool(self._states(0, 0, 0))
            if self.exists:
                self._check_supported(sharding)
                for stage, rank, expert_rank in product(*map(range, (save.pp, save.tp, self._order.expert_ranks))):
                    self._place(stage, rank, expert_rank)
            if len(self._steps) > 1:
                raise UsageError(f"its parameters have had from {min(self._steps)} to {max(self._steps)} updates")
        except UsageError as error:
            raise unusable(save.folder, error) from error
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise unusable(save.folder, f"it is laid out in an unknown way ({error!r})") from error
        self.shards = dict(self.shards)

    @property
    def steps(self) -> int:
        """The distributed optimizer saves no count unless it is apex's, and SGD has none."""
        return max(self._steps, default=self._save.iteration if self.shards.keys() - {MASTER} else 0)

    def _check_supported(self, sharding: Sharding) -> None:
        if self.name not in _MOMENTS:
            raise UsageError(f"it is that of {self.name}, which is neither Adam nor SGD")
        if sharding.config.has_experts and sharding.tp > 1 and not sharding.splits_experts:
            raise UsageError("with TP and whole experts, the files do not say which rank had which experts")

    def _states(self, stage: int, rank: int, expert_rank: int) -> list[_Node]:
        """The optimizer's state on each rank that has a part of it."""
        save = self._save
        ending = f"mp_rank_{stage * save.tp + rank:02d}_optim_states.pt"
        for prefix in ("bf16_zero_pp_rank", "zero_pp_rank"):
            if any(save.folder.glob(f"{prefix}_*_{ending}")):
                first = save.pickles[save.folder / f"{prefix}_0_{ending}"]["optimizer_state_dict"]
                count = max(int(torch.tensor(first.get("partition_count", 1)).max()), self._order.expert_ranks)
                paths = [save.folder / f"{prefix}_{part}_{ending}" for part in range(count)]
                return [_Node(save.pickles, path)["optimizer_state_dict"] for path in paths]
        path = save.state_file(stage, rank)
        if any(save.folder.glob("expp_rank_*_optim_states.pt")):
            path = save.folder / f"expp_rank_{expert_rank}_{ending}"
        return [_Node(save.pickles, path)["optimizer"]] if save.pickles[path].get("optimizer") else []

    def _place(self, stage: int, rank: int, expert_rank: int) -> None:
        states = self._states(stage, rank, expert_rank)
        if not states:
            raise UsageError(f"TP rank {rank} of stage {stage} has none")
        own = states[expert_rank % len(states)]
        content = own.get()
        if not self.outer:
            self.outer = {key: value for key, value in content.items() if key not in (*_FLAT, *_SHAPED, "state")}
            self.outer = {key: value for key, value in self.outer.items() if "optimizer" not in key}
        if flat := next((key for key in _FLAT if key in content), None):
            found = self._flat(states, flat, stage, rank, expert_rank)
        elif masters := next((key for key in _SHAPED if key in content), None):
            found = self._shaped(own[_SHAPED[masters]], own[masters], stage)
        elif "optimizer" in content:
            found = self._distributed(own["optimizer"], stage)
        else:
            found = self._shaped(own, None, stage)
        for kind, parameter, entry in found:
            # The first stage has the original of a tied embedding.
            self.shards[kind][rank].setdefault(self._order.key_of(parameter, expert_rank), entry)

    def _note_groups(self, groups: Sequence[Mapping[str, Any]]) -> bool:
        """Whether the experts have groups of their own."""
        self.groups = self.groups or list(groups)
        return any(group.get("moe") for group in groups)

    def _moments(self, state: Mapping[str, Any], group_step: Any) -> list[str]:
        """The kinds that one parameter's state holds. torch counts the updates there, and apex in the group."""
        kinds = [kind for kind, value in state.items() if kind != "step" and value is not None]
        if kinds and set(kinds) != set(_MOMENTS[self.name]):
            raise UsageError(f"it holds {some(kinds)}, which is not the state of --optimizer {self.name}")
        step = state.get("step", group_step)
        if kinds and step is not None:
            self._steps.add(int(step))
        return kinds

    def _shaped(self, inner: _Node, masters: _Node | None, stage: int) -> _Found:
        """A state for each parameter, numbered through the groups."""
        groups, states = inner.get()["param_groups"], inner.get()["state"]
        parameters = [each for group in self._order.by_group(stage, self._note_groups(groups)) for each in group]
        slots = [(index, place) for index, group in enumerate(groups) for place in range(len(group["params"]))]
        if len(slots) != len(parameters):
            raise UsageError(
                f"{inner.path} has unnamed states for {len(slots)} parameters, and the weights of {len(parameters)}; "
                "some may have been frozen"
            )
        for parameter, (index, place) in zip(parameters, slots, strict=True):
            number = groups[index]["params"][place]
            kinds = self._moments(states.get(number, {}), groups[index].get("step"))
            nodes = {kind: inner["state"][number][kind] for kind in kinds}
            if masters:
                nodes[MASTER] = masters[index][place]
            for kind, node in nodes.items():
                if (shape := tuple(node.get().shape)) != parameter.shape:
                    raise UsageError(
                        f"by its order, state {number} in {node.path} is that of {parameter.key}, "
                        f"but it has shape {list(shape)} and not {list(parameter.shape)}"
                    )
                yield kind, parameter, Entry(node.path, shape, node.get)

    def _flat(self, states: list[_Node], masters: str, stage: int, rank: int, expert_rank: int) -> _Found:
        """A vector for each group, in one part for each rank. ZeRO-3 instead cuts up each parameter by itself."""
        outer = states[0].get()
        inner = outer[_FLAT[masters]]
        is_elastic = isinstance(inner, list)  # then it has only each group's state
        groups = [] if is_elastic else inner["param_groups"]
        separates_experts = self._note_groups(groups)
        group_steps = [group.get("step") for group in groups for _ in group["params"]]
        if masters == _ZERO_3:  # where apex counts a step for each sub-group
            updates = self._save.iteration - self._save.state.get("skipped_steps", 0)
            group_steps = [step and updates for step in group_steps]

        named = self._named_groups(stage, rank)
        unnamed = [] if named else self._order.by_group(stage, separates_experts)
        for index in range(len(named or outer[masters])):
            holders = states
            if len(states) > 1 and (named[index] if named else unnamed[0])[0].is_expert:
                holders = states[expert_rank :: self._order.expert_ranks]
            route = (_FLAT[masters], index) if is_elastic else (_FLAT[masters], "state", index)
            if is_elastic:
                kinds = self._moments(inner[index], outer.get("base_optimizer_state_step"))
            else:
                kinds = self._moments(inner["state"].get(index, {}), group_steps[index])
            vectors = {kind: [reduce(getitem, (*route, kind), each) for each in holders] for kind in kinds}
            if masters == _ZERO_3:  # whose masters are the only weights
                for kind, parts in vectors.items():
                    yield from _cut_by_parameter(kind, parts, named[index])
                continue
            vectors[MASTER] = [each[masters][index] for each in holders]
            members = named[index] if named else _take(unnamed, sum(_lengths(vectors[MASTER])))
            gaps = outer["param_alignment_paddings"][index] if outer.get("param_alignment_paddings") else None
            for kind, parts in vectors.items():
                yield from _cut(kind, parts, members, gaps)
        if unnamed:
            raise UsageError(f"{states[0].path} has fewer unnamed values than weights; some may have been frozen")

    def _named_groups(self, stage: int, rank: int) -> list[list[Parameter]]:
        save = self._save
        groups = save.pickles[save.state_file(stage, rank)].get("param_shapes") or []
        named = [[Parameter(save.key_of(name), tuple(shape)) for name, shape in group.items()] for group in groups]
        if unknown := {each for group in named for each in group} - set(self._order.of_stage(stage)):
            raise UsageError(f"it names {some(each.key for each in unknown)}, which the weights lack in that shape")
        return named

    def _distributed(self, inner: _Node, stage: int) -> _Found:
        """--use-distributed-optimizer has a vector for each virtual stage, with the last parameter first."""
        groups = inner.get()["param_groups"]
        self._note_groups(groups)
        file = _Node(inner.pickles, inner.path.with_name("distrib_optim.pt"))
        for index, members in enumerate(self._order.by_virtual_stage(stage, len(file.get()))):
            (dtype,) = file[index].get()
            vectors = file[index][dtype]
            moments = {kind: value for kind, value in vectors.get().items() if kind != "param"}
            for kind in self._moments(moments, groups[0].get("step")):
                yield from _cut(kind, [vectors[kind]], members[::-1])
            yield from _cut(MASTER, [vectors["param"]], members[::-1])


def _take(groups: list[list[Parameter]], room: int) -> list[Parameter]:
    """Remove as much of the first group as has room. DeepSpeed makes several groups of many experts."""
    count = sum(end <= room for end in accumulate(each.size for each in groups[0]))
    taken, groups[0] = groups[0][:count], groups[0][count:]
    if not groups[0]:
        del groups[0]
    return taken


def _lengths(parts: Sequence[_Node]) -> list[int]:
    return [part.get().numel() for part in parts]


def _cut(kind: str, parts: Sequence[_Node], members: Sequence[Parameter], gaps: Sequence[int] | None = None) -> _Found:
    """The parts make one vector, in which each parameter is followed by its gap. Padding comes last."""
    bounds, start = [0, *accumulate(_lengths(parts))], 0
    for parameter, gap in zip(members, gaps or [0] * len(members), strict=True):
        stop = start + parameter.size
        if stop > bounds[-1]:
            raise UsageError(f"the {kind} in {parts[-1].path} ends before {parameter.key} does")
        spans = [
            (part, slice(max(0, start - first), stop - first))
            for part, first, end in zip(parts, bounds, bounds[1:], strict=False)
            if first < stop and start < end
        ]
        yield kind, parameter, Entry(parts[0].path, parameter.shape, partial(_join, spans, parameter))
        start = stop + gap


def _cut_by_parameter(kind: str, parts: Sequence[_Node], members: Sequence[Parameter]) -> _Found:
    """Each part has an equal share of each parameter, padding included."""
    bounds = [0, *accumulate(math.ceil(each.size / len(parts)) for each in members)]
    if set(_lengths(parts)) != {bounds[-1]}:
        raise UsageError(f"the {kind} in {parts[0].path} does not have the {bounds[-1]} values of its parameters")
    for parameter, start, stop in zip(members, bounds, bounds[1:], strict=False):
        yield kind, parameter, Entry(parts[0].path, parameter.shape, partial(_join_same, parts, start, stop, parameter))


def _join_same(parts: Sequence[_Node], start: int, stop: int, parameter: Parameter) -> Tensor:
    return _join([(part, slice(start, stop)) for part in parts], parameter)


def _join(spans: Sequence[tuple[_Node, slice]], parameter: Parameter) -> Tensor:
    pieces = [part.get().detach()[span] for part, span in spans]
    whole = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
    return whole[: parameter.size].view(parameter.shape)

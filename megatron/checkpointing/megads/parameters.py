"""The parameters that one rank of Megatron-DeepSpeed gave its optimizer, in the order in which it gave them.

A state dict lists tensors in the order of their registration, so the weights' own files tell that order.
"""

import math
import re
from itertools import groupby
from typing import NamedTuple

from megatron.checkpointing.megads.files import Save
from megatron.checkpointing.megads.places import Sharding
from megatron.checkpointing.source import EMBEDDING, logical_tensors

_EXPERT_NUMBER = re.compile(r"(?<=\.deepspeed_experts\.)\d+")
_ROUTER = ".deepspeed_moe.gate.wg.weight"


class Parameter(NamedTuple):
    key: str  # an expert's has its number among those of one expert-parallel rank
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def layer(self) -> int | None:
        return int(self.key.split(".")[1]) if self.key.startswith("layers.") else None

    @property
    def is_expert(self) -> bool:
        return bool(_EXPERT_NUMBER.search(self.key))

    @property
    def is_input(self) -> bool:
        return self.key.startswith(("word_embeddings.", "position_embeddings."))


class Registration:
    """It is the same on every TP rank."""

    def __init__(self, save: Save, sharding: Sharding) -> None:
        self._save, self._config = save, sharding.config
        self.expert_ranks: int = getattr(save.args, "moe_expert_parallel_size", 1) if self._config.has_experts else 1
        experts: dict[int, dict[str, Parameter]] = {}
        for place in map(sharding.place, logical_tensors(self._config).values()):
            if place.expert and place.expert.number < self._local_experts(place.expert.layer):
                experts.setdefault(place.expert.layer, {})[place.key] = Parameter(place.key, place.shape)
        self._all: list[Parameter] = []
        for key, entry in save.shards[0].items():
            self._all.append(Parameter(key, entry.shape))
            if key.endswith(_ROUTER):
                self._all += sorted(experts[int(key.split(".")[1])].values(), key=_order_in_experts)

    def _local_experts(self, layer: int) -> int:
        return self._config.experts_in(layer) // self.expert_ranks

    def key_of(self, parameter: Parameter, expert_rank: int) -> str:
        """With an expert's number among all of its layer."""
        if not parameter.is_expert:
            return parameter.key
        first = expert_rank * self._local_experts(parameter.layer or 0)
        return _EXPERT_NUMBER.sub(lambda local: str(first + int(local[0])), parameter.key)

    def of_stage(self, stage: int) -> list[Parameter]:
        save = self._save
        own = [each for each in self._all if self._stage_of(each) == stage]
        if not 0 < stage == save.pp - 1 or self._config.untie_embeddings_and_output_weights:
            return own
        # The last stage has a copy of the tied embedding.
        if save.is_plain:
            return own + [each for each in self._all if each.key == EMBEDDING]
        return [each for each in self._all if each.is_input] + own

    def _stage_of(self, parameter: Parameter) -> int:
        save = self._save
        if save.is_plain:
            path = save.shards[0][parameter.key].path
            return next(stage for stage in range(save.pp) if save.state_file(stage, 0) == path)
        if parameter.layer is None:
            return 0 if parameter.is_input else save.pp - 1
        return save.stages.get(parameter.layer, parameter.layer * save.pp // self._config.num_layers)

    def by_virtual_stage(self, stage: int, count: int) -> list[list[Parameter]]:
        parts: list[list[Parameter]] = [[] for _ in range(count)]
        index = 0
        for parameter in self.of_stage(stage):
            if parameter.layer is not None:  # what follows the last layer stays with it
                index = parameter.layer * count // self._config.num_layers
            parts[index].append(parameter)
        return parts

    def by_group(self, stage: int, separates_experts: bool) -> list[list[Parameter]]:
        """Matrices, then vectors; and then the same of the experts, if they have groups of their own."""

        def group(parameter: Parameter) -> tuple[bool, bool]:
            return separates_experts and parameter.is_expert, len(parameter.shape) == 1

        return [list(members) for _, members in groupby(sorted(self.of_stage(stage), key=group), group)]


def _order_in_experts(parameter: Parameter) -> tuple[int, bool, bool]:
    *_, number, linear, kind = parameter.key.split(".")
    return int(number), linear == "dense_4h_to_h", kind == "bias"

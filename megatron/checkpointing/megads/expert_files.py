"""DeepSpeed keeps each expert in files of its own. They are found by name, and opened only when the expert is read."""

from collections.abc import Iterable
from pathlib import Path

from megatron.checkpointing import pickles
from megatron.checkpointing.megads.files import EXPERT_FILES, Save, Shard, check_shard
from megatron.checkpointing.megads.places import Expert, Place, Sharding
from megatron.checkpointing.source import some
from megatron.errors import UsageError


def file_name(layer_number: int | None, expert: int, rank: int) -> str:
    """`layer_number` counts a stage's expert layers. The first releases had one file for all layers, and no number."""
    layer = "" if layer_number is None else f"layer_{layer_number}_"
    return f"{layer}expert_{expert}_mp_rank_{rank:02d}_model_states.pt"


class ExpertFiles:
    def __init__(self, save: Save, sharding: Sharding, places: Iterable[Place]) -> None:
        self._save, self._sharding = save, sharding
        self.pickles = pickles.Pickles()
        self._present = {path.name for path in save.folder.glob(EXPERT_FILES)}
        self._by_layer = not any(name.startswith("expert_") for name in self._present)
        self._paths: dict[Expert, list[Path]] = {}
        self._shapes: dict[Path, dict[str, tuple[int, ...]]] = {}
        self._checked: dict[Path, Shard] = {}
        for place in places:
            if place.expert is None:
                continue
            if place.expert not in self._paths:
                self._paths[place.expert] = self._find(place.expert)
            for path in self._paths[place.expert]:
                self._shapes.setdefault(path, {})[place.key] = place.shape
        self._check_names()

    def _names(self, expert: Expert) -> list[str]:
        """The name that each TP rank would give its file."""
        stage, tp = self._save.stages.get(expert.layer, 0), self._save.tp
        layers = [layer for layer in self._sharding.config.expert_layers if self._save.stages.get(layer, 0) == stage]
        number = layers.index(expert.layer) if self._by_layer else None
        return [file_name(number, expert.number, stage * tp + rank) for rank in range(tp)]

    def _find(self, expert: Expert) -> list[Path]:
        """An expert that TP does not split is saved by whichever TP rank is the first to hold it."""
        names = self._names(expert)
        if not self._sharding.splits_experts:
            names = [next((name for name in names if name in self._present), names[0])]
        return [self._save.folder / name for name in names]

    def _check_names(self) -> None:
        folder, config = self._save.folder, self._sharding.config
        described = f"its args have --num-experts {' '.join(map(str, config.num_experts))}"
        if missing := {path.name for path in self._shapes} - self._present:
            raise UsageError(f"{folder} lacks {some(missing)}, although {described}; copy the checkpoint again")
        if extra := self._present - {name for expert in self._paths for name in self._names(expert)}:
            raise UsageError(f"{folder} holds {some(extra)}, although {described}; remove what another run left there")

    def shards(self, expert: Expert) -> list[Shard]:
        """One for each TP rank, or one in all if the expert is whole."""
        return [self._opened(path) for path in self._paths[expert]]

    def verify(self) -> None:
        for path in self._shapes:
            self._opened(path)
            self.pickles.count(path.stat().st_size)

    def _opened(self, path: Path) -> Shard:
        if path not in self._checked:
            shard = self._save.expert_entries(self.pickles, path)
            pickles.verify(path)
            check_shard(shard, self._shapes[path], str(path))
            self._checked[path] = shard
        return self._checked[path]

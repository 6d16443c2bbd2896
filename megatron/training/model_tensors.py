"""Everything of a model that a checkpoint holds: Lockstep's parameters, and a user's own parameters and buffers."""

import warnings
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from megatron.checkpointing.native import WEIGHTS, NativeCheckpoint
from megatron.checkpointing.source import Source, logical_tensors, some
from megatron.errors import UsageError
from megatron.parallel import Mesh, launch
from megatron.parallel.own_tensors import SharedTensor, find_own_tensors, is_marked_as_split, match_across_ranks
from megatron.parallel.slices import OWN_PREFIX, Layout, Reader, Slice, parameter_layouts
from megatron.training import zero
from megatron.training.starting_point import find_gpt


class ModelTensors:
    """Of a model, or of a list of this rank's stages. All ranks make one together, and call its methods together."""

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self._model, self._mesh = model, mesh
        self.own, self.shared = match_across_ranks(model, mesh)
        first_stage = model[0] if isinstance(model, nn.ModuleList) else model
        config = find_gpt(first_stage).config
        self._logical_names, self._has_adapter = set(logical_tensors(config)), bool(config.lora_rank)

    def parameters(self) -> list[tuple[Tensor, Layout]]:
        """Frozen ones too. A scalar's layout has one dimension."""
        ours = [(parameter, self._stored(layout)) for parameter, layout in parameter_layouts(self._model)]
        return [*ours, *((own.tensor, own.layout) for own in self.own if isinstance(own.tensor, nn.Parameter))]

    def buffers(self) -> list[tuple[Tensor, Layout]]:
        return [(own.tensor, own.layout) for own in self.own if not isinstance(own.tensor, nn.Parameter)]

    def all(self) -> list[tuple[Tensor, Layout]]:
        return self.parameters() + self.buffers()

    def _stored(self, layout: Layout) -> Layout:
        """A user may add a module of Lockstep's, such as a norm, under a name that the config does not describe."""
        if layout.slices[0].name in self._logical_names:
            return layout
        return replace(layout, slices=[replace(part, name=OWN_PREFIX + part.name) for part in layout.slices])

    def is_counted(self, layout: Layout) -> bool:
        return layout.is_counted(self._mesh.tp_rank, self._mesh.ep_rank)

    def refuse_split(self) -> None:
        """Only the first TP rank's would be saved."""
        marked = [own.name for own in self.own if is_marked_as_split(own)]
        if names := [name for theirs in self._mesh.world.gather_objects(marked) for name in theirs]:
            raise UsageError(
                f"{some(set(names))} is marked tensor_model_parallel, but a parameter of your own must be whole on "
                "every rank; keep it whole, and take the rank's part of mesh.shared(parameter, config)"
            )

    def make_alike(self) -> None:
        """Give every rank the first one's values. A tensor that one stage has frozen is frozen on all."""
        for own in self.own:
            if not is_marked_as_split(own):
                values = self._mesh.tp_group.broadcast(zero.whole(own.tensor))
                zero.overwrite(own.tensor, self._mesh.sequence_data_group.broadcast(values))
        for shared in self.shared:
            self.update_copies(shared)
            for own in shared.held:
                own.tensor.requires_grad_(shared.is_trained)

    def update_copies(self, shared: SharedTensor) -> None:
        ranks = self._mesh.pp_group
        if ranks.rank == shared.owner:
            values = zero.whole(shared.held[0].tensor)
        else:
            values = torch.empty(shared.shape, dtype=shared.dtype, device=launch.local_device())
        values = ranks.broadcast(values, shared.owner)
        for own in shared.held:
            if own.is_copy:
                zero.overwrite(own.tensor, values)

    def check_fit(self, checkpoint: Source, may_lack: bool) -> list[str]:
        """Refuse a checkpoint of other tensors than the model's. It gives the user's own that the checkpoint lacks."""
        shapes = self._gather({part.name: part.shape for _, layout in self.all() for part in layout.slices})
        if isinstance(checkpoint, NativeCheckpoint):
            stored = {name: tuple(entry["shape"]) for name, entry in checkpoint.tensors[WEIGHTS].items()}
        else:
            stored = {name: part.shape for name, part in logical_tensors(checkpoint.config).items()}
        if homeless := stored.keys() - shapes.keys():
            raise UsageError(
                f"{checkpoint.folder} holds {some(homeless)}, which this model has no place for; "
                "load it with the script whose model saved it"
            )
        missing = shapes.keys() - stored.keys()
        # Lockstep's modules draw no initial values when a checkpoint is to be loaded.
        initialized = self._gather({own.name: own.shape for own in self.own})
        if needed := missing - initialized.keys():
            raise UsageError(f"{checkpoint.folder} has no {some(needed)}; load it into the model that saved it")
        if missing and not may_lack:
            raise UsageError(
                f"{checkpoint.folder} has no {some(missing)}; add --finetune to start a new run from the weights it has"
            )
        for name in sorted(stored):
            if name.startswith(OWN_PREFIX) and stored[name] != shapes[name]:
                raise UsageError(
                    f"{name} has shape {list(stored[name])} in {checkpoint.folder}, but {list(shapes[name])} here"
                )
        return sorted(missing)

    def check_moments(self, checkpoint: Source, kinds: Iterable[str]) -> None:
        """With moments of zero and the run's step count, Adam's first updates of a weight would be too large."""
        trained, stored = self.trained_names(), checkpoint.moments()
        for kind in kinds:
            if missing := trained.difference(stored[kind]):
                raise UsageError(
                    f"{checkpoint.folder} has no optimizer state for {some(missing)}, which was frozen when it was "
                    "saved; add --no-load-optim to start the optimizer afresh"
                )

    def trained_names(self) -> set[str]:
        """On all stages."""
        trained = [layout for tensor, layout in self.parameters() if tensor.requires_grad and not layout.is_copy]
        return set(self._gather({part.name: part.shape for layout in trained for part in layout.slices}))

    def is_base(self, parameter: Tensor, layout: Layout) -> bool:
        """Whether it is one of the weights that LoRA has frozen."""
        return self._has_adapter and not parameter.requires_grad and layout.slices[0].name in self._logical_names

    def base_names(self) -> set[str]:
        """On all stages."""
        base = [layout for parameter, layout in self.parameters() if self.is_base(parameter, layout)]
        return set(self._gather({part.name: part.shape for layout in base for part in layout.slices}))

    def _gather(self, shapes: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        for ranks in (self._mesh.ep_group, self._mesh.pp_group):
            shapes = {name: shape for theirs in ranks.gather_objects(shapes) for name, shape in theirs.items()}
        return shapes

    def warn_of_unequal_buffers(self) -> None:
        """A module that updates a buffer from its own batches gives it other values on each rank."""
        sums = [(layout.slices[0].name, repr(buffer.double().abs().sum().item())) for buffer, layout in self.buffers()]
        seen: dict[str, set[str]] = {}
        for theirs in self._mesh.world.gather_objects(sums):
            for name, total in theirs:
                seen.setdefault(name, set()).add(total)
        unequal = [name for name, totals in seen.items() if len(totals) > 1]
        if unequal and self._mesh.world.rank == 0:
            warnings.warn(f"the ranks' values of {some(unequal)} differ; only the first rank's are saved", stacklevel=2)


def cast_own_parameters(model: nn.Module, dtype: torch.dtype) -> None:
    """To the model's precision and device. ZeRO-3 has already cast those that it has partitioned."""
    for own in find_own_tensors(model):
        tensor = own.tensor
        is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
        if not zero.is_partitioned(tensor):
            tensor.data = tensor.data.to(launch.local_device(), dtype if is_weight else tensor.dtype).contiguous()


def load_values(tensors: Iterable[tuple[Tensor, Layout]], read: Reader, kept: Collection[str]) -> None:
    """Fill the model's tensors themselves, but for those named in `kept`."""
    for tensor, layout in tensors:
        if layout.slices[0].name not in kept:
            zero.overwrite(tensor, layout.assemble(read, tensor.dtype, "cpu"))


def weight_slices(
    tensor: Tensor, layout: Layout, is_writer: bool, kind: str = WEIGHTS
) -> Iterator[tuple[str, Slice, Tensor]]:
    """The model's tensor itself, for a checkpoint. All ranks with the same model call this, and one writes."""
    with zero.gathered([tensor]):
        if is_writer:
            for part, values in layout.views(tensor.detach().reshape(layout.shape)):
                yield kind, part, values


def kept_note(checkpoint: Source, kept: Collection[str]) -> str:
    return f"{checkpoint.folder} has no {some(kept)}; the model keeps its initial values there"

"""The parameters and persistent buffers that a user has added to a model: what they are, and their names.

Each is whole on every rank of its stage. Stages that hold one under the same name share it.
This package cannot import the model's classes, so it knows them by their attributes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.parallel.mesh import Mesh
from megatron.parallel.slices import OWN_PREFIX, Layout, Slice, parameter_layouts


@dataclass
class OwnTensor:
    name: str  # in a checkpoint
    module: nn.Module
    attribute: str
    layer: int | None  # the number of the layer that holds it
    is_split_by_tokens: bool  # it lies where --sequence-parallel gives each TP rank other tokens
    is_indexed_by_stage: bool  # it lies in a list that has an entry for each layer of this stage
    is_in_stack: bool = False  # it belongs to the stack of layers, or to a module within that
    is_copy: bool = False  # an earlier stage holds it too

    @property
    def tensor(self) -> Tensor:
        """Looked up each time, since a module may replace a buffer."""
        return getattr(self.module, self.attribute)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.tensor, "ds_shape", self.tensor.shape))  # ZeRO-3 leaves an empty tensor in its place

    @property
    def layout(self) -> Layout:
        """A scalar is stored as a vector of one element."""
        return Layout([Slice.whole(self.name, *(self.shape or (1,)))], sharded=False, is_copy=self.is_copy)


class SharedTensor(NamedTuple):
    """One that several stages hold. The first of them trains and saves it."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    owner: int  # the first holder's pipeline rank
    is_trained: bool  # no stage has frozen it
    is_in_stack: bool
    held: list[OwnTensor]  # by this rank


def find_own_tensors(model: nn.Module) -> list[OwnTensor]:
    """Of a model, or of a list of this rank's stages. The order is the same on all ranks of a stage."""
    return [own for stage in _by_stage(model) for own in stage]


def _by_stage(model: nn.Module) -> list[list[OwnTensor]]:
    is_list_of_stages = isinstance(model, nn.ModuleList) and all(map(is_stage, model))
    seen = {id(parameter) for parameter, _ in parameter_layouts(model)}
    result = []
    for stage in model.children() if is_list_of_stages else [model]:
        places: dict[int, list[OwnTensor]] = {}
        in_stack = {inner for module in stage.modules() if _is_stack(module) for inner in module.modules()}
        for own in _walk(stage):
            own.is_in_stack = own.module in in_stack
            if id(own.tensor) not in seen and 0 not in own.shape:
                places.setdefault(id(own.tensor), []).append(own)
        seen.update(places)
        result.append([_main_place(each, stage) for each in places.values()])
    return result


def is_stage(module: nn.Module) -> bool:
    """Whether it is or holds a GPTModel or a stack of layers."""
    return any(map(_is_stack, module.modules()))


def _main_place(places: list[OwnTensor], stage: nn.Module) -> OwnTensor:
    """Of a tensor that several modules have registered. A place outside the layers has one name in all layouts."""
    main = next((own for own in places if own.layer is None), places[0])
    main.is_split_by_tokens = any(own.is_split_by_tokens for own in places)
    main.is_in_stack = any(own.is_in_stack for own in places)
    spans_layers = main.layer is not None and any(own.layer != main.layer for own in places)
    if spans_layers and any(vars(each)["stage"].count > 1 for each in stage.modules() if _is_stack(each)):
        raise UsageError(
            f"several layers share {main.name}, so the pipeline's stages would each train one of their own; "
            "register it on the model's encoder too"
        )
    return main


def _layer_numbers(module: nn.Module) -> set[int]:
    return {vars(each)["layer_number"] for each in module.modules() if "layer_number" in vars(each)}


def _is_gpt(module: nn.Module) -> bool:
    return "stage" in vars(module) and "encoder" in dict(module.named_children())


def _is_stack(module: nn.Module) -> bool:
    return "stage" in vars(module) and "layers" in dict(module.named_children())


def _modules_split_by_tokens(root: nn.Module) -> set[nn.Module]:
    found: set[nn.Module] = set()
    for module in root.modules():
        config = vars(module).get("config")
        if not isinstance(config, ModelConfig) or not config.sequence_parallel:
            continue
        if _is_gpt(module) and hasattr(module, "embedding"):
            # Every rank looks up the positions of all tokens, and only then takes its own.
            inside = module.get_submodule("embedding").named_modules()
            found.update(each for name, each in inside if not name.startswith("position_embeddings"))
        elif _is_stack(module) or "layer_number" in vars(module):
            found.update(module.modules())
    return found


def _walk(root: nn.Module) -> Iterator[OwnTensor]:
    """Names start at the GPTModel, so that a wrapper does not change them, and count the layers of the whole model."""
    split_by_tokens, layer_count = _modules_split_by_tokens(root), len(_layer_numbers(root))

    def visit(module: nn.Module, path: str, layer: int | None, is_indexed: bool) -> Iterator[OwnTensor]:
        if _is_gpt(module):
            path = OWN_PREFIX
        if isinstance(module, nn.ParameterList) and len(module) == layer_count:
            is_indexed = True
        attributes = [name for name, _ in module.named_parameters(recurse=False)]
        # Only `state_dict` tells in public which buffers are persistent, and it would run the user's hooks.
        transient = module._non_persistent_buffers_set
        attributes += [name for name, _ in module.named_buffers(recurse=False) if name not in transient]
        for name in attributes:
            yield OwnTensor(path + name, module, name, layer, module in split_by_tokens, is_indexed)

        is_list = isinstance(module, nn.ModuleList) and layer is None
        for name, child in module.named_children():
            numbers = _layer_numbers(child) if is_list and not is_stage(child) else set()
            if len(numbers) == 1:
                (number,) = numbers
                yield from visit(child, f"{path}{number - 1}.", number, is_indexed)
            elif name == "module" and is_stage(child):  # as DeepSpeed's engine and torch's wrappers call it
                yield from visit(child, path, layer, is_indexed)
            else:
                is_entry = is_list and len(list(module.children())) == layer_count
                yield from visit(child, f"{path}{name}.", layer, is_indexed or is_entry)

    return visit(root, f"{OWN_PREFIX}wrapper.", None, False)


class _Description(NamedTuple):
    stage: int
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_trained: bool
    is_indexed_by_stage: bool
    is_in_stack: bool

    @classmethod
    def of(cls, own: OwnTensor, stage: int) -> "_Description":
        dtype, is_trained = own.tensor.dtype, own.tensor.requires_grad
        return cls(stage, own.name, own.shape, dtype, is_trained, own.is_indexed_by_stage, own.is_in_stack)


def match_across_ranks(model: nn.Module, mesh: Mesh) -> tuple[list[OwnTensor], list[SharedTensor]]:
    """This rank's own tensors with the copies marked, and those that stages share. All ranks call this."""
    stages = _by_stage(model)
    held = [(turn * mesh.pp + mesh.pp_rank, own) for turn, stage in enumerate(stages) for own in stage]
    described = [_Description.of(own, stage) for stage, own in held]
    by_pipeline_rank: dict[int, list[_Description]] = {}
    for pp_rank, theirs in mesh.world.gather_objects((mesh.pp_rank, described)):
        if differing := set(by_pipeline_rank.setdefault(pp_rank, theirs)) ^ set(theirs):
            raise UsageError(
                f"the ranks of a stage disagree on {min(each.name for each in differing)}; a tensor of your own must "
                "have one shape and dtype on all of them, and be frozen on all or none"
            )
    holders: dict[str, list[_Description]] = {}
    everything = [each for theirs in by_pipeline_rank.values() for each in theirs]
    for each in sorted(everything, key=lambda each: each.stage):
        holders.setdefault(each.name, []).append(each)

    shared = []
    for name, descriptions in holders.items():
        if len(descriptions) > 1:
            _check_shared(descriptions)
            first = descriptions[0]
            tensor = SharedTensor(
                name,
                first.shape,
                first.dtype,
                owner=first.stage % mesh.pp,
                is_trained=all(each.is_trained for each in descriptions),
                is_in_stack=any(each.is_in_stack for each in descriptions),
                held=[own for _, own in held if own.name == name],
            )
            shared.append(tensor)
    for stage, own in held:
        own.is_copy = stage != holders[own.name][0].stage
    return [own for _, own in held], shared


def _check_shared(holders: Sequence[_Description]) -> None:
    name = holders[0].name
    if len({each.stage for each in holders}) < len(holders):
        raise UsageError(f"two tensors of the model would both be saved as {name}; rename one")
    if all(each.is_indexed_by_stage for each in holders):
        raise UsageError(
            f"{name} lies in a list with an entry for each layer of its stage, so its name would depend on the "
            "pipeline's layout; register each entry on its layer, or use an nn.ModuleDict"
        )
    if len({(each.shape, each.dtype) for each in holders}) > 1:
        raise UsageError(
            f"several stages hold {name} and so share it, but its shape or dtype differs between them; "
            "give each another name, or register it on a layer"
        )


def is_marked_as_split(own: OwnTensor) -> bool:
    """Megatron's mark on a parameter that a script has cut over TP itself."""
    return bool(getattr(own.tensor, "tensor_model_parallel", False))

"""The logical tensors of a transformers model that is in memory, with its LoRA adapters applied."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from megatron.checkpointing.hf import configs, names
from megatron.checkpointing.source import DTYPES, EMBEDDING, logical_tensors, some
from megatron.config import ModelConfig, precision_fields
from megatron.errors import UsageError
from megatron.inference import adapters
from megatron.model import GPTModel
from megatron.parallel import Mesh
from megatron.parallel.initialization import UNINITIALIZED
from megatron.parallel.slices import Slice, parameter_layouts

Holding = Callable[[Sequence[nn.Module]], AbstractContextManager[Any]]


class Place(NamedTuple):
    """Where a logical tensor lies in one of transformers' tensors."""

    key: str
    first_row: int
    transposed: bool

    def view(self, stored: Tensor, part: Slice) -> Tensor:
        whole = (stored.t() if self.transposed else stored).narrow(0, self.first_row, part.shape[0])
        return whole.narrow(part.dim, part.span.start, len(part.span))


def places(stored: Mapping[str, names.Stored]) -> dict[str, Place]:
    return {
        part.name: Place(key, sum(before.shape[0] for before in parts[:index]), transposed)
        for key, (parts, transposed) in stored.items()
        for index, part in enumerate(parts)
    }


def transformers_models(module: nn.Module) -> Iterator[Any]:
    """The outermost models of transformers' in `module`, which may be one itself."""
    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from transformers_models(child)


class LiveWeights:
    """Making one checks that our layers can compute the model, and changes nothing."""

    def __init__(self, model: Any) -> None:
        self.family, self.name = model.config.model_type, type(model).__name__
        if self.family not in configs.FAMILIES:
            raise UsageError(
                f"{self.name} (model_type {self.family!r}) is not supported; Lockstep runs "
                f"{', '.join(configs.FAMILIES)}, and layers that an injection_policy describes"
            )
        embedding, head = model.base_model.get_input_embeddings(), getattr(model, "lm_head", None)
        is_tied = head is None or (
            head.weight is embedding.weight and not any(map(adapters.is_adapted, (head, embedding)))
        )
        self.config: ModelConfig = replace(
            configs.to_ours(model.config),
            untie_embeddings_and_output_weights=not is_tied,
            make_vocab_size_divisible_by=1,
        )
        self.dtype, self.device = embedding.weight.dtype, embedding.weight.device
        self.stored = names.stored_tensors(self.family, logical_tensors(self.config))
        self.places = places(self.stored)
        self.modules: dict[str, Any] = {
            key: head if key == names.HEAD else self._find(model, key) for key in self.stored
        }
        self._check([model.base_model, *([head] if head is not None else [])])

    def _find(self, model: Any, key: str) -> Any:
        path = key.removeprefix(names.prefix(self.family)).rpartition(".")[0]
        try:
            return model.base_model.get_submodule(path)
        except AttributeError:
            raise UsageError(f"this {self.name} has no {path}, which its config calls for") from None

    def _check(self, roots: list[nn.Module]) -> None:
        known = set()
        for key, module in self.modules.items():
            tensor: Any = adapters.base_tensor(module, key)
            shape = None if tensor is None else tuple(getattr(tensor, "ds_shape", tensor.shape))
            if shape != self.stored[key].shape:
                raise UsageError(f"{key} has shape {shape}, but the model's config says {self.stored[key].shape}")
            if tensor.is_meta or not tensor.is_floating_point() or tensor.itemsize < 2:
                raise UsageError(f"{key} is {tensor.dtype} on {tensor.device}; load the model whole and unquantized")
            known |= set(map(id, module.parameters() if adapters.is_adapted(module) else [tensor]))
        if extra := {name for root in roots for name, found in root.named_parameters() if id(found) not in known}:
            raise UsageError(f"this {self.name} holds {some(extra)}, which the model of its config has no place for")

    @torch.no_grad()
    def build(
        self,
        mesh: Mesh,
        dtype: torch.dtype,
        device: torch.device,
        holding: Holding = lambda _: nullcontext(),
        layers_at_once: int = 1,
        before_reading: Callable[[], None] = lambda: None,
    ) -> GPTModel:
        """This rank's shard, filled a few layers at a time. `holding` makes those layers' modules readable."""
        if dtype not in DTYPES.values():
            raise UsageError(f"dtype must be torch.float32, torch.bfloat16 or torch.float16, not {dtype!r}")
        with torch.device("meta"):
            gpt = GPTModel(replace(self.config, **precision_fields(dtype)), mesh=mesh, initializer=UNINITIALIZED)
        before_reading()

        def unit(pair: tuple[nn.Parameter, Any]) -> int | str:
            layer, module, _ = pair[1].slices[0].address
            return module if layer is None else layer // layers_at_once

        for _, group in groupby(parameter_layouts(gpt), unit):
            pairs = list(group)
            keys = dict.fromkeys(self.places[part.name].key for _, layout in pairs for part in layout.slices)
            # Popped, so that a model which is being replaced gives up its memory as ours takes it.
            modules = {key: self.modules.pop(key) for key in keys}
            with holding(list(modules.values())):
                stored = {key: adapters.current_tensor(module, key) for key, module in modules.items()}
                for parameter, layout in pairs:
                    values = layout.assemble(self.reader(stored), dtype, device)
                    torch.utils.swap_tensors(parameter, nn.Parameter(values))
        return gpt.eval()

    def reader(self, stored: Mapping[str, Tensor]) -> Callable[[Slice], Tensor]:
        return lambda part: self.places[part.name].view(stored[self.places[part.name].key], part)

    @property
    def embedding_key(self) -> str:
        return self.places[EMBEDDING].key

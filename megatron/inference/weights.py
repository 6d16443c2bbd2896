"""The logical tensors of a transformers model that is in memory, with its LoRA adapters applied."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from megatron.checkpointing.source import DTYPES, EMBEDDING, logical_tensors, some
from megatron.config import ModelConfig, precision_fields
from megatron.errors import UsageError
from megatron.families import FAMILIES, configs, tensors
from megatron.inference import adapters
from megatron.model import GPTModel
from megatron.parallel import Mesh
from megatron.parallel.initialization import UNINITIALIZED
from megatron.parallel.slices import Layout, Reader, Slice, parameter_layouts

# Gives a context in which the weights of these modules can be read, as ZeRO-3 needs.
Gather = Callable[[Sequence[nn.Module]], AbstractContextManager[object]]


def transformers_models(module: nn.Module) -> Iterator[PreTrainedModel]:
    """The outermost models of transformers' in `module`, which may be one itself."""
    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from transformers_models(child)


class LiveWeights:
    """Making one checks that our layers can compute the model, and changes nothing."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.name, model_type = type(model).__name__, model.config.model_type
        if model_type not in FAMILIES:
            raise UsageError(
                f"{self.name} (model_type {model_type!r}) is not supported; Lockstep runs "
                f"{', '.join(FAMILIES)}, and layers that an injection_policy describes"
            )
        self.family = FAMILIES[model_type].as_loaded
        embedding, head = model.base_model.get_input_embeddings(), getattr(model, self.family.head, None)
        self.config: ModelConfig = replace(
            configs.read_config(model.config),
            untie_embeddings_and_output_weights=head is not None and not _are_tied(head, embedding),
            make_vocab_size_divisible_by=1,
        )
        self.dtype, self.device = embedding.weight.dtype, embedding.weight.device
        self.stored = tensors.stored_tensors(
            self.family, logical_tensors(self.config).values(), self.config.kv_channels
        )
        self.places = tensors.places(self.stored)
        self.modules = {key: self._find(model, key) for key in self.stored}
        self._check([model.base_model] if head is None else [model.base_model, head])

    def _find(self, model: PreTrainedModel, key: str) -> nn.Module:
        if key == self.family.head_key:
            return getattr(model, self.family.head)
        path = key.removeprefix(self.family.prefix).rpartition(".")[0]
        try:
            return model.base_model.get_submodule(path)
        except AttributeError:
            raise UsageError(f"this {self.name} has no {path}, which its config calls for") from None

    def _check(self, roots: list[nn.Module]) -> None:
        known: set[int] = set()
        for key, module in self.modules.items():
            tensor = adapters.base_tensor(module, key)
            # ZeRO-3 empties a parameter, and keeps its shape in ds_shape.
            shape = None if tensor is None else tuple(getattr(tensor, "ds_shape", tensor.shape))
            if tensor is None or shape != self.stored[key].shape:
                raise UsageError(f"{key} has shape {shape}, but the model's config says {self.stored[key].shape}")
            if tensor.is_meta or not tensor.is_floating_point() or tensor.itemsize < 2:
                raise UsageError(f"{key} is {tensor.dtype} on {tensor.device}; load the model whole and unquantized")
            known.add(id(tensor))
            if adapters.is_adapted(module):
                known.update(id(parameter) for parameter in module.parameters())
        extra = {name for root in roots for name, found in root.named_parameters() if id(found) not in known}
        if extra:
            raise UsageError(f"this {self.name} holds {some(extra)}, which the model of its config has no place for")

    @torch.no_grad()
    def build(
        self,
        mesh: Mesh,
        dtype: torch.dtype,
        device: torch.device,
        gather: Gather = lambda _: nullcontext(),
        layers_at_once: int = 1,
        before_reading: Callable[[], None] = lambda: None,
    ) -> GPTModel:
        """This rank's shard, filled a few layers at a time. `gather` makes those layers' modules readable."""
        if dtype not in DTYPES.values():
            raise UsageError(f"dtype must be torch.float32, torch.bfloat16 or torch.float16, not {dtype!r}")
        with torch.device("meta"):
            gpt = GPTModel(replace(self.config, **precision_fields(dtype)), mesh=mesh, initializer=UNINITIALIZED)
        before_reading()

        def gathered_with(pair: tuple[nn.Parameter, Layout]) -> int | str:
            _, layout = pair
            layer, module, _ = layout.slices[0].address
            return module if layer is None else layer // layers_at_once

        for _, group in groupby(parameter_layouts(gpt), gathered_with):
            pairs = list(group)
            keys = dict.fromkeys(self.places[part.name].key for _, layout in pairs for part in layout.slices)
            # Popped, so that a model which is being replaced gives up its memory as ours takes it.
            modules = {key: self.modules.pop(key) for key in keys}
            with gather(list(modules.values())):
                stored = {key: adapters.current_tensor(module, key) for key, module in modules.items()}
                for parameter, layout in pairs:
                    values = layout.assemble(self.reader(stored), dtype, device)
                    torch.utils.swap_tensors(parameter, nn.Parameter(values))
        return gpt.eval()

    def reader(self, stored: Mapping[str, Tensor]) -> Reader:
        def read(part: Slice) -> Tensor:
            place = self.places[part.name]
            return place.read(stored[place.key], part)

        return read

    @property
    def embedding_key(self) -> str:
        return self.places[EMBEDDING].key


def _are_tied(head: nn.Module, embedding: nn.Module) -> bool:
    """An adapter on either of them makes the two weights differ."""
    return head.weight is embedding.weight and not adapters.is_adapted(head) and not adapters.is_adapted(embedding)

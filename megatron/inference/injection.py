"""Turns a transformers model, in place, into one that runs on our layers. Its class, head and `generate` stay."""

import inspect
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

from megatron.errors import UsageError
from megatron.families import FAMILIES
from megatron.inference import adapters
from megatron.inference.agreement import one_generation
from megatron.inference.assistants import same_assistant_on_all_ranks
from megatron.inference.body import Body, Head
from megatron.inference.caches import without_static_cache
from megatron.inference.longrope import chunks_as_one_prompt
from megatron.inference.loop_choice import is_unchanged, with_own_loop
from megatron.inference.reuse import generating
from megatron.inference.weights import LiveWeights
from megatron.kernels import backends
from megatron.parallel import Mesh
from megatron.parallel.slices import Slice, parameter_layouts


def inject(
    model: PreTrainedModel,
    mesh: Mesh,
    dtype: torch.dtype | None,
    device: torch.device,
    attention_backend: str = "auto",
    fused_kernels: bool = True,
) -> int:
    """Returns the number of layers that were replaced."""
    base = model.base_model
    if isinstance(getattr(base, "body", None), Body):
        raise UsageError(f"this {type(model).__name__} has been injected already; load it again to change its layout")
    if any(map(adapters.is_adapted, model.modules())):
        raise UsageError("the model has peft adapters, which injection would lose; call merge_and_unload() first")
    weights = LiveWeights(model)
    weights.config = replace(weights.config, attention_backend=attention_backend, fused_kernels=fused_kernels)
    backends.require(attention_backend, device, dtype, weights.config.kv_channels)
    dtype = dtype or weights.dtype
    family = weights.family
    has_head = hasattr(model, family.head)

    def release() -> None:
        for name, _ in list(base.named_children()):
            delattr(base, name)
        if has_head:
            delattr(model, family.head)

    gpt = weights.build(mesh, dtype, device, before_reading=release)
    base.body = Body(gpt, model.config, family.always_causal)
    if not family.rereads_for_longrope:
        base.body.rereads_after = None
    base.forward = partial(_forward, base)
    base.get_input_embeddings = base.body.get_input_embeddings
    base.set_input_embeddings = base.body.set_input_embeddings
    if has_head:
        setattr(model, family.head, Head(gpt))
    model.to(device, dtype).eval()  # any other head
    model.config.dtype = dtype

    hooks = _StateDictHooks(weights, is_base=model is base, has_head=has_head)
    # torch sets an attribute on a hook, which a bound method does not allow.
    model.register_state_dict_post_hook(partial(hooks.save))
    model.register_load_state_dict_pre_hook(partial(hooks.load))
    model.tie_weights, model.resize_token_embeddings = _stay_tied, _refuse_resizing
    if mesh.tp > 1:
        model.save_pretrained = _refuse_saving
    if model.can_generate():
        model.generate = partial(_generate, model)
    return gpt.config.num_layers


def _forward(base: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    if len(args) > 1:  # each family has an order of its own
        _self, _input_ids, *names = inspect.signature(type(base).forward).parameters
        kwargs.update(zip(names, args[1:], strict=False))
    return base.body(*args[:1], **kwargs)


def _generate(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    body = model.base_model.body
    ranks, options = body.gpt.mesh.tp_group, without_static_cache(model, args, kwargs)
    family = FAMILIES.get(model.config.model_type)
    if family is not None and _is_body_and_head(model, family.model_class):
        options = with_own_loop(model, body, getattr(model, family.head), args, options)
    with (
        one_generation(ranks),
        same_assistant_on_all_ranks(ranks, kwargs),
        chunks_as_one_prompt(model, body.gpt.config, args, kwargs),
        generating(),
    ):
        return type(model).generate(model, *args, **options)


def _is_body_and_head(model: PreTrainedModel, class_name: str) -> bool:
    """Whether the model is its family's own language model, with nothing added between the body and the logits."""
    kind, base = type(model), model.base_model
    if kind is not getattr(transformers, class_name) or kind.forward.__module__ != kind.__module__:
        return False
    return getattr(base.forward, "func", None) is _forward and is_unchanged(base, "forward")


def _stay_tied(*_: Any, **__: Any) -> None:
    """Weights that were tied are one parameter of ours."""


def _refuse_resizing(*_: Any, **__: Any) -> None:
    raise UsageError("an injected model's vocabulary is fixed; call resize_token_embeddings before init_inference")


def _refuse_saving(*_: Any, **__: Any) -> None:
    raise UsageError("each tensor-parallel rank holds only a part of this model; save it before init_inference")


class _StateDictHooks:
    """`state_dict` and `load_state_dict` keep transformers' keys. Under TP the first gives this rank's slices."""

    def __init__(self, weights: LiveWeights, is_base: bool, has_head: bool) -> None:
        self.stored, self.places = weights.stored, weights.places
        self.dropped_prefix = weights.family.prefix if is_base else ""  # a base model's keys lack it
        self.head_key = weights.family.head_key
        self.tied_to = weights.embedding_key if has_head and self.head_key not in self.stored else None

    def _ours(self, model: PreTrainedModel) -> dict[str, nn.Parameter]:
        own = set(map(id, model.base_model.body.parameters()))
        return {key: found for key, found in model.named_parameters(remove_duplicate=False) if id(found) in own}

    def _views(self, model: PreTrainedModel) -> dict[str, list[tuple[Slice, Tensor]]]:
        views = defaultdict(list)
        for parameter, layout in parameter_layouts(model):
            for part, view in layout.views(parameter.detach()):
                views[self.places[part.name].key].append((part, view))
        return views

    def save(self, model: PreTrainedModel, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        for key in self._ours(model):
            del state[prefix + key]
        for key, views in self._views(model).items():
            name = prefix + key.removeprefix(self.dropped_prefix)
            state[name] = self.stored[key].join({part.name: view for part, view in views})
        if self.tied_to and prefix + self.tied_to in state:
            state[prefix + self.head_key] = state[prefix + self.tied_to]

    def load(
        self,
        model: PreTrainedModel,
        state: dict[str, Tensor],
        prefix: str,
        _metadata: object,
        _strict: bool,
        missing: list[str],
        _unexpected: list[str],
        errors: list[str],
    ) -> None:
        if self.tied_to and prefix + self.head_key in state:
            state.setdefault(prefix + self.tied_to, state.pop(prefix + self.head_key))
        views = self._views(model)
        for key, expected in self.stored.items():
            name, shape = prefix + key.removeprefix(self.dropped_prefix), expected.shape
            stored = state.pop(name, None)
            if stored is None:
                missing.append(name)
            elif stored.shape != shape:
                errors.append(f"{name} has shape {list(stored.shape)}; the whole tensor has {list(shape)}")
            else:
                for part, view in views[key]:
                    view.copy_(self.places[part.name].read(stored.detach(), part))
        state |= {prefix + key: parameter for key, parameter in self._ours(model).items()}

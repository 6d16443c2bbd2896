"""Replaces layers of a user's own class by ours."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from megatron.config import precision_fields
from megatron.errors import UsageError
from megatron.execution.cache import past_length
from megatron.inference.agreement import require_same
from megatron.inference.caches import HeadsFirst, tokens_first
from megatron.inference.masks import read_their_mask
from megatron.inference.policy import Description, describe
from megatron.model import ParallelTransformerLayer
from megatron.model.mlp import ParallelMLP
from megatron.parallel import Mesh
from megatron.parallel.initialization import UNINITIALIZED
from megatron.parallel.slices import Slice, SlicedModule


def replace_layers(
    model: nn.Module, policies: Mapping[nn.Module, type], mesh: Mesh, dtype: torch.dtype | None, device: torch.device
) -> tuple[nn.Module, list["InjectedLayer"]]:
    """The model, and the new layers. A layer that is listed several times becomes one layer listed as often."""
    made = {module: InjectedLayer(module, policy, mesh) for module, policy in policies.items()}
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if path and module in made:
            model.set_submodule(path, made[module])
    model = made.get(model, model).to(device, dtype).eval()
    for layer in made.values():
        if mesh.tp > 1:
            layer.original.cpu()
        layer.refresh(device)
    return model, list(made.values())


class InjectedLayer(nn.Module):
    """It keeps the original's parameters under their names, and follows the changes to them that torch can see."""

    original: nn.Module

    def __init__(self, original: nn.Module, policy: type, mesh: Mesh) -> None:
        super().__init__()
        vars(self).update({name: value for name, value in vars(original).items() if not name.startswith("_")})
        vars(self).pop("forward", None)
        vars(self)["original"] = original  # not as a submodule, which would add to the names
        for name, child in original.named_children():
            self.add_module(name, child)
        # The same tables, so that a parameter which is assigned to either module is the other's too.
        self._parameters, self._buffers = original._parameters, original._buffers
        self._non_persistent_buffers_set = original._non_persistent_buffers_set
        self._policy, self._mesh = policy, mesh
        self._built_from: tuple[object, ...] = ()  # the device, and each weight's address and version
        description = describe(policy, original)
        weight = description.tensors["layers.0.mlp.down.weight"]
        token = torch.randn(1, 1, description.config.hidden_size, generator=torch.Generator(), device="cpu").to(weight)
        self._gelu, result = _probe(original, token)
        self.returns_pair = not isinstance(result, Tensor)
        # Every refusal comes before the model is changed.
        self._build(description, torch.device("meta"), mesh)
        self._compare(description, token, result[0] if isinstance(result, tuple | list) and result else result)
        # A tensor that was made in inference mode does not count its versions.
        self.register_load_state_dict_post_hook(_forget_weights)

    @torch.no_grad()
    def _compare(self, description: Description, token: Tensor, theirs: object) -> None:
        if not isinstance(theirs, Tensor) or theirs.shape != token.shape:
            return
        ours, _ = self._build(description, token.device, Mesh.single())(token)
        gap = (ours - theirs).abs().max()
        tolerance = max(1e-3, 8 * torch.finfo(token.dtype).eps)
        if gap > tolerance * theirs.abs().max():
            warnings.warn(
                f"the layer that {self._policy.__name__} describes differs from {type(self.original).__name__}.forward "
                f"by {gap:.2g} on one token; check mlp_act_func_type, the order of the norms and linear_layer",
                stacklevel=2,
            )

    def refresh(self, device: torch.device) -> None:
        tensors = [*self.original.parameters(), *self.original.buffers()]
        versions = [(tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version) for tensor in tensors]
        if (device, versions) != self._built_from:
            self.injected = self._build(describe(self._policy, self.original), device, self._mesh)
            self._built_from = device, versions

    def _build(self, description: Description, device: torch.device, mesh: Mesh) -> ParallelTransformerLayer:
        tensors = dict(description.tensors)
        dtype = tensors["layers.0.mlp.down.weight"].dtype
        with torch.device("meta"):
            layer = ParallelTransformerLayer(
                replace(description.config, **precision_fields(dtype)), mesh=mesh, initializer=UNINITIALIZED
            )
        gelu = partial(F.gelu, approximate=self._gelu)
        activations: dict[str, Callable[[Tensor], Tensor]] = {
            "GELU": gelu,
            "ReLU": F.relu,
            "GATED_GELU": partial(_gated, gelu),
        }
        assert isinstance(layer.mlp, ParallelMLP)
        layer.mlp.activation = activations.get(description.activation, layer.mlp.activation)

        def read(part: Slice) -> Tensor:
            whole = tensors.pop(part.name, None)
            if whole is None and part.name.endswith(".bias"):
                whole = torch.zeros(part.shape, dtype=dtype, device=device)
            if whole is None or whole.shape != part.shape:
                name, shape = part.name.removeprefix("layers.0."), None if whole is None else list(whole.shape)
                raise UsageError(f"{self._policy.__name__} gives {shape} for {name}, which needs {list(part.shape)}")
            return whole.narrow(part.dim, part.span.start, len(part.span))

        for module in layer.modules():
            if not isinstance(module, SlicedModule):
                continue
            for name, layout in module.layouts.items():
                parts = [read(part).to(device, dtype) for part in layout.slices]
                delattr(module, name)
                # A buffer, so that the model lists each weight once. A whole weight shares the original's memory.
                module.register_buffer(name, torch.cat(parts) if len(parts) > 1 else parts[0], persistent=False)
        if tensors:
            raise UsageError(f"{self._policy.__name__} gives a bias for RMSNorm, which has none")
        return layer.eval()

    @torch.no_grad()
    def forward(
        self,
        input: Tensor | tuple[Tensor, ...] | None = None,
        input_mask: Tensor | None = None,
        *,
        layer_past: Sequence[Tensor] | None = None,
        get_present: bool = False,
        **others: Any,
    ) -> Tensor | tuple[Tensor, HeadsFirst | None]:
        """[b, s, h] to the same and, with `get_present`, the keys and values as [b, heads, tokens, d]."""
        hidden = _given(others, input, "x", "hidden_states")
        hidden = hidden[0] if isinstance(hidden, tuple) else hidden  # the pair that the layer before returned
        given_mask = _given(others, input_mask, "attention_mask", "attn_mask", "mask")
        layer_past = _given(others, layer_past, "past_key_value")
        get_present = any([get_present, others.pop("get_key_value", None), others.pop("use_cache", None)])
        if refused := [name for name, value in others.items() if value is not None and value is not False]:
            raise UsageError(f"{refused[0]} is not supported by an injected layer; leave it out")
        config = self.injected.config
        if not isinstance(hidden, Tensor) or hidden.dim() != 3 or hidden.size(2) != config.hidden_size:
            raise UsageError(
                f"an injected layer takes [b, s, {config.hidden_size}], not {getattr(hidden, 'shape', None)}"
            )
        require_same(self._mesh.tp_group, hidden, given_mask)
        self.refresh(hidden.device)

        past = None if layer_past is None or not len(layer_past) else tokens_first(layer_past)
        # A mask with one row for all queries only says which keys are padding.
        one_row = given_mask is not None and given_mask.dim() == 4 and given_mask.size(2) == 1
        mask = read_their_mask(
            given_mask, config, len(hidden), past_length(past), hidden.size(1), hidden.device, one_row
        )
        states = hidden.transpose(0, 1).to(self.injected.self_attention.dense.weight.dtype)
        output, present = self.injected(states, mask, layer_past=past, get_present=get_present)
        output = output.transpose(0, 1).to(hidden.dtype).contiguous()
        if get_present:
            return output, HeadsFirst.of(present)
        return (output, None) if self.returns_pair else output


def _forget_weights(layer: InjectedLayer, incompatible_keys: object) -> None:
    layer._built_from = ()


def _given(others: dict[str, Any], value: Any, *synonyms: str) -> Any:
    """The first value that is not None, of an argument and its other names, which are taken out of `others`."""
    values = [value, *(others.pop(name, None) for name in synonyms)]
    return next((each for each in values if each is not None), None)


def _gated(activation: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
    gate, up = features.chunk(2, dim=-1)
    return activation(gate) * up


def _probe(layer: nn.Module, token: Tensor) -> tuple[str, object]:
    """What no policy says: the layer's form of GELU, and what it returns. One call of it shows both.

    A layer that only holds weights, or needs more arguments, gets its `nn.GELU`'s form or else DeepSpeed's defaults.
    """
    forms = ["tanh", *(module.approximate for module in layer.modules() if isinstance(module, nn.GELU))]

    class RecordGelu(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function is F.gelu:
                forms.append((kwargs or {}).get("approximate", "none"))
            return function(*args, **(kwargs or {}))

    result = None
    with suppress(Exception), torch.no_grad(), RecordGelu():
        result = layer.eval().forward(token.clone())
    return forms[-1], result

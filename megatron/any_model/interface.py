"""The attention function and the mask function that are registered with transformers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function, sliding_window_causal_mask_function

from megatron.errors import UsageError

IMPLEMENTATION = "lockstep"

# Queries, keys and values as [this rank's tokens, b, heads, d], then the window, the scale and the dropout probability.
Attend = Callable[[Tensor, Tensor, Tensor, int | None, float | None, float], Tensor]

_current: ContextVar[Attend] = ContextVar("attend")
# These do not change the result. The window is the mask's, as in transformers' eager attention.
_HARMLESS = {"position_ids", "use_cache", "return_dict", "sliding_window", "deterministic", "logits_to_keep"}
_NAMES = {"softcap": "a soft cap on its scores", "s_aux": "sinks", "sinks": "sinks", "position_bias": "a position bias"}


@dataclass(frozen=True)
class LayerMask:
    """What the layers get as their mask. A recomputed layer gets the same one, and so finds its own call again."""

    attend: Attend
    window: int | None
    is_causal: bool


@contextmanager
def attending_with(attend: Attend) -> Iterator[None]:
    """The masks that a model makes meanwhile lead its attention to `attend`."""
    token = _current.set(attend)
    try:
        yield
    finally:
        _current.reset(token)


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(IMPLEMENTATION, _mask)


def _mask(*, mask_function: Callable[..., Any], local_size: int | None = None, **_: Any) -> LayerMask:
    attend = _current.get(None)
    if attend is None:
        raise UsageError(
            "only the model that init_sequence_parallel returned can be called, not a part of it or another model "
            "that shares its config object"
        )
    expected = causal_mask_function if local_size is None else sliding_window_causal_mask_function(local_size)
    # Some models make masks that no layer uses, so it is attention that refuses one.
    return LayerMask(attend, local_size, is_causal=_recipe(mask_function) == _recipe(expected))


def _recipe(value: Any) -> Any:
    """transformers composes a mask from closures. Two with the same code and the same contents are the same mask."""
    if isinstance(value, tuple):
        return [_recipe(item) for item in value]
    if hasattr(value, "__code__"):
        return value.__code__, [_recipe(cell.cell_contents) for cell in value.__closure__ or ()]
    return value if isinstance(value, int) else id(value)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """From [b, heads, s, d] to [b, s, heads, d]."""
    name = type(module).__name__
    for option, setting in options.items():
        if option not in _HARMLESS and setting is not None and setting is not False:
            raise UsageError(f"{name} asks attention for {_NAMES.get(option, 'an unknown option')} ({option})")
    if not isinstance(attention_mask, LayerMask):
        raise UsageError(f"{name} gives attention a mask of its own making, or none")
    if not attention_mask.is_causal or is_causal is False:
        raise UsageError(f"{name} asks attention for a bidirectional, chunked or custom mask")
    if value.size(3) != query.size(3):
        raise UsageError(f"{name} has value heads of size {value.size(3)} but query heads of size {query.size(3)}")
    if key.size(2) != query.size(2):
        raise UsageError(f"{name} attends to keys that are not its tokens'")
    query, key, value = (tensor.permute(2, 0, 1, 3) for tensor in (query, key, value))
    output = attention_mask.attend(query, key, value, attention_mask.window, scaling, dropout)
    return output.transpose(0, 1).contiguous(), None

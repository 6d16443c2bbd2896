"""Runs each kernel on this machine beside a few lines of float64 attention."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.errors import UsageError
from megatron.kernels import Mask, attention, backends, tiles
from megatron.kernels.decoding import decode_attention

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_BATCH, _HEADS, _KEY_VALUE_HEADS, _SIZE, _WINDOW = 2, 4, 2, 64, 40


class Check(NamedTuple):
    case: str
    run: Callable[[], float]  # the largest error as a share of what is allowed; NaN fails like anything above 1


def attention_checks(name: str, device: torch.device) -> Iterator[Check]:
    """The output and the three gradients, in the cases that this back end serves with no help from another."""
    length = 256 if device.type == "cuda" else 72  # cuDNN is given multiples of 256; Triton's interpreter is slow
    at = torch.arange(length, device=device)
    ids = torch.stack([(at >= 5).long(), at // (length // 2 - 3) + 1])
    causal = (at <= at[:, None])[None, None]
    documents = causal & (ids[:, None, :, None] == ids[:, None, None]) & (ids[:, None, None] != 0)
    masks = {
        "causal": (Mask(), causal),
        "documents and padding": (Mask(query_segments=ids, key_segments=ids), documents),
        "window": (Mask(window=_WINDOW), causal & (at > at[:, None] - _WINDOW)),
    }
    for dtype, (label, (mask, visible)) in product(_DTYPES, masks.items()):
        tensors = _random(device, dtype, *[(length, _BATCH, h, _SIZE) for h in (_HEADS, _KEY_VALUE_HEADS) * 2])
        if _serves(name, tensors[0], tensors[1], mask):
            yield Check(f"{_name(dtype)}, {label}", partial(_attention_error, name, mask, visible, tensors))


def decode_checks(name: str, device: torch.device) -> Iterator[Check]:
    """The output and the cache after one step with rotary, grouped heads and padding."""
    for dtype, window in product(_DTYPES, (None, _WINDOW)):
        yield Check(_name(dtype) + ", window" * bool(window), partial(_decode_error, name, device, dtype, window))


def _serves(name: str, query: Tensor, key: Tensor, mask: Mask) -> bool:
    try:
        backends.require(name, query.device, query.dtype, _SIZE)
    except UsageError:
        return False
    if whole := backends.choose_whole(query, key, mask, name):
        return whole.name == name
    planned = tiles.plan(mask, _BATCH, len(query), len(key), query.device).tiles
    return all(backends.choose(query, tile, False, name).name == name for tile in planned)


def _attention_error(name: str, mask: Mask, visible: Tensor, tensors: list[Tensor]) -> float:
    def results(function: Callable[..., Tensor], dtype: torch.dtype) -> list[Tensor]:
        query, key, grad, value = (tensor.to(dtype, copy=True).requires_grad_() for tensor in tensors)
        output = function(query, key, value)
        return [output.detach(), *torch.autograd.grad(output, (query, key, value), grad)]

    plain, dtype = partial(_plain, visible=visible), tensors[0].dtype
    ours = results(partial(attention, mask=mask, backend=name), dtype)
    return _share_of_allowed(ours, results(plain, dtype), results(plain, torch.float64))


def _decode_error(name: str, device: torch.device, dtype: torch.dtype, window: int | None) -> float:
    held, new = 299, (_BATCH, _KEY_VALUE_HEADS, _SIZE)
    tensors = _random(device, dtype, (_BATCH, _HEADS, _SIZE), new, new, *[(held + 1, *new)] * 2)
    (angles,) = _random(device, torch.float32, (_BATCH, _SIZE // 2))
    at = torch.arange(held + 1, device=device)
    real = torch.stack([at >= 0, at >= 70])

    def plain(kind: torch.dtype) -> list[Tensor]:
        query, key, value, keys, values = (tensor.to(kind, copy=True) for tensor in tensors)
        cos, sin = (table[:, None].to(kind) for table in (angles.cos(), angles.sin()))
        halves = (heads.chunk(2, 2) for heads in (query, key))
        query, keys[held] = (torch.cat([x * cos - y * sin, y * cos + x * sin], 2) for x, y in halves)
        values[held] = value
        seen = real & (at > held - (window or len(at)))
        return [_plain(query[None], keys, values, seen[:, None, None])[0], keys, values]

    query, key, value, keys, values = (tensor.clone() for tensor in tensors)
    rotation = angles.cos(), angles.sin()
    output = decode_attention(
        query, key, value, keys, values, held, rotation=rotation, visible=real, window=window, backend=name
    )
    return _share_of_allowed([output, keys, values], plain(dtype), plain(torch.float64))


def _plain(query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
    key, value = (tensor.repeat_interleave(_HEADS // _KEY_VALUE_HEADS, 2) for tensor in (key, value))
    scores = torch.einsum("qbhd,kbhd->bhqk", query, key) * _SIZE**-0.5
    weights = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(3) * visible
    return torch.einsum("bhqk,kbhd->qbhd", weights, value)


def _share_of_allowed(ours: Sequence[Tensor], plain: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """fp32 may err by 1e-5 of the largest value, and half precision by twice what plain torch does in it."""
    shares = []
    for mine, theirs, right in zip(ours, plain, exact, strict=True):
        allowed = 1e-5 * right.abs().max()
        if theirs.dtype != torch.float32:
            allowed = allowed.maximum(2 * (theirs - right).abs().max())
        shares.append((mine - right).abs().max() / allowed)
    return torch.stack(shares).max().item()


def _random(device: torch.device, dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, device="cpu").to(device, dtype) for shape in shapes]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

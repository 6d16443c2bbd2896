"""Runs each kernel on this machine beside a few lines of float64."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.errors import UsageError
from megatron.kernels import Mask, attention, backends, cpp_elementwise, elementwise, fused, loss, tiles
from megatron.kernels.decoding import decode_attention
from megatron.kernels.grouped import Groups, grouped_linear
from megatron.kernels.routes import Routes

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
        query, key = (length, _BATCH, _HEADS, _SIZE), (length, _BATCH, _KEY_VALUE_HEADS, _SIZE)
        tensors = _random(device, dtype, query, key, query, key)  # the last two are the output's gradient and the value
        if _serves(name, tensors[0], tensors[1], mask):
            yield Check(f"{_name(dtype)}, {label}", partial(_attention_error, name, mask, visible, tensors))


def decode_checks(name: str, device: torch.device) -> Iterator[Check]:
    """The output and the cache after one step with rotary, grouped heads and padding."""
    for dtype, window in product(_DTYPES, (None, _WINDOW)):
        case = f"{_name(dtype)}, window" if window else _name(dtype)
        yield Check(case, partial(_decode_error, name, device, dtype, window))


def fused_checks(name: str, device: torch.device) -> Iterator[Check]:
    """The outputs and all gradients of one of `FUSED`, at sizes that are not powers of two."""
    serves = cpp_elementwise.serves if fused.unavailable(device) else fused.serves
    for dtype in _DTYPES:
        if serves(torch.empty(1, device=device, dtype=dtype)):
            for label, case in FUSED[name](device, dtype).items():
                yield Check(f"{_name(dtype)}, {label}", partial(fused_error, case))


def expert_checks(name: str, device: torch.device) -> Iterator[Check]:
    """The outputs and all gradients of one of `EXPERTS`, with groups that are empty or of an odd size."""
    for dtype in _DTYPES:
        yield Check(_name(dtype), partial(fused_error, EXPERTS[name](device, dtype)))


class FusedCase(NamedTuple):
    """Two functions from the same inputs to the same outputs."""

    ours: Callable[..., Sequence[Tensor]]
    plain: Callable[..., Sequence[Tensor]]
    inputs: Sequence[Tensor]


def fused_error(case: FusedCase) -> float:
    dtype = case.inputs[0].dtype

    def results(function: Callable[..., Sequence[Tensor]], kind: torch.dtype) -> list[Tensor]:
        inputs = [tensor.detach().to(kind).requires_grad_() for tensor in case.inputs]
        outputs = function(*inputs)
        grads = _random(inputs[0].device, dtype, *(output.shape for output in outputs))
        return [*(output.detach() for output in outputs), *torch.autograd.grad(outputs, inputs, grads)]

    return _share_of_allowed(results(case.ours, dtype), results(case.plain, dtype), results(case.plain, torch.float64))


def _norm_cases(device: torch.device, dtype: torch.dtype) -> dict[str, FusedCase]:
    width, epsilon = 1200 if device.type == "cuda" else 72, 1e-5  # Triton's interpreter is slow
    inputs = _random(device, dtype, (9, _BATCH, width), (9, _BATCH, width), (width,), (width,))

    def ours(hidden: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None = None) -> Sequence[Tensor]:
        stream, normed = elementwise.add_and_normalize(hidden, update, weight, bias, epsilon)
        return stream, normed, elementwise.normalize(update, weight, bias, epsilon)

    def plain(hidden: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None = None) -> Sequence[Tensor]:
        norm = F.rms_norm if bias is None else partial(F.layer_norm, bias=bias)
        return hidden + update, *(norm(rows, [width], weight, eps=epsilon) for rows in (hidden + update, update))

    return {"RMSNorm": FusedCase(ours, plain, inputs[:3]), "LayerNorm": FusedCase(ours, plain, inputs)}


def _rotary_cases(device: torch.device, dtype: torch.dtype) -> dict[str, FusedCase]:
    def case(batch: int, half: int) -> FusedCase:
        (angles,) = _random(device, torch.float32, (5, batch, 1, half))
        cos, sin = angles.cos(), angles.sin()

        def turn(heads: Tensor) -> Tensor:
            x, y, still = heads.split([half, half, _SIZE - 2 * half], 3)
            own_cos, own_sin = cos.to(heads.dtype), sin.to(heads.dtype)
            return torch.cat([x * own_cos - y * own_sin, y * own_cos + x * own_sin, still], 3)

        def ours(product: Tensor) -> Sequence[Tensor]:
            return elementwise.rotate_both(product[:, :, :9], product[:, :, 9:12], cos, sin)

        def plain(product: Tensor) -> Sequence[Tensor]:
            return turn(product[:, :, :9]), turn(product[:, :, 9:12])

        return FusedCase(ours, plain, _random(device, dtype, (5, _BATCH, 15, _SIZE)))

    return {"all channels": case(1, _SIZE // 2), "some channels, and positions for each row": case(_BATCH, 10)}


def _swiglu_cases(device: torch.device, dtype: torch.dtype) -> dict[str, FusedCase]:
    width = 1200

    def plain(features: Tensor) -> Sequence[Tensor]:
        return [F.silu(features[..., :width]) * features[..., width:]]

    inputs = _random(device, dtype, (9, _BATCH, 2 * width))
    return {"gate and up": FusedCase(lambda features: [elementwise.swiglu(features)], plain, inputs)}


def _loss_cases(device: torch.device, dtype: torch.dtype) -> dict[str, FusedCase]:
    tokens, words, rows = 200 if device.type == "cuda" else 6, 4999, 5120
    labels = torch.arange(tokens, device=device) * 997 % words
    labels[::5] = loss.IGNORED

    def ours(hidden: Tensor, weight: Tensor) -> Sequence[Tensor]:
        # Several chunks, so that the weight's gradient is added up inside a product.
        vocabulary = loss.Vocabulary(range(words))
        return [loss.token_losses(hidden, weight, labels, vocabulary, chunk_tokens=tokens // 2)]

    def plain(hidden: Tensor, weight: Tensor) -> Sequence[Tensor]:
        logits = (hidden @ weight[:words].T).to(torch.promote_types(hidden.dtype, torch.float32))
        return [F.cross_entropy(logits, labels, reduction="none", ignore_index=loss.IGNORED)]

    inputs = _random(device, dtype, (tokens, 16), (rows, 16))
    return {"padding and ignored labels": FusedCase(ours, plain, inputs)}


FUSED = {"norm": _norm_cases, "rotary": _rotary_cases, "swiglu": _swiglu_cases, "loss": _loss_cases}


def _grouped_case(device: torch.device, dtype: torch.dtype) -> FusedCase:
    lengths, inputs, outputs = [0, 131, 1, 0, 7, 64, 0], 72, 136

    def ours(rows: Tensor, weight: Tensor) -> Sequence[Tensor]:
        return [grouped_linear(rows, weight, None, Groups.of_lengths(lengths, device))]

    def plain(rows: Tensor, weight: Tensor) -> Sequence[Tensor]:
        return [torch.cat([F.linear(own, matrix) for own, matrix in zip(rows.split(lengths), weight, strict=True)])]

    return FusedCase(ours, plain, _random(device, dtype, (sum(lengths), inputs), (len(lengths), outputs, inputs)))


def _routes_case(device: torch.device, dtype: torch.dtype) -> FusedCase:
    count, topk, width = 37, 3, 72
    experts = torch.arange(count * topk, device=device).view(count, topk) * 2 % 10  # the odd ones get no token
    (factors,) = _random(device, dtype, (10, width))  # each expert multiplies by its own

    def ours(tokens: Tensor, weights: Tensor) -> Sequence[Tensor]:
        routes = Routes(experts, len(factors))
        by_row = factors[routes.groups.members(count * topk)]
        return [routes.combine(routes.dispatch(tokens) * by_row, weights)]

    def plain(tokens: Tensor, weights: Tensor) -> Sequence[Tensor]:
        return [(tokens[:, None] * factors[experts] * weights[:, :, None]).sum(1)]

    return FusedCase(ours, plain, _random(device, dtype, (count, width), (count, topk)))


EXPERTS = {"products": _grouped_case, "routes": _routes_case}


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
    cache = (held + 1, *new)
    tensors = _random(device, dtype, (_BATCH, _HEADS, _SIZE), new, new, cache, cache)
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
    shares, is_half = [], any(tensor.dtype != torch.float32 for tensor in plain)
    for mine, theirs, right in zip(ours, plain, exact, strict=True):
        allowed = 1e-5 * right.abs().max()
        if is_half:
            allowed = allowed.maximum(2 * (theirs - right).abs().max())
        shares.append((mine - right).abs().max() / allowed)
    return torch.stack(shares).max().item()


def _random(device: torch.device, dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, device="cpu").to(device, dtype) for shape in shapes]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

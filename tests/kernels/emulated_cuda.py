"""torch's private CUDA attention operators in float64, with the habits and demands that their sources show.

This checks what we pass and what we make of the results. It cannot show that the real kernels behave like this.
"""

from collections import Counter
from contextlib import contextmanager
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from megatron.kernels import backends
from megatron.kernels.backends import cuda, efficient, varlen


@contextmanager
def on_an_ampere(flash_takes_fp32):
    """Counts the operators' calls. In fp32 a result can be held to 1e-5, which the real flash kernel never allows."""
    with pytest.MonkeyPatch.context() as patch, _Operators() as operators:
        for module in (cuda, efficient, varlen):
            patch.setattr(module, "needs_gpu", lambda device, generation: "too old" if generation > 8 else None)
        if flash_takes_fp32:
            patch.setattr(cuda, "_DTYPES", (torch.float32,))
        # With no CPU kernel and no reference left, whatever is not fused fails.
        patch.setattr(backends, "BACKENDS", backends.BACKENDS[:3])
        patch.setattr(backends.Cpp, "supports", lambda *arguments: False)
        yield operators.calls


class _Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        if name not in OPERATORS:
            return function(*args, **kwargs)
        self.calls[name] += 1
        schema = function._schema.arguments
        given = {argument.name: argument.default_value for argument in schema}
        given |= {argument.name: value for argument, value in zip(schema, args, strict=False)} | kwargs
        call = SimpleNamespace(**given)
        for tensor in (call.query, call.key, call.value):
            assert tensor.size(-1) % 8 == 0
            _require_aligned(tensor)
        return OPERATORS[name](call)


def _require_aligned(tensor):
    assert tensor.stride(-1) == 1
    assert not any(n * tensor.element_size() % 16 for n in (tensor.storage_offset(), *tensor.stride()[:-1]))


def _attend(call, q, k, v, bias, state, backward=None):
    """Over [..., heads, s, d]. `backward` is the gradient, the output and the logsumexp."""
    dtype, group = q.dtype, q.size(-3) // k.size(-3)
    q, k, v = q.double(), k.double().repeat_interleave(group, -3), v.double().repeat_interleave(group, -3)
    scores = q @ k.mT * call.scale + bias
    generator = torch.Generator().manual_seed(int(state) if call.dropout_p else 0)
    kept = (torch.rand(scores.shape, generator=generator, device="cpu") >= call.dropout_p) / (1 - call.dropout_p)
    kept = kept.to(scores)
    if backward is None:
        lse = scores.logsumexp(-1).nan_to_num(neginf=0)
        return (((scores - lse[..., None]).exp() * kept) @ v).to(dtype), lse.float()
    grad, output, lse = (tensor.double() for tensor in backward)
    weights = (scores - lse[..., None]).exp()
    grad_scores = weights * (grad @ v.mT * kept - (grad * output).sum(-1, keepdim=True)) * call.scale
    shared = [part.unflatten(-3, (-1, group)).sum(-3) for part in (grad_scores.mT @ q, (weights * kept).mT @ grad)]
    return tuple(part.to(dtype) for part in (grad_scores @ k, *shared))


def _band(queries, keys, offset, left, right):
    """A bias under which query i sees the keys from `left` before key i + offset to `right` after it."""
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - offset
    return ((ahead >= -left) & (ahead <= right)).double().log()


def _new_state():
    return torch.randint(2**31, ())


def _documents(call, state, *backward):
    assert call.cum_seq_q.dtype == call.cum_seq_k.dtype == torch.int32
    assert (call.cum_seq_q[-1], call.cum_seq_k[-1]) == (len(call.query), len(call.key))
    assert call.max_q > 1, "the kernel would regroup the heads"
    sides = call.window_size_left, 0 if call.is_causal else call.window_size_right
    left, right = (side if 0 <= side < call.max_k else torch.inf for side in sides)
    if left < torch.inf:
        right = min(right, call.max_k)
    parts = []
    for spans in zip(pairwise(call.cum_seq_q.tolist()), pairwise(call.cum_seq_k.tolist()), strict=True):
        rows, columns = (slice(*span) for span in spans)
        q, k, v = (t.transpose(0, 1) for t in (call.query[rows], call.key[columns], call.value[columns]))
        queries, keys = q.size(1), k.size(1)
        assert 0 < queries <= call.max_q and 0 < keys <= call.max_k
        bias = _band(queries, keys, keys - queries, left, right)
        assert (bias == 0).any(1).all(), "the kernel gives +inf as the logsumexp of a row that sees nothing"
        parts.append(_attend(call, q, k, v, bias, state, [t[rows].transpose(0, 1) for t in backward] or None))
    return [torch.cat(part, 1).transpose(0, 1).contiguous() for part in zip(*parts, strict=True)]


def _varlen(call):
    output, lse = _documents(call, state := _new_state())
    return output, lse.T.contiguous(), state, state.clone(), torch.empty(0)


def _varlen_backward(call):
    assert call.logsumexp.is_contiguous()
    return tuple(_documents(call, call.rng_state, call.grad_out, call.out, call.logsumexp.T))


def _tile(call, state, backward=None):
    queries, keys = call.query.size(2), call.key.size(2)
    assert queries == keys or not call.is_causal, "the kernels disagree on where the diagonal of a rectangle starts"
    bias = _band(queries, keys, 0, torch.inf, 0 if call.is_causal else torch.inf)
    if getattr(call, "attn_bias", None) is not None:
        assert (call.attn_bias.shape, call.attn_bias.dtype) == ((*call.query.shape[:3], keys), call.query.dtype)
        _require_aligned(call.attn_bias)
        bias = bias + call.attn_bias
    return _attend(call, call.query, call.key, call.value, bias, state, backward)


def _flash(call):
    output, lse = _tile(call, state := _new_state())
    return output, lse, None, None, call.query.size(2), call.key.size(2), state, state.clone(), torch.empty(0)


def _flash_backward(call):
    return _tile(call, call.philox_seed, (call.grad_out, call.out, call.logsumexp))


def _efficient(call):
    assert call.query.size(1) == call.key.size(1)
    output, lse = _tile(call, state := _new_state())
    return output, F.pad(lse, (0, -lse.size(2) % 32), value=torch.inf), state, state.clone()


def _efficient_backward(call):
    assert call.out.transpose(1, 2).is_contiguous()
    assert call.logsumexp.is_contiguous() and call.logsumexp.size(2) % 32 == 0
    return *_tile(call, call.philox_seed, (call.grad_out_, call.out, call.logsumexp[..., : call.out.size(2)])), None


VARLEN = {"_flash_attention_forward": _varlen, "_flash_attention_backward": _varlen_backward}
FLASH = {"_scaled_dot_product_flash_attention": _flash, "_scaled_dot_product_flash_attention_backward": _flash_backward}
EFFICIENT = {
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}
OPERATORS = VARLEN | FLASH | EFFICIENT

"""Attention in Triton: a forward kernel, and one backward kernel for the queries and one for the keys and values.

A program owns a block of tokens and walks over the other side in steps: first where every pair is visible, with no
mask at all, then along the edges. `walks.py` says where both lie. Scores are in base 2.

A `View` is a [s, b, heads, d] tensor with its first three strides, and a `Head` is one head with its token stride.
"""

from typing import TypeAlias

import triton
import triton.language as tl

View: TypeAlias = tl.tuple
Head: TypeAlias = tl.tuple
Number: TypeAlias = tl.tensor

_LOG2_E = tl.constexpr(1.4426950408889634)
_HIDDEN = tl.constexpr(float("-inf"))
# Triton would otherwise compile again whenever one of these is 1 or a multiple of 16.
_VARYING = ["queries", "keys", "heads", "group", "nearest", "farthest", "seed", "salt", "threshold"]


@triton.jit
def _place(tokens: Number, heads: Number, BLOCK: tl.constexpr, LAST_FIRST: tl.constexpr) -> tl.tuple:
    """This program's block, row of the batch and head. Under causality the longest walks should start first."""
    blocks = (tokens + BLOCK - 1) // BLOCK
    block, rest = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    if LAST_FIRST:
        block = blocks - 1 - block
    row = (rest // heads).to(tl.int64)
    return block * BLOCK, row, (rest % heads).to(tl.int64), (row * blocks + block) * 4


@triton.jit
def _head(view: View, row: Number, head: Number) -> Head:
    return view[0] + row * view[2] + head * view[3], view[1]


@triton.jit
def _addresses(head: Head, start: Number, COUNT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    within = tl.arange(0, COUNT).to(tl.int64)[:, None] * head[1] + tl.arange(0, WIDTH)[None, :]
    return head[0] + tl.cast(start, tl.int64) * head[1] + within


@triton.jit
def _load(
    head: Head, start: Number, stop: Number, size: Number, COUNT: tl.constexpr, WIDTH: tl.constexpr, EDGE: tl.constexpr
) -> tl.tensor:
    inside = tl.arange(0, WIDTH)[None, :] < size
    if EDGE:
        inside = inside & (tl.arange(0, COUNT)[:, None] < stop - start)
    return tl.load(_addresses(head, start, COUNT, WIDTH), inside, 0.0)


@triton.jit
def _store(head: Head, start: Number, stop: Number, size: Number, block: tl.tensor) -> None:
    inside = (tl.arange(0, block.shape[1])[None, :] < size) & (tl.arange(0, block.shape[0])[:, None] < stop - start)
    tl.store(_addresses(head, start, block.shape[0], block.shape[1]), block, inside)


@triton.jit
def _walk(walk: tl.tensor, EDGE: tl.constexpr) -> tl.tuple:
    """How many steps to take, and the first; from step `gap` on they lie `skip` further."""
    first, inner_first, inner_stop, stop = tl.load(walk), tl.load(walk + 1), tl.load(walk + 2), tl.load(walk + 3)
    if EDGE:
        return stop - first - (inner_stop - inner_first), first, inner_first, inner_stop - inner_first
    else:
        return inner_stop - inner_first, inner_first, inner_stop, inner_stop


@triton.jit
def _step(step: Number, gap: Number, skip: Number, STEP: tl.constexpr, EDGE: tl.constexpr) -> Number:
    if EDGE:
        step += tl.where(step >= gap, skip, 0)
    return step * STEP


@triton.jit
def _visible(
    query: tl.tensor, key: tl.tensor, query_label: tl.tensor, key_label: tl.tensor, nearest: Number, farthest: Number
) -> tl.tensor:
    return (query_label == key_label) & (query_label != 0) & (key <= query - nearest) & (key >= query - farthest)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x2C1B3C6D
    return bits ^ (bits >> 16)


@triton.jit
def _kept(query: tl.tensor, key: tl.tensor, stream: Number, seed: Number, salt: Number, threshold: Number) -> tl.tensor:
    """A hash of the pair, so that all three kernels drop the same ones however they cut the work."""
    of_query = _mix(_mix((query ^ seed).to(tl.uint32)) + _mix((stream ^ salt).to(tl.uint32)))
    return (_mix(of_query ^ _mix((key ^ salt).to(tl.uint32))) >> 8).to(tl.int32) >= threshold


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    if right.dtype == tl.float32:
        # One TF32 product keeps 10 bits; three of them keep nearly all, still on the matrix units.
        return tl.dot(left, right, total, input_precision="tf32x3")
    else:
        return tl.dot(left.to(right.dtype), right, total)


@triton.jit(do_not_specialize=_VARYING)
def forward(
    query: View, key: View, value: View, output: View, lse: tl.tensor,
    walks: tl.tensor, query_labels: tl.tensor, key_labels: tl.tensor, nearest: Number, farthest: Number,
    queries: Number, keys: Number, heads: Number, group: Number, size: Number, scale: Number,
    seed: Number, salt: Number, threshold: Number, boost: Number,
    BLOCK: tl.constexpr, STEP: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    start, row, head, walk = _place(queries, heads, BLOCK, True)
    own, stream = start + tl.arange(0, BLOCK), row * heads + head
    key_head, value_head = _head(key, row, head // group), _head(value, row, head // group)
    q = _load(_head(query, row, head), start, queries, size, BLOCK, WIDTH, True)
    labels = tl.load(query_labels + row * queries + own, own < queries, 0)

    peak = tl.full([BLOCK], _HIDDEN, tl.float32)
    total = tl.full([BLOCK], 0, tl.float32)
    result = tl.full([BLOCK, WIDTH], 0, tl.float32)
    for EDGE in tl.static_range(2):
        steps, first, gap, skip = _walk(walks + walk, EDGE)
        for step in range(steps):
            at = _step(first + step, gap, skip, STEP, EDGE)
            other = at + tl.arange(0, STEP)
            scores = _dot(q, tl.trans(_load(key_head, at, keys, size, STEP, WIDTH, EDGE))) * (scale * _LOG2_E)
            if EDGE:
                theirs = tl.load(key_labels + row * keys + other, other < keys, 0)
                visible = _visible(own[:, None], other[None, :], labels[:, None], theirs[None, :], nearest, farthest)
                scores = tl.where(visible, scores, _HIDDEN)
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            base = new_peak
            if EDGE:
                base = tl.where(new_peak == _HIDDEN, 0.0, new_peak)
            weights, fade = tl.exp2(scores - base[:, None]), tl.exp2(peak - base)
            peak, total = new_peak, total * fade + tl.sum(weights, 1)
            if EDGE:  # noqa: SIM102 (the first test is made at compile time)
                if threshold > 0:
                    weights = tl.where(_kept(own[:, None], other[None, :], stream, seed, salt, threshold), weights, 0.0)
            result = _dot(weights, _load(value_head, at, keys, size, STEP, WIDTH, EDGE), result * fade[:, None])

    total = tl.where(total == 0, 1.0, total)
    _store(_head(output, row, head), start, queries, size, result * (boost / total)[:, None])
    tl.store(lse + stream * queries + own, (peak + tl.log2(total)) / _LOG2_E, own < queries)


@triton.jit(do_not_specialize=_VARYING)
def backward_queries(
    query: View, key: View, value: View, grad: View, output: View, grad_query: View, lse: tl.tensor, means: tl.tensor,
    walks: tl.tensor, query_labels: tl.tensor, key_labels: tl.tensor, nearest: Number, farthest: Number,
    queries: Number, keys: Number, heads: Number, group: Number, size: Number, scale: Number,
    seed: Number, salt: Number, threshold: Number, boost: Number,
    BLOCK: tl.constexpr, STEP: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Also fills `means`, each query's weighted mean of the gradients of its weights, for `backward_keys`."""
    start, row, head, walk = _place(queries, heads, BLOCK, True)
    own, stream = start + tl.arange(0, BLOCK), row * heads + head
    key_head, value_head = _head(key, row, head // group), _head(value, row, head // group)
    q = _load(_head(query, row, head), start, queries, size, BLOCK, WIDTH, True)
    g = _load(_head(grad, row, head), start, queries, size, BLOCK, WIDTH, True)
    out = _load(_head(output, row, head), start, queries, size, BLOCK, WIDTH, True)
    mean = tl.sum(g.to(tl.float32) * out.to(tl.float32), 1)
    tl.store(means + stream * queries + own, mean, own < queries)
    base = tl.load(lse + stream * queries + own, own < queries, 0.0) * _LOG2_E
    labels = tl.load(query_labels + row * queries + own, own < queries, 0)

    result = tl.full([BLOCK, WIDTH], 0, tl.float32)
    for EDGE in tl.static_range(2):
        steps, first, gap, skip = _walk(walks + walk, EDGE)
        for step in range(steps):
            at = _step(first + step, gap, skip, STEP, EDGE)
            other = at + tl.arange(0, STEP)
            k = _load(key_head, at, keys, size, STEP, WIDTH, EDGE)
            scores = _dot(q, tl.trans(k)) * (scale * _LOG2_E) - base[:, None]
            grad_weights = _dot(g, tl.trans(_load(value_head, at, keys, size, STEP, WIDTH, EDGE)))
            if EDGE:
                theirs = tl.load(key_labels + row * keys + other, other < keys, 0)
                visible = _visible(own[:, None], other[None, :], labels[:, None], theirs[None, :], nearest, farthest)
                scores = tl.where(visible, scores, _HIDDEN)
                if threshold > 0:
                    kept = _kept(own[:, None], other[None, :], stream, seed, salt, threshold)
                    grad_weights = tl.where(kept, grad_weights * boost, 0.0)
            result = _dot(tl.exp2(scores) * (grad_weights - mean[:, None]), k, result)
    _store(_head(grad_query, row, head), start, queries, size, result * scale)


@triton.jit(do_not_specialize=_VARYING)
def backward_keys(
    query: View, key: View, value: View, grad: View, grad_key: View, grad_value: View, lse: tl.tensor, means: tl.tensor,
    walks: tl.tensor, query_labels: tl.tensor, key_labels: tl.tensor, nearest: Number, farthest: Number,
    queries: Number, keys: Number, heads: Number, group: Number, size: Number, scale: Number,
    seed: Number, salt: Number, threshold: Number, boost: Number,
    BLOCK: tl.constexpr, STEP: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Scores are held as [keys, queries]. A program takes all the query heads of its group, so it needs no atomics."""
    start, row, shared, walk = _place(keys, heads // group, BLOCK, False)
    own = start + tl.arange(0, BLOCK)
    k = _load(_head(key, row, shared), start, keys, size, BLOCK, WIDTH, True)
    v = _load(_head(value, row, shared), start, keys, size, BLOCK, WIDTH, True)
    labels = tl.load(key_labels + row * keys + own, own < keys, 0)

    for_keys = tl.full([BLOCK, WIDTH], 0, tl.float32)
    for_values = tl.full([BLOCK, WIDTH], 0, tl.float32)
    for EDGE in tl.static_range(2):
        steps, first, gap, skip = _walk(walks + walk, EDGE)
        # One loop over heads and steps keeps the pipeline of loads full from one head to the next.
        for turn in range(steps * group):
            head, at = shared * group + turn // steps, _step(first + turn % steps, gap, skip, STEP, EDGE)
            other, stream = at + tl.arange(0, STEP), row * heads + head
            q = _load(_head(query, row, head), at, queries, size, STEP, WIDTH, EDGE)
            g = _load(_head(grad, row, head), at, queries, size, STEP, WIDTH, EDGE)
            base = tl.load(lse + stream * queries + other, other < queries, 0.0) * _LOG2_E
            mean = tl.load(means + stream * queries + other, other < queries, 0.0)
            scores = _dot(k, tl.trans(q)) * (scale * _LOG2_E) - base[None, :]
            grad_weights = _dot(v, tl.trans(g))
            if EDGE:
                theirs = tl.load(query_labels + row * queries + other, other < queries, 0)
                visible = _visible(other[None, :], own[:, None], theirs[None, :], labels[:, None], nearest, farthest)
                scores = tl.where(visible, scores, _HIDDEN)
            weights = tl.exp2(scores)
            used = weights
            if EDGE:  # noqa: SIM102
                if threshold > 0:
                    kept = _kept(other[None, :], own[:, None], stream, seed, salt, threshold)
                    used, grad_weights = tl.where(kept, weights, 0.0), tl.where(kept, grad_weights * boost, 0.0)
            for_values = _dot(used, g, for_values)
            for_keys = _dot(weights * (grad_weights - mean[None, :]), q, for_keys)
    _store(_head(grad_key, row, shared), start, keys, size, for_keys * scale)
    _store(_head(grad_value, row, shared), start, keys, size, for_values * boost)

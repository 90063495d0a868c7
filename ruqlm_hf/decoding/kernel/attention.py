"""Attention over a cache of [batch, kv_heads, capacity, head_dim]: keys at `op.weight`, values at `op.extra`."""

import math
from typing import Any

from .compiler import entry, helper
from .memory import floats, share, slot_at
from .products import BLOCK, multiply
from .records import OPERATION, QUERY_TILE
from .vector import WIDE, exp, load, peak, splat, store, total


@helper
def _place_head(state: Any, source: int, target: int, position: int, rotate: bool) -> None:
    size, half = state.head_dim, state.head_dim // 2
    if not rotate:
        for at in range(0, size, WIDE):
            store(target, at, size, load(source, at, size))
        return
    for at in range(0, half, WIDE):
        cos, sin = load(state.cos + 4 * half * position, at, half), load(state.sin + 4 * half * position, at, half)
        low, high = load(source, at, half), load(source + 4 * half, at, half)
        store(target, at, half, low * cos - high * sin)
        store(target + 4 * half, at, half, high * cos + low * sin)


@entry(OPERATION)
def place(state: Any, op: Any, first: int, last: int, part: int, parts: int, scratch: int) -> None:
    """Split each slot's q, k and v into heads, rotate q and k under RoPE, and put k and v in the cache.

    Queries go to [kv_heads, slots, group, head_dim], where those that read the same keys lie together.
    """
    group, head_bytes, rotate = state.heads // state.kv_heads, 4 * state.head_dim, state.cos != 0
    for index in range(*share(first, last, part, parts)):
        slot, source = slot_at(state.slots, index), op.source + index * op.source_stride
        for head in range(state.kv_heads):
            for member in range(group):
                query = state.queries + ((head * state.slot_limit + index) * group + member) * head_bytes
                _place_head(state, source + (head * group + member) * head_bytes, query, slot.position, rotate)
            key = source + (state.heads + head) * head_bytes
            cell = ((slot.row * state.kv_heads + head) * state.capacity + slot.position) * head_bytes
            _place_head(state, key, op.weight + cell, slot.position, rotate)
            _place_head(state, key + state.kv_heads * head_bytes, op.extra + cell, slot.position, False)


@helper
def _exponentiate(scores: int, visible: int, length: int, scale: float) -> float:
    """Softmax but for its division, whose factor is returned. Scores from `visible` to `length` become zero."""
    top, sums = peak(scores, visible), splat(0)
    for at in range(0, length, WIDE):
        weights = exp((load(scores, at, visible, -math.inf) - top) * scale)
        store(scores, at, at + WIDE, weights)
        sums += weights
    return 1 / total(sums)


@helper
def _mix_four(weights: int, stride: int, values: int, length: int, size: int, target: int) -> None:
    """Four weighted sums of the same values."""
    for at in range(0, size, WIDE):
        a, b, c, d = splat(0), splat(0), splat(0), splat(0)
        for key in range(length):
            value = load(values + 4 * size * key, at, size)
            a += value * floats(weights)[key]
            b += value * floats(weights + stride)[key]
            c += value * floats(weights + 2 * stride)[key]
            d += value * floats(weights + 3 * stride)[key]
        store(target, at, size, a)
        store(target + 4 * size, at, size, b)
        store(target + 8 * size, at, size, c)
        store(target + 12 * size, at, size, d)


@helper
def _mix_one(weights: int, values: int, length: int, size: int, target: int) -> None:
    """One weighted sum, two vectors of it at a time while they last."""
    pairs = size - size % (2 * WIDE)
    for at in range(0, pairs, 2 * WIDE):
        low, high = splat(0), splat(0)
        for key in range(length):
            value, weight = values + 4 * (size * key + at), floats(weights)[key]
            low += load(value, 0, WIDE) * weight
            high += load(value, WIDE, 2 * WIDE) * weight
        store(target, at, size, low)
        store(target, at + WIDE, size, high)
    for at in range(pairs, size, WIDE):
        low = splat(0)
        for key in range(length):
            low += load(values + 4 * size * key, at, size) * floats(weights)[key]
        store(target, at, size, low)


@entry(OPERATION)
def attend(state: Any, op: Any, first: int, last: int, part: int, parts: int, scratch: int) -> None:
    """Take this part's queries in tiles that belong to one row and one kv head."""
    group, size = state.heads // state.kv_heads, state.head_dim
    stride, per_head = 4 * state.capacity, (last - first) * group
    scores, factors = scratch, scratch + QUERY_TILE * stride
    mixed = factors + 4 * QUERY_TILE
    done, end = share(0, state.kv_heads * per_head, part, parts)
    while done < end:
        head, start = done // per_head, first * group + done % per_head
        row, count, length = slot_at(state.slots, start // group).row, 0, 0
        while count < min(QUERY_TILE, end - done, last * group - start):
            slot = slot_at(state.slots, (start + count) // group)
            if slot.row != row:
                break
            count, length = count + 1, max(length, slot.position + 1)
        done += count

        cell = (row * state.kv_heads + head) * state.capacity * 4 * size
        queries = state.queries + (head * state.slot_limit * group + start) * 4 * size
        keys = (length + BLOCK - 1) // BLOCK * BLOCK  # the capacity is whole blocks, and the excess is masked
        multiply(op.weight + cell, 4 * size, keys, queries, 4 * size, count, size, scores, stride)
        for query in range(count):
            visible = slot_at(state.slots, (start + query) // group).position + 1
            floats(factors)[query] = _exponentiate(scores + query * stride, visible, length, 1 / math.sqrt(size))
        for query in range(0, count - 3, 4):
            _mix_four(scores + query * stride, stride, op.extra + cell, length, size, mixed + 4 * size * query)
        for query in range(count - count % 4, count):
            _mix_one(scores + query * stride, op.extra + cell, length, size, mixed + 4 * size * query)
        for query in range(count):
            index, member = (start + query) // group, (start + query) % group
            target = op.target + index * op.target_stride + 4 * size * (head * group + member)
            for at in range(0, size, WIDE):
                store(target, at, size, load(mixed + 4 * size * query, at, size) * floats(factors)[query])

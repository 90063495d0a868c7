"""Choose each row's next token, as transformers' own logits processors would."""

import math
from typing import Any

import numpy as np

from .compiler import entry, helper
from .linear import input_scale, magnitudes, padded
from .memory import floats, ints, longs, prefetch, row_at, share, slot_at
from .records import OPERATION
from .selection import contenders, level, measure
from .vector import WIDE, exp, if_below, load, peak, splat, store, total


@helper
def _uniform(seed: int, row: int, column: int) -> float:
    """A number in [0, 1) that depends on its arguments alone, whichever thread asks: SplitMix64."""
    bits = np.uint64(seed) + np.uint64((row << 40) + column) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


@helper
def _penalised(logit: float, penalty: float) -> float:
    return logit * penalty if logit < 0 else logit / penalty


@helper
def _penalise(state: Any, row: int, logits: int, seen: int) -> None:
    """Apply the repetition penalty once to each token of the row, and mark those in `seen`."""
    for token in range(state.vocab):
        ints(seen)[token] = 0
    for column in range(row_at(state.rows, row).padding, state.column):
        token = longs(state.tokens + row * state.token_stride)[column]
        if not ints(seen)[token]:
            ints(seen)[token], floats(logits)[token] = 1, _penalised(floats(logits)[token], state.penalty)


@helper
def _shortlist(state: Any, op: Any, hidden: int, logits: int, kept: int, indices: int, seen: int) -> int:
    """Copy out every logit that could be among the top k, with its token, and count them.

    If the head ran in int8 only to save reading, `op.weight` is the fp32 one and `op.extra` its rows' scales.
    Rounding moved a logit by at most its scale times `slack`, and those kept are computed again in fp32. So the draw
    is that of the fp32 head.
    """
    width, slack = op.width, 0.0
    if op.weight:
        most, summed = magnitudes(hidden, width)
        slack = summed * (0.501 + 2e-5 * width) + 64 * width * input_scale(most, summed)
        slack *= max(state.penalty, 1 / state.penalty)
    count = contenders(logits, op.extra, slack, state.vocab, state.top_k, indices)
    for index in range(count):
        token = ints(indices)[index]
        logit = floats(logits)[token]
        if op.weight and logit != -math.inf:
            sums, later = splat(0), ints(indices)[min(index + 4, count - 1)]
            for at in range(0, width, WIDE):
                for line in range(0, 4 * WIDE, 64):
                    prefetch(op.weight + 4 * (width * later + at) + line)
                sums += load(op.weight + 4 * width * token, at, width) * load(hidden, at, width)
            logit = _penalised(total(sums), state.penalty) if state.penalty != 1 and ints(seen)[token] else total(sums)
        floats(kept)[index] = logit
    return count


@helper
def _zero_below(weights: int, size: int, floor: float) -> None:
    for at in range(0, size, WIDE):
        x = load(weights, at, size)
        store(weights, at, size, if_below(x, floor, splat(0), x))


@helper
def _keep_nucleus(weights: int, size: int, goal: float) -> None:
    """Keep the fewest weights whose sum reaches a goal. Of equal ones, the first go, as in a stable sort."""
    floor = max(level(weights, size, goal, True), 0.0)
    _zero_below(weights, size, floor)
    spare = measure(weights, size, 0.0, True) - goal
    if spare >= floor > 0:
        for index in range(size):
            if floats(weights)[index] == floor and spare >= floor:
                floats(weights)[index], spare = 0, spare - floor


@helper
def _draw(weights: int, size: int, goal: float) -> int:
    """The index at which the running sum of the weights passes a goal."""
    block = 0
    for at in range(0, size, WIDE):
        mass = total(load(weights, at, size))
        if mass > 0:
            block = at
            if goal < mass:
                break
            goal -= mass
    else:
        goal = math.inf  # rounding left the sum short, so take the last that has any weight
    chosen = block
    for index in range(block, min(block + WIDE, size)):
        if floats(weights)[index] > 0 and goal >= 0:
            chosen, goal = index, goal - floats(weights)[index]
    return chosen


@helper
def _choose(state: Any, row: int, logits: int, size: int, weights: int) -> int:
    """The index of the chosen logit, or -1 if they give no distribution."""
    if state.greedy:
        best = 0
        for index in range(1, size):
            if floats(logits)[index] > floats(logits)[best]:
                best = index
        return best
    floor = level(logits, size, float(state.top_k), False) if state.top_k < size else -math.inf
    top, factor = peak(logits, size), min(1 / state.temperature, 1e38)
    for at in range(0, size, WIDE):
        x = load(logits, at, size)
        store(weights, at, size, if_below(x, floor, splat(0), exp((x - top) * factor)))
    if state.top_p < 1:
        _keep_nucleus(weights, size, max(state.top_p * measure(weights, size, 0.0, True), 0.5))  # the top one is 1
    if state.min_p > 0:
        _zero_below(weights, size, state.min_p)
    mass = measure(weights, size, 0.0, True)
    return _draw(weights, size, mass * _uniform(state.seed, row, state.column)) if mass > 0 else -1


@entry(OPERATION)
def sample(state: Any, op: Any, first: int, last: int, part: int, parts: int, scratch: int) -> None:
    """From the logits at the target, write the next token of each unfinished row, and mark those that end."""
    kept, indices, seen = scratch, scratch + 4 * padded(state.vocab), scratch + 8 * padded(state.vocab) + 4 * WIDE
    for slot in range(*share(first, last, part, parts)):
        index, logits = slot_at(state.slots, slot).row, op.target + slot * op.target_stride
        row = row_at(state.rows, index)
        if row.finished and state.pad >= 0:
            continue
        if state.penalty != 1:
            _penalise(state, index, logits, seen)
        for eos in range(state.eos_count * (state.column < state.min_length)):
            floats(logits)[longs(state.eos)[eos]] = -math.inf
        size, shortlisted = state.vocab, state.top_k < state.vocab
        if shortlisted:
            logits, size = kept, _shortlist(state, op, op.source + slot * op.source_stride, logits, kept, indices, seen)
        token = _choose(state, index, logits, size, kept)
        if token < 0:
            state.invalid = 1
            return
        token = ints(indices)[token] if shortlisted else token
        longs(state.tokens + index * state.token_stride)[state.column] = token
        for eos in range(state.eos_count):
            row.finished |= token == longs(state.eos)[eos]

"""Choose each row's next token, as transformers' own logits processors would."""

import math
from typing import Any

import numpy as np

from .compiler import entry, helper
from .linear import magnitudes, padded
from .memory import floats, ints, longs, row_at, slot_at, slot_share
from .records import OPERATION
from .selection import floor_of_top, gather, level, measure
from .vector import WIDE, exp, if_below, load, peak, splat, store, total


@entry(OPERATION)
def refine(state: Any, op: Any, part: int, parts: int, scratch: int) -> None:
    """Of logits from an int8 head, compute in fp32 every one that could be among the top k.

    Rounding moves a logit by at most its row's scale times `slack`. So one whose upper bound is below the lower
    bounds of k others cannot be drawn, and the result is that of the fp32 head for a quarter of the reading.
    """
    size, width = op.size, op.width
    bounds, kept, indices = scratch, scratch + 4 * padded(size), scratch + 8 * padded(size)
    first, last = slot_share(state, op, part, parts)
    for slot in range(first, last):
        source, logits = op.source + slot * op.source_stride, op.target + slot * op.target_stride
        most, summed = magnitudes(source, width)
        slack = summed * (0.501 + 2e-5 * width) + 64 * width * max(most / 32767, summed / 16e6)
        for at in range(0, size, WIDE):
            store(bounds, at, size, load(logits, at, size) - load(op.extra, at, size) * slack)
        floor = floor_of_top(bounds, size, state.top_k + state.eos_count * (state.column < state.min_length), kept)
        for at in range(0, size, WIDE):
            store(bounds, at, size, load(logits, at, size) + load(op.extra, at, size) * slack)
        for candidate in range(gather(bounds, size, floor, kept, indices)):
            token, sums = ints(indices)[candidate], splat(0)
            for at in range(0, width, WIDE):
                sums += load(op.weight + 4 * width * token, at, width) * load(source, at, width)
            floats(logits)[token] = total(sums)


@helper
def _uniform(seed: int, row: int, column: int) -> float:
    """A number in [0, 1) that depends on its arguments alone, whichever thread asks: SplitMix64."""
    bits = np.uint64(seed) + np.uint64((row << 40) + column) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


@helper
def _penalise(state: Any, row: int, logits: int, marks: int) -> None:
    history, start = longs(state.tokens + row * state.token_stride), row_at(state.rows, row).padding
    for column in range(start, state.column):
        ints(marks)[history[column]] = 0
    for column in range(start, state.column):
        token = history[column]
        if not ints(marks)[token]:
            ints(marks)[token], logit = 1, floats(logits)[token]
            floats(logits)[token] = logit * state.penalty if logit < 0 else logit / state.penalty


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
def _choose(state: Any, row: int, logits: int, scratch: int) -> int:
    """A token, or -1 if the logits give no distribution."""
    size, floor = state.vocab, -math.inf
    weights, indices, narrowed = scratch, scratch + 4 * padded(size), state.top_k < size
    if narrowed:
        size = gather(logits, size, floor_of_top(logits, size, state.top_k, weights), weights, indices)
        if state.greedy:
            return ints(indices)[0]
        logits, floor = weights, level(weights, size, float(state.top_k), False)
    top, factor = peak(logits, size), min(1 / state.temperature, 1e38)
    for at in range(0, size, WIDE):
        x = load(logits, at, size)
        store(weights, at, size, if_below(x, floor, splat(0), exp((x - top) * factor)))
    if state.top_p < 1:
        _keep_nucleus(weights, size, max(state.top_p * measure(weights, size, 0.0, True), 0.5))  # the top one is 1
    if state.min_p > 0:
        _zero_below(weights, size, state.min_p)
    mass = measure(weights, size, 0.0, True)
    if not mass > 0:
        return -1
    chosen = _draw(weights, size, mass * _uniform(state.seed, row, state.column))
    return ints(indices)[chosen] if narrowed else chosen


@entry(OPERATION)
def sample(state: Any, op: Any, part: int, parts: int, scratch: int) -> None:
    """Write the next token of each unfinished row, and mark those that end."""
    first, last = slot_share(state, op, part, parts)
    for slot in range(first, last):
        index, logits = slot_at(state.slots, slot).row, op.source + slot * op.source_stride
        row = row_at(state.rows, index)
        if row.finished and state.pad >= 0:
            continue
        if state.penalty != 1:
            _penalise(state, index, logits, scratch)
        for eos in range(state.eos_count * (state.column < state.min_length)):
            floats(logits)[longs(state.eos)[eos]] = -math.inf
        token = _choose(state, index, logits, scratch)
        if token < 0:
            state.invalid = 1
        longs(state.tokens + index * state.token_stride)[state.column] = token
        for eos in range(state.eos_count):
            row.finished |= token == longs(state.eos)[eos]

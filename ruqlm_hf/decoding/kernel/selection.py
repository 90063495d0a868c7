"""Find the largest values of an array without sorting it."""

import math
from typing import Any

from numba import float32, int64

from .compiler import helper, instruction
from .memory import F32, I32, ints
from .vector import WIDE, if_below, lanes_not_below, load, lowest_bit, maximum, peak, splat, store, total

_INFINITY = 0x7F800000


@instruction(float32(int64))
def _float_of_rank(builder: Any, rank: Any) -> Any:
    """The float that lies `rank` floats above zero."""
    bits = builder.trunc(rank, I32)
    negative = builder.or_(builder.neg(bits), I32(-(2**31)))
    return builder.bitcast(builder.select(builder.icmp_signed("<", bits, I32(0)), negative, bits), F32)


@helper
def measure(values: int, size: int, floor: float, by_sum: bool) -> float:
    """The count, or the sum, of the values that reach a floor above minus infinity."""
    sums = splat(0)
    for at in range(0, size, WIDE):
        x = load(values, at, size, -math.inf)
        sums += if_below(x, floor, splat(0), x if by_sum else splat(1))
    return total(sums)


@helper
def level(values: int, size: int, goal: float, by_sum: bool) -> float:
    """The highest floor whose `measure` reaches a goal, or a lower one that admits the same values."""
    low, high = -_INFINITY, _INFINITY + 1
    while high - low > 1:
        middle = (low + high) >> 1
        reached = measure(values, size, _float_of_rank(middle), by_sum)
        if reached == goal:
            return _float_of_rank(middle)
        low, high = (middle, high) if reached > goal else (low, middle)
    return _float_of_rank(low)


@helper
def _bounds(values: int, margins: int, factor: float, at: int, size: int) -> Any:
    x = load(values, at, size, -math.inf)
    return x + load(margins, at, size) * factor if margins else x


@helper
def contenders(values: int, margins: int, slack: float, size: int, top: int, indices: int) -> int:
    """Write the indices of the `top` largest values, of NaNs and of a few others, and count them.

    With `margins`, each value may be wrong by `slack` times its margin, and any that could be among the top is taken.
    """
    # The top-th largest of some groups' maxima is a floor that is quick to find, and little lower than the true one.
    groups, floor = (2 * top + WIDE - 1) // WIDE * WIDE, -math.inf
    if groups <= size or top == 1:
        for group in range(0, groups, WIDE):
            best = splat(-math.inf)
            for at in range(group, size, groups):
                best = maximum(best, _bounds(values, margins, -slack, at, size))
            store(indices, group, groups, best)
        floor = peak(indices, groups) if top == 1 else level(indices, groups, float(top), False)
    count = 0
    for at in range(0, size, 2 * WIDE):
        lanes = lanes_not_below(_bounds(values, margins, slack, at, size), floor)
        lanes |= lanes_not_below(_bounds(values, margins, slack, at + WIDE, size), floor) << WIDE
        while lanes:
            lane = lowest_bit(lanes)
            ints(indices)[count] = at + lane
            count, lanes = count + (at + lane < size), lanes ^ 1 << lane
    return count

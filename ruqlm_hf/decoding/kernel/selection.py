"""Find the largest values of an array without sorting it."""

import math
from typing import Any

from numba import float32, int64

from .compiler import helper, instruction
from .memory import F32, I32, floats, ints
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
def floor_of_top(values: int, size: int, count: int, scratch: int) -> float:
    """A floor that admits the `count` largest values and few others: the count-th largest of some groups' maxima."""
    if count == 1:
        return peak(values, size)
    groups = (2 * count + WIDE - 1) // WIDE * WIDE
    if groups > size:
        return -math.inf
    for group in range(0, groups, WIDE):
        best = splat(-math.inf)
        for at in range(group, size, groups):
            best = maximum(best, load(values, at, size, -math.inf))
        store(scratch, group, groups, best)
    return level(scratch, groups, float(count), False)


@helper
def gather(values: int, size: int, floor: float, kept: int, indices: int) -> int:
    """Copy out the values that reach a floor or are NaN, with their indices, and count them."""
    count = 0
    for at in range(0, size, WIDE):
        lanes = lanes_not_below(load(values, at, size), floor)
        while lanes:
            index = at + lowest_bit(lanes)
            lanes &= lanes - 1
            if index < size:
                floats(kept)[count], ints(indices)[count] = floats(values)[index], index
                count += 1
    return count

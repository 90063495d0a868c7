"""Linear layers, and the rounding that lets them run on integers."""

from typing import Any

from .compiler import entry, helper
from .memory import floats, output_share, slot_range, slot_share
from .products import multiply
from .records import OPERATION, PADDING
from .vector import WIDE, absolute, largest, load, maximum, splat, store_int8, store_int16, total


@helper
def padded(width: int) -> int:
    """A width rounded up to whole vectors."""
    return (width + PADDING - 1) // PADDING * PADDING


@helper
def magnitudes(address: int, size: int) -> tuple[float, float]:
    """The largest absolute value of an array and their sum. Both are NaN if any value is not finite."""
    most, sums = splat(0), splat(0)
    for index in range(0, size, WIDE):
        values = absolute(load(address, index, size))
        most, sums = maximum(most, values), sums + values
    summed = total(sums)
    return largest(most) + 0 * summed, summed + 0 * summed


@entry(OPERATION)
def linear(state: Any, op: Any, part: int, parts: int, scratch: int) -> None:
    first, last = slot_range(state, op)
    start, stop = output_share(op, part, parts)
    source, target = op.source + first * op.source_stride, op.target + first * op.target_stride + 4 * start
    stride, count = 4 * op.width, last - first
    rows = op.weight + start * stride
    multiply(rows, stride, stop - start, source, op.source_stride, count, op.width, target, op.target_stride)


@entry(OPERATION)
def linear_int8(state: Any, op: Any, part: int, parts: int, scratch: int) -> None:
    first, last = slot_range(state, op)
    start, stop = output_share(op, part, parts)
    source, target = op.source + first * op.source_stride, op.target + first * op.target_stride + 4 * start
    width, count = padded(op.width), last - first
    rows, scales = op.weight + start * width, op.extra + 4 * start
    multiply(rows, width, stop - start, source, op.source_stride, count, width, target, op.target_stride, scales)


@entry(OPERATION)
def round_weights(state: Any, op: Any, part: int, parts: int, scratch: int) -> None:
    """A matrix to int8, with a scale for each row."""
    width = padded(op.width)
    start, stop = output_share(op, part, parts)
    for row in range(start, stop):
        source = op.weight + 4 * op.width * row
        scale = magnitudes(source, op.width)[0] / 127 + 1e-30
        floats(op.extra)[row] = scale
        for index in range(0, width, WIDE):
            store_int8(op.target + row * width + index, load(source, index, op.width) * (1 / scale))


@entry(OPERATION)
def round_inputs(state: Any, op: Any, part: int, parts: int, scratch: int) -> None:
    """Each slot to int16, followed by its scale. Eight bits would lose the small values beside an outlier."""
    width = padded(op.width)
    first, last = slot_share(state, op, part, parts)
    for slot in range(first, last):
        source, target = op.source + slot * op.source_stride, op.target + slot * op.target_stride
        most, summed = magnitudes(source, op.width)
        scale = max(most / 32767, summed / 16e6) + 1e-30  # 127 * 16e6 keeps a dot product inside an int32
        floats(target + 2 * width)[0] = scale
        for index in range(0, width, WIDE):
            store_int16(target + 2 * index, load(source, index, op.width) * (1 / scale))

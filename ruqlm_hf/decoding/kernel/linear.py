"""Linear layers, and the rounding that lets them run on integers."""

from typing import Any

from .compiler import entry, helper
from .memory import floats, output_share, prefetch, prefetch_to_write, share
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


@helper
def input_scale(most: float, summed: float) -> float:
    """The finest step at which each input fits an int16, and a dot product with int8 weights an int32."""
    return max(most / 32767, summed / 16e6) + 1e-30


@helper
def _operands(op: Any, first: int, last: int, part: int, parts: int) -> tuple[int, int, int, int, int]:
    """A part's first row and count of rows, its source, its count of slots, and its target."""
    start, stop = output_share(op, part, parts)
    source, target = op.source + first * op.source_stride, op.target + first * op.target_stride + 4 * start
    if parts > 1 and last - first <= 4:  # another core holds these lines: ask for all at once, not one by one
        for slot in range(last - first):
            for line in range(0, 4 * op.width, 64):
                prefetch(source + slot * op.source_stride + line)
            for line in range(0, 4 * (stop - start), 64):
                prefetch_to_write(target + slot * op.target_stride + line)
    return start, stop - start, source, last - first, target


@entry(OPERATION)
def linear(state: Any, op: Any, first: int, last: int, part: int, parts: int, scratch: int) -> None:
    start, rows, source, count, target = _operands(op, first, last, part, parts)
    stride = 4 * op.width
    multiply(
        op.weight + start * stride, stride, rows, source, op.source_stride, count, op.width, target, op.target_stride
    )


@entry(OPERATION)
def linear_int8(state: Any, op: Any, first: int, last: int, part: int, parts: int, scratch: int) -> None:
    start, rows, source, count, target = _operands(op, first, last, part, parts)
    width, scales = padded(op.width), op.extra + 4 * start
    multiply(
        op.weight + start * width, width, rows, source, op.source_stride, count, width, target, op.target_stride, scales
    )


@entry(OPERATION)
def round_weights(state: Any, op: Any, first: int, last: int, part: int, parts: int, scratch: int) -> None:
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
def round_inputs(state: Any, op: Any, first: int, last: int, part: int, parts: int, scratch: int) -> None:
    """Each slot to int16, followed by its scale. Eight bits would lose the small values beside an outlier."""
    width = padded(op.width)
    for slot in range(*share(first, last, part, parts)):
        source, target = op.source + slot * op.source_stride, op.target + slot * op.target_stride
        scale = input_scale(*magnitudes(source, op.width))
        floats(target + 2 * width)[0] = scale
        for index in range(0, width, WIDE):
            store_int16(target + 2 * index, load(source, index, op.width) * (1 / scale))

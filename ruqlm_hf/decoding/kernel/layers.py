"""The steps between the matrices: embedding, norms and activations."""

import math
from typing import Any

from .compiler import entry
from .memory import output_share, share, slot_at
from .records import OPERATION
from .vector import WIDE, absolute, exp, if_below, load, splat, store, total


@entry(OPERATION)
def embed(state: Any, op: Any, first: int, last: int, part: int, parts: int, scratch: int) -> None:
    """Start the residual stream, and write each token's embedding as the first thing to add to it."""
    size = op.size
    for index in range(*share(first, last, part, parts)):
        slot, offset = slot_at(state.slots, index), index * op.target_stride
        for at in range(0, size, WIDE):
            position = load(op.extra + 4 * size * slot.position, at, size) if op.extra else splat(0)
            store(state.residual + offset, at, size, position)
            store(op.target + offset, at, size, load(op.weight + 4 * size * slot.token, at, size))


@entry(OPERATION)
def add_and_norm(state: Any, op: Any, first: int, last: int, part: int, parts: int, scratch: int) -> None:
    """Add the source to the residual stream, and normalise that: LayerNorm if there is a bias, else RMSNorm."""
    size, weight, bias = op.size, op.weight, op.extra
    for slot in range(*share(first, last, part, parts)):
        offset = slot * op.target_stride
        source, residual, target = op.source + offset, state.residual + offset, op.target + offset
        sums, squares = splat(0), splat(0)
        for at in range(0, size, WIDE):
            x = load(residual, at, size) + load(source, at, size)
            store(residual, at, size, x)
            sums, squares = sums + x, squares + x * x
        mean = total(sums) / size if bias else 0.0
        if bias:
            squares = splat(0)
            for at in range(0, size, WIDE):
                x = load(residual, at, size, mean) - mean
                squares += x * x
        scale = 1 / math.sqrt(total(squares) / size + op.epsilon)
        for at in range(0, size, WIDE):
            x = (load(residual, at, size) - mean) * scale * load(weight, at, size)
            store(target, at, size, x + load(bias, at, size) if bias else x)


@entry(OPERATION)
def swiglu(state: Any, op: Any, first: int, last: int, part: int, parts: int, scratch: int) -> None:
    """Multiply the target by the SiLU of the source."""
    start, stop = output_share(op, part, parts)
    for slot in range(first, last):
        source, target = op.source + slot * op.source_stride, op.target + slot * op.target_stride
        for at in range(start, stop, WIDE):
            gate = load(source, at, stop)
            store(target, at, stop, gate / (exp(gate * -1) + 1) * load(target, at, stop))


@entry(OPERATION)
def gelu(state: Any, op: Any, first: int, last: int, part: int, parts: int, scratch: int) -> None:
    """The exact GELU, in place. Its erfc is formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7."""
    start, stop = output_share(op, part, parts)
    for slot in range(first, last):
        target = op.target + slot * op.target_stride
        for at in range(start, stop, WIDE):
            x = load(target, at, stop)
            t = splat(1) / (absolute(x) * (0.3275911 / math.sqrt(2)) + 1)
            series = ((((t * 1.061405429 - 1.453152027) * t + 1.421413741) * t - 0.284496736) * t + 0.254829592) * t
            tail = series * exp(x * x * -0.5) * 0.5
            store(target, at, stop, x * if_below(x, 0, tail, splat(1) - tail))

"""A vector of `WIDE` floats for compiled code, so that short loops run at full width with no scalar tail."""

import math
import operator
from typing import Any

from llvmlite import ir
from numba import float32, int64, types, void
from numba.extending import models, register_model

from .compiler import LANES, helper, instruction
from .memory import F32, I8, I16, I32, I64, call, pointer

WIDE = 2 * LANES  # two registers keep two chains of additions in flight
_FLOATS, _INTS = ir.VectorType(F32, WIDE), ir.VectorType(I32, WIDE)


class VectorType(types.Type):
    """Numba's name for the vector."""


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


Vector = VectorType("ruqlm_vector")


def repeat(builder: Any, value: Any, lanes: int = WIDE) -> Any:
    """Emit a vector whose lanes all hold a scalar. A vector passes through."""
    if isinstance(value.type, ir.VectorType):
        return value
    single = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(I32, lanes)([0] * lanes))


def load_first(builder: Any, source: Any, count: Any, fill: Any) -> Any:
    """Emit a load of `count` floats that touches no memory after them. The other lanes come from `fill`."""
    lanes = fill.type.count
    mask = _first_lanes(builder, count, lanes)
    return call(builder, f"llvm.masked.load.v{lanes}f32.p0", fill.type, source, I32(4), mask, fill)


def _first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    indices = ir.VectorType(I32, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", indices, repeat(builder, builder.trunc(count, I32), lanes))


def _arithmetic(opcode: str, *names: Any) -> None:
    for name in names:
        instruction(Vector(Vector, Vector), Vector(Vector, float32), name=name)(
            lambda builder, a, b: getattr(builder, opcode)(a, repeat(builder, b), flags=["contract"])
        )


_arithmetic("fadd", operator.add, operator.iadd)
_arithmetic("fsub", operator.sub)
_arithmetic("fmul", operator.mul)
_arithmetic("fdiv", operator.truediv)


@instruction(Vector(float32))
def splat(builder: Any, value: Any) -> Any:
    return repeat(builder, value)


@instruction(Vector(int64, int64, int64), Vector(int64, int64, int64, float32))
def load(builder: Any, address: Any, index: Any, size: Any, fill: Any = None) -> Any:
    """The floats from `index` on, of an array of `size`. Lanes past its end hold `fill`, or zero."""
    source, count = pointer(builder, address, _FLOATS, builder.mul(index, I64(4))), builder.sub(size, index)
    with builder.if_else(builder.icmp_signed(">=", count, I64(WIDE)), likely=True) as (whole, partial):
        with whole:
            full = builder.load(source, align=4), builder.block
        with partial:
            tail = load_first(builder, source, count, repeat(builder, fill or F32(0))), builder.block
    result = builder.phi(_FLOATS)
    result.add_incoming(*full)
    result.add_incoming(*tail)
    return result


@instruction(void(int64, int64, int64, Vector))
def store(builder: Any, address: Any, index: Any, size: Any, value: Any) -> None:
    """Write from `index` on into an array of `size`, and no further."""
    target, count = pointer(builder, address, _FLOATS, builder.mul(index, I64(4))), builder.sub(size, index)
    with builder.if_else(builder.icmp_signed(">=", count, I64(WIDE)), likely=True) as (whole, partial):
        with whole:
            builder.store(value, target, align=4)
        with partial:
            mask = _first_lanes(builder, count, WIDE)
            call(builder, f"llvm.masked.store.v{WIDE}f32.p0", ir.VoidType(), value, target, I32(4), mask)


def _rounded(builder: Any, value: Any) -> Any:
    """Adding 1.5 * 2**23 leaves the nearest integer in the low bits, and is defined for NaN, as a cast is not."""
    return builder.bitcast(builder.fadd(value, _FLOATS(1.5 * 2**23)), _INTS)


def _integer_store(element: Any) -> Any:
    def emit(builder: Any, address: Any, value: Any) -> None:
        kind = ir.VectorType(element, WIDE)
        builder.store(builder.trunc(_rounded(builder, value), kind), pointer(builder, address, kind), align=1)

    return instruction(void(int64, Vector))(emit)


store_int8, store_int16 = _integer_store(I8), _integer_store(I16)


@instruction(Vector(Vector, Vector, Vector, Vector), Vector(Vector, float32, Vector, Vector))
def if_below(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, repeat(builder, b)), then, otherwise)


@instruction(int64(Vector, float32))
def lanes_not_below(builder: Any, a: Any, b: Any) -> Any:
    """One bit for each lane that is at least `b`, or NaN."""
    mask = builder.fcmp_unordered(">=", a, repeat(builder, b))
    return builder.zext(builder.bitcast(mask, ir.IntType(WIDE)), I64)


@instruction(int64(int64))
def lowest_bit(builder: Any, bits: Any) -> Any:
    return builder.cttz(bits, ir.IntType(1)(0))


@instruction(Vector(Vector, Vector))
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """The larger in each lane, or `a` where either is NaN."""
    return builder.select(builder.fcmp_ordered("<", a, b), b, a)


@instruction(Vector(Vector))
def absolute(builder: Any, value: Any) -> Any:
    return call(builder, f"llvm.fabs.v{WIDE}f32", _FLOATS, value)


def _fold(builder: Any, value: Any, combine: Any) -> Any:
    while (half := value.type.count // 2) >= 1:
        picks = (ir.VectorType(I32, half)(list(range(start, start + half))) for start in (0, half))
        value = combine(*(builder.shuffle_vector(value, value, pick) for pick in picks))
    return builder.extract_element(value, I32(0))


@instruction(float32(Vector))
def total(builder: Any, value: Any) -> Any:
    return _fold(builder, value, builder.fadd)


@instruction(float32(Vector))
def largest(builder: Any, value: Any) -> Any:
    return _fold(builder, value, lambda a, b: maximum(builder, a, b))


@instruction(Vector(Vector))
def exp(builder: Any, x: Any) -> Any:
    """Within 3e-7 of the true value. Zero below -87, and constant above 88."""
    capped = if_below(builder, _FLOATS(88.0), x, _FLOATS(88.0), x)
    bits = _rounded(builder, builder.fmul(capped, _FLOATS(1 / math.log(2))))
    twos = builder.fsub(builder.bitcast(bits, _FLOATS), _FLOATS(1.5 * 2**23))
    rest = capped
    for piece in (355 / 512, math.log(2) - 355 / 512):  # the first product is exact
        rest = call(builder, f"llvm.fmuladd.v{WIDE}f32", _FLOATS, twos, _FLOATS(-piece), rest)
    series = _FLOATS(1 / math.factorial(6))
    for power in reversed(range(6)):
        series = call(builder, f"llvm.fmuladd.v{WIDE}f32", _FLOATS, series, rest, _FLOATS(1 / math.factorial(power)))
    scale = builder.bitcast(builder.shl(builder.add(bits, _INTS(127)), _INTS(23)), _FLOATS)
    return if_below(builder, x, _FLOATS(-87.0), _FLOATS(0.0), builder.fmul(series, scale))


@helper
def peak(address: int, size: int) -> float:
    """The largest of an array, NaN aside."""
    best = splat(-math.inf)
    for index in range(0, size, WIDE):
        best = maximum(best, load(address, index, size, -math.inf))
    return largest(best)

"""Dot products of a matrix's rows with a few vectors, written once for fp32 and for int8 weights.

A tile of rows and vectors keeps one register of partial sums for each pair, and adds up all their lanes together at
the end. Every tile adds in the same order, so a result does not depend on what else is in the batch.
"""

from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import int64, void
from numba.core.cgutils import alloca_once_value, for_range, for_range_slice

from .compiler import LANES, REGISTERS, instruction
from .memory import F32, I8, I16, I32, I64, call, pointer, prefetch
from .vector import load_first, repeat

BLOCK = 16  # rows that stay in the first-level cache while every vector passes over them
_AHEAD = 1024  # bytes past the next tile's start at which prefetching runs
_FLOATS, _INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
_PAIRED_PRODUCTS = {16: "llvm.x86.avx512.pmaddw.d.512", 8: "llvm.x86.avx2.pmadd.wd"}


@dataclass(frozen=True)
class _Product:
    """Emits `target[vector, row] = matrix[row] . source[vector]`.

    With `scales`, rows are int8 and vectors int16, `width` is whole registers, and each vector's scale follows it.
    """

    builder: Any
    matrix: Any
    matrix_stride: Any
    rows: Any
    source: Any
    source_stride: Any
    vectors: Any
    width: Any
    target: Any
    target_stride: Any
    scales: Any = None

    def emit(self) -> None:
        builder = self.builder
        blocked = builder.and_(self.rows, I64(-BLOCK))
        fours, twos = builder.and_(self.vectors, I64(-4)), builder.and_(self.vectors, I64(-2))
        with for_range_slice(builder, I64(0), blocked, I64(BLOCK)) as (block, _):
            rows = block, builder.add(block, I64(BLOCK))
            self.tiles(rows, (I64(0), fours), REGISTERS // 8, 4)
            self.tiles(rows, (fours, twos), 4, 2)
            self.tiles(rows, (twos, self.vectors), REGISTERS // 2 if self.scales else 4, 1)
        self.tiles((blocked, self.rows), (I64(0), self.vectors), 1, 1)

    def tiles(self, rows: tuple[Any, Any], vectors: tuple[Any, Any], height: int, count: int) -> None:
        builder = self.builder
        with (
            for_range_slice(builder, *vectors, I64(count)) as (vector, _),
            for_range_slice(builder, *rows, I64(height)) as (row, _),
        ):
            weights = self.addresses(self.matrix, self.matrix_stride, row, height)
            inputs = self.addresses(self.source, self.source_stride, vector, count)
            targets = self.addresses(self.target, self.target_stride, vector, count)
            sums = _sum_lanes(builder, self.partial_sums(weights, inputs))
            piece = min(height, LANES)
            for start in range(0, height * count, piece):
                register, lane = sums[start // LANES], start % LANES
                result = _pick(builder, register, register, list(range(lane, lane + piece)))
                offset = builder.mul(builder.add(row, I64(start % height)), I64(4))
                if self.scales:
                    result = self.rescale(result, offset, inputs[start // height])
                builder.store(result, pointer(builder, targets[start // height], result.type, offset), align=4)

    def addresses(self, base: Any, stride: Any, first: Any, count: int) -> list[Any]:
        builder = self.builder
        return [builder.add(base, builder.mul(builder.add(first, I64(index)), stride)) for index in range(count)]

    def partial_sums(self, weights: list[Any], inputs: list[Any]) -> list[Any]:
        builder, step = self.builder, 2 * LANES if self.scales else LANES
        sums = [alloca_once_value(builder, (_INTS if self.scales else _FLOATS)(None)) for _ in inputs for _ in weights]

        def accumulate(column: Any, count: Any = None) -> None:
            rows = [self.read(address, column, I8, count) for address in weights]
            vectors = [self.read(address, column, I16, count) for address in inputs]
            for cell, (x, w) in zip(sums, ((x, w) for x in vectors for w in rows), strict=True):
                builder.store(self.multiply_add(w, x, builder.load(cell)), cell)

        with for_range(builder, builder.udiv(self.width, I64(step))) as loop:
            self.prefetch(weights[0], len(weights), loop.index)
            accumulate(builder.mul(loop.index, I64(step)))
        if not self.scales:
            left = builder.urem(self.width, I64(step))
            with builder.if_then(builder.icmp_signed(">", left, I64(0)), likely=False):
                accumulate(builder.sub(self.width, left), left)
        return [builder.load(cell) for cell in sums]

    def prefetch(self, tile: Any, height: int, iteration: Any) -> None:
        """Fetch the rows after this tile in address order, which the CPU cannot guess from our reads across rows."""
        builder, size = self.builder, height * (2 * LANES if self.scales else 4 * LANES)
        ahead = builder.add(builder.mul(self.matrix_stride, I64(height)), builder.mul(iteration, I64(size)))
        for line in range(0, size, 64):
            prefetch(builder, builder.add(builder.add(tile, ahead), I64(_AHEAD + line)))

    def read(self, address: Any, column: Any, integer: Any, count: Any) -> Any:
        builder = self.builder
        kind, size = (ir.VectorType(integer, 2 * LANES), integer.width // 8) if self.scales else (_FLOATS, 4)
        source = pointer(builder, address, kind, builder.mul(column, I64(size)))
        return builder.load(source, align=1) if count is None else load_first(builder, source, count, _FLOATS(None))

    def multiply_add(self, weights: Any, inputs: Any, sums: Any) -> Any:
        builder = self.builder
        if not self.scales:
            return call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, weights, inputs, sums)
        if LANES in _PAIRED_PRODUCTS:
            widened = builder.sext(weights, inputs.type)
            return builder.add(sums, call(builder, _PAIRED_PRODUCTS[LANES], _INTS, widened, inputs))
        products = builder.mul(*(builder.sext(value, ir.VectorType(I32, 2 * LANES)) for value in (weights, inputs)))
        for start in (0, LANES):
            sums = builder.add(sums, _pick(builder, products, products, list(range(start, start + LANES))))
        return sums

    def rescale(self, sums: Any, offset: Any, vector: Any) -> Any:
        builder, kind = self.builder, ir.VectorType(F32, sums.type.count)
        row_scales = builder.load(pointer(builder, self.scales, kind, offset), align=4)
        scale = builder.load(pointer(builder, vector, F32, builder.mul(self.width, I64(2))))
        return builder.fmul(builder.fmul(builder.sitofp(sums, kind), row_scales), repeat(builder, scale, kind.count))


def _pick(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(lanes))


def _sum_lanes(builder: Any, registers: list[Any]) -> list[Any]:
    """Registers whose lanes, in order, hold the totals of the given ones. Each round halves two registers into one."""
    add = builder.add if registers[0].type == _INTS else builder.fadd
    # Shuffles within four lanes are the cheap ones, so they do the first two rounds, which are the largest.
    within = [quad + side + lane for quad in range(0, LANES, 4) for side in (0, LANES) for lane in (0, 2)]
    across = [quad + lane for quad in range(0, 2 * LANES, 8) for lane in range(4)]
    for lanes, partner in [(within, 1), (within, 1), (across, 4), (across, 4)][: LANES.bit_length() - 1]:
        others = [lane + partner for lane in lanes]
        pairs = zip(registers[::2], registers[1::2] or registers, strict=True)
        registers = [add(_pick(builder, a, b, lanes), _pick(builder, a, b, others)) for a, b in pairs]
    return registers


@instruction(void(*[int64] * 9), void(*[int64] * 10))
def multiply(builder: Any, *arguments: Any) -> None:
    """Takes the fields of `_Product`, in order."""
    _Product(builder, *arguments).emit()

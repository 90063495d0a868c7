"""Typed views of raw addresses, atomic access, and calls through a pointer."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import boolean, float32, int32, int64, void
from numba.core.cgutils import get_or_insert_function
from numba.types import CPointer

from . import records
from .compiler import X86, helper, instruction

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call to one of LLVM's intrinsics."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(get_or_insert_function(builder.module, kind, name), arguments)


def pointer(builder: Any, address: Any, kind: Any, offset: Any = None) -> Any:
    """Emit a pointer to a `kind` that lies `offset` bytes past an address."""
    start = builder.inttoptr(address, I8.as_pointer())
    return builder.bitcast(start if offset is None else builder.gep(start, [offset]), kind.as_pointer())


def _array(element: Any, kind: Any) -> Any:
    return instruction(CPointer(element)(int64))(lambda builder, address: pointer(builder, address, kind))


def _table(dtype: np.dtype) -> Any:
    def record(builder: Any, address: Any, index: Any) -> Any:
        return pointer(builder, address, ir.ArrayType(I8, dtype.itemsize), builder.mul(index, I64(dtype.itemsize)))

    return instruction(numba.from_dtype(dtype)(int64, int64))(record)


floats, ints, longs = _array(float32, F32), _array(int32, I32), _array(int64, I64)
op_at, row_at, slot_at = _table(records.OP), _table(records.ROW), _table(records.SLOT)


@instruction(int64(int64))
def atomic_read(builder: Any, address: Any) -> Any:
    return builder.load_atomic(pointer(builder, address, I64), "acquire", 8)


@instruction(void(int64, int64))
def atomic_write(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, pointer(builder, address, I64), "release", 8)


@instruction(void(int64, int64))
def atomic_add(builder: Any, address: Any, value: Any) -> None:
    builder.atomic_rmw("add", pointer(builder, address, I64), value, "acq_rel")


@instruction(boolean(int64, int64, int64))
def atomic_replace(builder: Any, address: Any, old: Any, new: Any) -> Any:
    return builder.extract_value(builder.cmpxchg(pointer(builder, address, I64), old, new, "acq_rel", "acquire"), 1)


@instruction(void(int64))
def prefetch(builder: Any, address: Any, write: bool = False) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer(builder, address, I8), I32(int(write)), I32(3), I32(1))


@instruction(void(int64))
def prefetch_to_write(builder: Any, address: Any) -> None:
    prefetch(builder, address, write=True)


@instruction(void())
def pause(builder: Any) -> None:
    """Let the other thread of this core run while we spin."""
    if X86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@instruction(void(int64), void(int64, *records.OPERATION.args))
def invoke(builder: Any, code: Any, *arguments: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(code, kind.as_pointer()), arguments)


@helper
def share(start: int, stop: int, part: int, parts: int) -> tuple[int, int]:
    """One of `parts` even shares of a range."""
    return start + (stop - start) * part // parts, start + (stop - start) * (part + 1) // parts


@helper
def output_share(op: Any, part: int, parts: int) -> tuple[int, int]:
    """A part's share of each slot's outputs, in pairs of cache lines."""
    start, stop = share(0, (op.size + 31) // 32, part, parts)
    return min(32 * start, op.size), min(32 * stop, op.size)

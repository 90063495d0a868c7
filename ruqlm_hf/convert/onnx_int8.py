"""Rewrite a traced ONNX graph so that it stores its matrices in 8 bits, with a scale for each block of a row."""

from functools import cache
from typing import Any, Literal

import onnx
import onnx_ir as ir
import torch
import torch.nn.functional as F
from onnxscript import rewriter
from onnxscript.rewriter.pattern import RewriteRule

# Named as transformers.js names them. Both store the same bytes.
# "q8" is widened to fp32 as it loads, because WebAssembly multiplies integers no faster than floats.
# "int8" multiplies in integers, rounding its input in blocks too: with one scale a token, outliers ruin it.
Precision = Literal["q8", "int8"]
_BLOCK = 32


def quantise(traced: onnx.ModelProto, precision: Precision) -> onnx.ModelProto:
    """A copy in which each product with a weight, and the token embedding's lookup, reads 8-bit blocks."""
    model = ir.serde.deserialize_model(traced)

    @cache  # a tied embedding is asked for twice
    def store(weight: Any) -> list[ir.Value]:
        stored = [
            ir.val(f"{weight.name}.{part}", const_value=ir.tensor(x.numpy()))
            for part, x in zip(("values", "scales"), _round(torch.tensor(weight.const_value.numpy())), strict=True)
        ]
        for value in stored:
            model.graph.register_initializer(value)
        return stored

    def look_up(op: Any, weight: Any, ids: ir.Value) -> ir.Value:
        values, scales = (op.Gather(x, ids) for x in store(weight))
        return _widen(op, values, scales, [0, 0, -1], weight.shape[1])

    def multiply(op: Any, weight: Any, x: ir.Value) -> ir.Value:
        (values, scales), (rows, columns) = store(weight), weight.shape
        if precision == "q8":
            return op.MatMul(x, op.Transpose(_widen(op, values, scales, [0, -1], columns), perm=[1, 0]))
        scales = op.Reshape(op.Cast(scales, to=ir.DataType.FLOAT), op.Constant(value_ints=[0, -1]))
        layout = {"K": columns, "N": rows, "bits": 8, "block_size": _BLOCK}
        return op.MatMulNBits(x, values, scales, accuracy_level=4, _domain="com.microsoft", **layout)

    def is_matrix(_: Any, weight: ir.Value, **__: Any) -> bool:
        return str(weight.name).endswith(".weight") and "embed_positions" not in str(weight.name)

    rules = [
        RewriteRule(lambda op, weight, ids: op.Gather(weight, ids), look_up, is_matrix),
        RewriteRule(lambda op, weight, x: op.MatMul(x, op.Transpose(weight)), multiply, is_matrix),
    ]
    return ir.serde.serialize_model(rewriter.rewrite(model, rules))


def _round(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """[rows, columns] as bytes [rows, blocks, 32] and their scales [rows, blocks, 1]."""
    blocks = F.pad(weight, (0, -weight.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
    scales = (blocks.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-7).half()
    return (blocks / scales).round_().clamp_(-127, 127).add_(128).to(torch.uint8), scales


def _widen(op: Any, values: ir.Value, scales: ir.Value, shape: list[int], columns: int) -> ir.Value:
    """Blocks as fp32 rows, less their padding. A runtime folds what depends only on constants as it loads."""
    values, scales = (op.Cast(x, to=ir.DataType.FLOAT) for x in (values, scales))
    blocks = op.Mul(op.Sub(values, op.Constant(value_float=128.0)), scales)
    rows = op.Reshape(blocks, op.Constant(value_ints=shape))
    return op.Slice(rows, *(op.Constant(value_ints=[x]) for x in (0, columns, -1)))

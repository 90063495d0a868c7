"""Collect an ONNX graph's nodes and constants, with its matrices in one of three precisions."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

# Named as transformers.js names them. Both 8-bit kinds store the same bytes, with a scale for each block of a row.
# "q8" is widened to fp32 as it loads, because WebAssembly multiplies integers no faster than floats.
# "int8" multiplies in integers, rounding its input in blocks too: with one scale a token, outliers ruin it.
Precision = Literal["fp32", "q8", "int8"]
_BLOCK = 32
_OPSET, _IR_VERSION = 18, 8


@dataclass(frozen=True)
class Matrix:
    """The name of a stored [rows, columns]; or of 8-bit [rows, blocks, 32] and its scales [rows, blocks, 1]."""

    values: str
    scales: str | None
    rows: int
    columns: int


class Graph:
    """Values are known by their names. A runtime folds the nodes that depend only on constants as it loads."""

    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[Any, TensorProto] = {}

    def __call__(self, operator: str, *inputs: Any, out: str | None = None, **attributes: Any) -> str:
        """Add a node. An input that is not a name becomes a constant."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        out = out or f"{operator}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [out], **attributes))
        return out

    def split(self, x: str, sizes: list[int], axis: int = -1) -> list[str]:
        parts = [f"Split{len(self.nodes)}.{index}" for index in range(len(sizes))]
        self.nodes.append(helper.make_node("Split", [x, self.constant(sizes)], parts, axis=axis))
        return parts

    def constant(self, value: Any) -> str:
        key = len(self.constants) if isinstance(value, Tensor) else repr(value)
        if key not in self.constants:
            array = value.detach().numpy() if isinstance(value, Tensor) else np.asarray(value)
            array = array.astype(np.float32) if array.dtype == np.float64 else array
            self.constants[key] = numpy_helper.from_array(array, f"c{len(self.constants)}")
        return self.constants[key].name

    def store(self, weight: Tensor) -> Matrix:
        if self.precision == "fp32":
            return Matrix(self.constant(weight), None, *weight.shape)
        blocks = nn.functional.pad(weight, (0, -weight.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
        scales = (blocks.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-7).half()
        values = (blocks / scales).round_().clamp_(-127, 127).add_(128).to(torch.uint8)
        return Matrix(self.constant(values), self.constant(scales), *weight.shape)

    def rows(self, matrix: Matrix, ids: str | None = None) -> str:
        """All rows of a matrix in fp32, or those of ids [batch, tokens]."""
        values = self("Gather", matrix.values, ids) if ids else matrix.values
        if matrix.scales is None:
            return values
        scales = self("Gather", matrix.scales, ids) if ids else matrix.scales
        values, scales = (self("Cast", x, to=TensorProto.FLOAT) for x in (values, scales))
        padded = self("Reshape", self("Mul", self("Sub", values, 128.0), scales), [0, 0, -1] if ids else [0, -1])
        return self("Slice", padded, [0], [matrix.columns], [-1])

    def multiply(self, x: str, matrix: Matrix) -> str:
        """x [..., columns] to [..., rows]."""
        if self.precision != "int8":
            return self("MatMul", x, self("Transpose", self.rows(matrix), perm=[1, 0]))
        scales = self("Reshape", self("Cast", matrix.scales, to=TensorProto.FLOAT), [0, -1])
        shape: dict[str, Any] = {"K": matrix.columns, "N": matrix.rows, "bits": 8, "block_size": _BLOCK}
        return self("MatMulNBits", x, matrix.values, scales, domain="com.microsoft", accuracy_level=4, **shape)

    def linear(self, x: str, *layers: nn.Linear) -> str:
        """Apply several layers to one input as one product, their outputs side by side."""
        return self.multiply(x, self.store(torch.cat([layer.weight for layer in layers])))

    def finish(self, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]) -> onnx.ModelProto:
        body = helper.make_graph(self.nodes, "decoder", inputs, outputs, list(self.constants.values()))
        opsets = [helper.make_opsetid(name, 1 if name else _OPSET) for name in sorted({x.domain for x in self.nodes})]
        return helper.make_model(body, producer_name="ruqlm-hf", ir_version=_IR_VERSION, opset_imports=opsets)

"""The forward pass of both architectures, in both precisions, as a table of the kernel's operations."""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .kernel import attention, layers, linear, sampling
from .kernel.records import EVERY_SLOT, FIRST_PASS, LAST_TOKENS, OP, PADDING, Op
from .weights import Layer, Norm, Weights

_BYTES_PER_NANOSECOND = 100  # what a core reads from its caches; only the choice of threads depends on it


def padded(size: int) -> int:
    return -(-size // PADDING) * PADDING


def aligned(shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
    """An uninitialised array that starts on a pair of cache lines."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + 128, np.uint8)
    start = -raw.ctypes.data % 128
    return raw[start : start + size].view(dtype).reshape(shape)


class Rows(NamedTuple):
    """`size` numbers for each slot."""

    address: int
    stride: int
    size: int


class Program:
    """The operations, and the memory that they work in. `cache` is [layers, 2, batch, kv_heads, capacity, head_dim].

    With `screen`, the head runs in int8 and only the logits that can be drawn are then made exact.
    """

    def __init__(self, weights: Weights, cache: np.ndarray, slots: int, screen: bool) -> None:
        config = weights.config
        self._slots, self._scope = slots, EVERY_SLOT
        self._memory: list[np.ndarray] = []
        self._setup: list[Op] = []
        self._ops: list[Op] = []
        width, inner, vocab = config.hidden_size, config.intermediate_size, config.vocab_size
        self.residual, self.queries, self._branch, self._normed = (self._rows(width) for _ in range(4))
        self._qkv = self._rows(width + 2 * config.num_key_value_heads * config.head_dim)
        self._gate, self._up = self._rows(inner), self._rows(inner)
        self._rounded = self._rows(padded(max(width, inner)) // 2 + 1)
        self.logits = aligned((cache.shape[2], padded(vocab)))[:, :vocab]
        logits = Rows(self.logits.ctypes.data, 4 * padded(vocab), vocab)
        matrices = [m for layer in weights.layers for m in (*layer.qkv, layer.output, layer.gate, layer.up, layer.down)]
        rounded = [*matrices, weights.head] if weights.int8 else [weights.head] * screen
        self._free = self._reserve(sum(_rounded_bytes(matrix) for matrix in rounded if matrix is not None))

        positions = 0 if weights.positions is None else weights.positions.data_ptr()
        self._add(layers.embed, self._branch, self._branch, weight=weights.embedding.data_ptr(), extra=positions)
        start, step, half = cache.ctypes.data, *cache.strides[:2]
        for index, layer in enumerate(weights.layers):
            keys = start + index * step
            self._layer(layer, keys, keys + half, weights.int8, final=index == len(weights.layers) - 1)
        self._norm(weights.norm)
        self._linear(self._normed, [(weights.head, logits)], weights.int8 or screen)
        exact = {"weight": weights.head.data_ptr(), "extra": self._ops[-1].extra} if screen else {}
        self._add(sampling.sample, self._normed, logits, **exact)

        self.table = np.array([*self._setup, *self._ops], OP)
        self.cost = sum(op.cost for op in self._ops)

    def _layer(self, layer: Layer, keys: int, values: int, int8: bool, final: bool) -> None:
        self._norm(layer.attention_norm)
        projections, address = [], self._qkv.address
        for matrix in layer.qkv:
            projections.append((matrix, Rows(address, self._qkv.stride, len(matrix))))
            address += 4 * len(matrix)
        self._linear(self._normed, projections, int8)
        self._add(attention.place, self._qkv, self._qkv, weight=keys, extra=values)
        if final:
            self._scope = LAST_TOKENS  # from here on, earlier ones would feed nothing
        key_cost = 1 + 10 * self._normed.size // _BYTES_PER_NANOSECOND
        self._add(attention.attend, self._qkv, self._normed, weight=keys, extra=values, key_cost=key_cost)
        self._linear(self._normed, [(layer.output, self._branch)], int8)

        self._norm(layer.mlp_norm)
        if layer.gate is None:
            self._linear(self._normed, [(layer.up, self._up)], int8)
            self._add(layers.gelu, self._up, self._up, joined=True)
        else:
            self._linear(self._normed, [(layer.gate, self._gate), (layer.up, self._up)], int8)
            self._add(layers.swiglu, self._gate, self._up, joined=True)
        self._linear(self._up, [(layer.down, self._branch)], int8)

    def _norm(self, norm: Norm) -> None:
        weight, bias = norm.weight.data_ptr(), 0 if norm.bias is None else norm.bias.data_ptr()
        self._add(layers.add_and_norm, self._branch, self._normed, weight=weight, extra=bias, epsilon=norm.epsilon)

    def _linear(self, source: Rows, products: list[tuple[Tensor, Rows]], int8: bool) -> None:
        """Matrices that read the same source, with no wait between them."""
        if int8:
            rounded = self._rounded._replace(size=source.size)
            self._add(linear.round_inputs, source, rounded)
            source = rounded
        for index, (matrix, target) in enumerate(products):
            weight, scales, cost = matrix.data_ptr(), 0, 1 + 4 * source.size * target.size // _BYTES_PER_NANOSECOND
            if int8:
                packed, scales = self._free, self._free + padded(source.size) * target.size
                self._free += _rounded_bytes(matrix)
                fields: dict[str, Any] = {
                    "width": source.size,
                    "size": target.size,
                    "scope": FIRST_PASS,
                    "joined": bool(self._setup),
                }
                self._setup.append(
                    Op(linear.round_weights(), target=packed, weight=weight, extra=scales, cost=cost, **fields)
                )
                weight, cost = packed, 1 + cost // 3
            code = linear.linear_int8 if int8 else linear.linear
            self._add(code, source, target, weight=weight, extra=scales, cost=cost, joined=index > 0)

    def _add(self, code: Any, source: Rows, target: Rows, cost: int = 0, **fields: Any) -> None:
        cost = cost or 20 + target.size // 8
        self._ops.append(Op(code(), *source, *target, cost=cost, scope=self._scope, **fields))

    def _rows(self, size: int) -> Rows:
        stride = 4 * padded(size) + 64  # an odd count of cache lines spreads the slots over the cache's sets
        return Rows(self._reserve(self._slots * stride), stride, size)

    def _reserve(self, size: int) -> int:
        self._memory.append(aligned((size,), np.uint8))
        return self._memory[-1].ctypes.data


def _rounded_bytes(matrix: Tensor) -> int:
    """The int8 rows and their fp32 scales, in whole cache lines."""
    rows, columns = matrix.shape
    return padded(rows) * (padded(columns) + 4)

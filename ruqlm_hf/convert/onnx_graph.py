"""Build the ONNX graph of a model: one graph, with a KV cache, for the prompt and for every later step.

The graph is written node by node. Tracing takes far longer, and stores a tied embedding twice.
Shapes: B rows, T new tokens, S cached and new tokens, K key heads, G query heads to each, D a head's width.
"""

from typing import Any

import onnx
import torch
from onnx import TensorProto, helper
from torch import nn
from transformers import PreTrainedModel

from ..models.rotary import rope_frequencies
from .onnx_nodes import Graph, Precision


@torch.no_grad()
def build_graph(model: PreTrainedModel, precision: Precision = "fp32") -> onnx.ModelProto:
    """From `input_ids`, `attention_mask`, `position_ids` and `past_key_values.*` to `logits` and `present.*`."""
    graph, config, backbone = Graph(precision), model.config, model.model
    table = graph.store(backbone.embed_tokens.weight)
    x = graph.rows(table, "input_ids")
    rotation = _rotation(graph, config) if config.model_type == "ruqlm" else None
    if rotation is None:
        x = graph("Add", x, graph("Gather", backbone.embed_positions.weight, "position_ids"))
    mask = _mask(graph, group=_heads(config)[1])
    for index, layer in enumerate(backbone.layers):
        normed = _norm(graph, config, x, layer.input_layernorm)
        x = graph("Add", x, _attention(graph, config, normed, layer.self_attn, index, mask, rotation))
        x = graph(
            "Add", x, _feed_forward(graph, config, _norm(graph, config, x, layer.post_attention_layernorm), layer.mlp)
        )
    x = _norm(graph, config, x, backbone.norm)
    x = graph.multiply(x, table) if config.tie_word_embeddings else graph.linear(x, model.lm_head)
    graph("Identity", x, out="logits")
    return graph.finish(*_signature(config))


def _heads(config: Any) -> tuple[int, int, int]:
    """K, G and D."""
    return config.num_key_value_heads, config.num_attention_heads // config.num_key_value_heads, config.head_dim


def _signature(config: Any) -> tuple[list[onnx.ValueInfoProto], list[onnx.ValueInfoProto]]:
    def value(name: str, *shape: int | str, kind: int = TensorProto.FLOAT) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, kind, ["batch_size", *shape])  # transformers.js needs this name

    key_heads, _, width = _heads(config)
    new, past, total = "sequence_length", "past_sequence_length", "total_sequence_length"
    caches = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]
    lengths = {"input_ids": new, "attention_mask": total, "position_ids": new}
    inputs = [value(name, length, kind=TensorProto.INT64) for name, length in lengths.items()]
    inputs += [value(f"past_key_values.{cache}", key_heads, past, width) for cache in caches]
    outputs = [value(f"present.{cache}", key_heads, total, width) for cache in caches]
    return inputs, [value("logits", new, config.vocab_size), *outputs]


def _mask(graph: Graph, group: int) -> str:
    """[B, 1, G * T, S], to add to the scores. It is finite, so a padding token that sees nothing gives no NaN."""
    new, total = (graph("Gather", graph("Shape", name), 1) for name in ("input_ids", "attention_mask"))
    queries = graph("Unsqueeze", graph("Tile", graph("Range", graph("Sub", total, new), total, 1), [group]), [1])
    causal = graph("LessOrEqual", graph("Range", 0, total, 1), queries)
    real = graph("Cast", graph("Unsqueeze", "attention_mask", [1, 2]), to=TensorProto.BOOL)
    return graph("Where", graph("And", causal, real), 0.0, -1e30)


def _rotation(graph: Graph, config: Any) -> tuple[str, str]:
    """Cosines and signed sines, [B, 1, T, D]."""
    frequencies, gain = rope_frequencies(config)
    positions = graph("Unsqueeze", graph("Cast", "position_ids", to=TensorProto.FLOAT), [1, 3])
    angles = graph("Mul", positions, frequencies.repeat(2))
    signs = torch.tensor([-gain, gain]).repeat_interleave(len(frequencies))
    return graph("Mul", graph("Cos", angles), gain), graph("Mul", graph("Sin", angles), signs)


def _norm(graph: Graph, config: Any, x: str, norm: nn.Module) -> str:
    if config.model_type == "nanoslm":
        return graph("LayerNormalization", x, norm.weight, norm.bias, epsilon=float(config.layer_norm_eps))
    # In this order, onnxruntime fuses the nodes into one.
    mean_square = graph("ReduceMean", graph("Pow", x, 2.0), [-1])
    root = graph("Sqrt", graph("Add", mean_square, float(config.rms_norm_eps)))
    return graph("Mul", graph("Div", x, root), norm.weight)


def _attention(
    graph: Graph, config: Any, x: str, attention: Any, index: int, mask: str, rotation: tuple[str, str] | None
) -> str:
    key_heads, group, width = _heads(config)
    heads = key_heads * group
    projected = graph.linear(x, attention.q_proj, attention.k_proj, attention.v_proj)
    projected = graph("Transpose", graph("Reshape", projected, [0, 0, -1, width]), perm=[0, 2, 1, 3])
    turning, value = graph.split(projected, [heads + key_heads, key_heads], axis=1)
    if rotation:
        swapped = graph("Concat", *reversed(graph.split(turning, [width // 2] * 2)), axis=-1)
        turning = graph("Add", graph("Mul", turning, rotation[0]), graph("Mul", swapped, rotation[1]))
    query, key = graph.split(turning, [heads, key_heads], axis=1)
    key, value = (
        graph("Concat", f"past_key_values.{index}.{part}", new, axis=2, out=f"present.{index}.{part}")
        for part, new in (("key", key), ("value", value))
    )
    # A key head's queries are stacked as [B, K, G * T, D], so that the cache is never repeated.
    query = graph("Reshape", graph("Mul", query, width**-0.5), [0, key_heads, -1, width])
    scores = graph("MatMul", query, graph("Transpose", key, perm=[0, 1, 3, 2]))
    weights = graph("Softmax", graph("Add", scores, mask), axis=-1)
    mixed = graph("Reshape", graph("MatMul", weights, value), [0, heads, -1, width])
    return graph.linear(graph("Reshape", graph("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1]), attention.o_proj)


def _feed_forward(graph: Graph, config: Any, x: str, mlp: Any) -> str:
    if config.model_type == "nanoslm":
        up = graph.linear(x, mlp.up_proj)
        hidden = graph("Mul", graph("Mul", up, graph("Add", graph("Erf", graph("Div", up, 2**0.5)), 1.0)), 0.5)
    else:
        gate, up = graph.split(graph.linear(x, mlp.gate_proj, mlp.up_proj), [config.intermediate_size] * 2)
        hidden = graph("Mul", graph("Mul", gate, graph("Sigmoid", gate)), up)
    return graph.linear(hidden, mlp.down_proj)

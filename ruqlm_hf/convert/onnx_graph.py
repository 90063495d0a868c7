"""Trace a model into one ONNX graph, with a KV cache, for the prompt and for every later step."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import onnx_ir as ir
import torch
from onnx import TensorProto, helper
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.pattern import RewriteRule
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel

from ..models.masking import causal_mask
from .weights import empty_model, fill

_OPSET, _IR_VERSION = 18, 8
# onnxruntime fuses an RMSNorm into one node only if it is written with a division.
_DIVIDE = RewriteRule(lambda op, x, y: op.Mul(x, op.Reciprocal(y)), lambda op, x, y: op.Div(x, y))


class _Step(nn.Module):
    """A twin of the model, on the same weights, whose cache goes in and out as plain tensors."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        config = copy.deepcopy(model.config)
        config._attn_implementation = "eager"  # traced, "sdpa" copies the cached keys twice more at each step
        self.twin = fill(empty_model(config), model.state_dict())

    def forward(self, ids: Tensor, real: Tensor, positions: Tensor, past: list[Tensor]) -> tuple[Tensor, ...]:
        cache = DynamicCache(zip(past[::2], past[1::2], strict=True))
        embeds = self.twin.get_input_embeddings()(ids)
        # Made without the positions, as looking for packed documents takes an operator that ONNX lacks.
        mask = causal_mask(self.twin.config, embeds, real, cache, None)
        logits = self.twin(None, mask, positions, cache, embeds, return_dict=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def trace(model: PreTrainedModel) -> onnx.ModelProto:
    """From `input_ids`, `attention_mask`, `position_ids` and `past_key_values.*` to `logits` and `present.*`."""
    inputs, outputs = _signature(model.config)
    # The tracer takes a size of 0 or 1 for a constant.
    sizes = {"batch_size": 2, "sequence_length": 3, "past_sequence_length": 4, "total_sequence_length": 7}
    shapes = [x.type.tensor_type.shape.dim for x in inputs]
    example = [torch.zeros([sizes.get(axis.dim_param, axis.dim_value) for axis in shape]) for shape in shapes]
    free = [{i: torch.export.Dim.DYNAMIC for i, axis in enumerate(shape) if axis.dim_param} for shape in shapes]
    with _quiet(), torch.no_grad():
        program = torch.onnx.export(
            _Step(model).eval(),
            (*(x.long() for x in example[:3]), example[3:]),
            dynamic_shapes=(*free[:3], free[3:]),
            input_names=[x.name for x in inputs],
            output_names=[x.name for x in outputs],
            opset_version=_OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
        assert program is not None
        # Folding a weight's Transpose would store a tied embedding twice. A runtime folds it as it loads.
        optimizer.optimize_ir(program.model, should_fold=lambda node: False if node.op_type == "Transpose" else None)
        rewriter.rewrite(program.model, [_DIVIDE])
    ClearMetadataAndDocStringPass()(program.model)  # stack traces, with this machine's paths
    body = ir.to_proto(program.model.graph)
    body = helper.make_graph(body.node, "decoder", inputs, outputs, body.initializer)
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(body, producer_name="ruqlm-hf", ir_version=_IR_VERSION, opset_imports=opsets)


def _signature(config: PreTrainedConfig) -> tuple[list[onnx.ValueInfoProto], list[onnx.ValueInfoProto]]:
    def value(name: str, *shape: int | str, kind: int = TensorProto.FLOAT) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, kind, ["batch_size", *shape])  # transformers.js needs this name

    key_heads, width = config.num_key_value_heads, config.head_dim
    new, past, total = "sequence_length", "past_sequence_length", "total_sequence_length"
    caches = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]
    lengths = {"input_ids": new, "attention_mask": total, "position_ids": new}
    inputs = [value(name, length, kind=TensorProto.INT64) for name, length in lengths.items()]
    inputs += [value(f"past_key_values.{cache}", key_heads, past, width) for cache in caches]
    outputs = [value(f"present.{cache}", key_heads, total, width) for cache in caches]
    return inputs, [value("logits", new, config.vocab_size), *outputs]


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns and logs about its own workings, which a user can do nothing about."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)

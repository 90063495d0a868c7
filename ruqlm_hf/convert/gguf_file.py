"""Write a GGUF file for llama.cpp: RuqLM as its `llama` architecture, and NanoSLM as its `gpt2`."""

import errno
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from ..models.rotary import rope_frequencies
from .gguf_vocabulary import add_vocabulary
from .stock import stock_weights
from .weights import Weights

if TYPE_CHECKING:
    from gguf import GGUFWriter

logger = logging.getLogger(__name__)


def write_gguf(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, file: Path, name: str, dtype: torch.dtype, int8: bool
) -> None:
    """Write the matrices as `dtype`, or as Q8_0; norms and positions stay fp32, as llama.cpp needs."""
    import gguf

    config, is_llama = model.config, model.config.model_type == "ruqlm"
    writer = gguf.GGUFWriter(file, "llama" if is_llama else "gpt2")
    writer.add_name(name)
    kind = "Q8_0" if int8 else {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}[dtype]
    writer.add_file_type(gguf.LlamaFileType[f"{'ALL' if kind == 'F32' else 'MOSTLY'}_{kind}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_settings(writer, model)
    add_vocabulary(writer, model, tokenizer)

    weights = _llama_tensors(writer, model) if is_llama else _gpt2_tensors(writer, model)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH["LLAMA" if is_llama else "GPT2"], config.num_hidden_layers)
    unblocked = set()
    for stock_name, tensor in weights.items():
        module, _, suffix = stock_name.rpartition(".")
        target = f"{names[module]}.{suffix}"
        own = "F32" if tensor.ndim == 1 or target == "position_embd.weight" else kind
        if own == "Q8_0" and tensor.shape[1] % 32:
            own = "F16"
            unblocked.add(tensor.shape[1])
        data = gguf.quantize(np.ascontiguousarray(tensor.numpy()), gguf.GGMLQuantizationType[own])
        writer.add_tensor(target, data, raw_dtype=gguf.GGMLQuantizationType[own])
    if unblocked:
        logger.warning("Q8_0 takes rows in blocks of 32, so the matrices %d wide are F16", min(unblocked))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    except OSError as error:  # NumPy reports a short write by its counts, with no error number
        raise error if error.errno else OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
    finally:
        writer.close()


def _add_settings(writer: "GGUFWriter", model: PreTrainedModel) -> None:
    config, generation = model.config, model.generation_config
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if generation.do_sample:
        writer.add_sampling_temp(float(generation.temperature or 1))
        writer.add_sampling_top_k(50 if generation.top_k is None else generation.top_k)
        writer.add_sampling_top_p(float(generation.top_p or 1))
        writer.add_sampling_min_p(float(generation.min_p or 0))


def _llama_tensors(writer: "GGUFWriter", model: PreTrainedModel) -> Weights:
    config, weights = model.config, stock_weights(model)
    head_dim, theta = config.head_dim, config.rope_theta
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(float(theta))
    for name in weights:
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weights[name] = _interleave(weights[name], head_dim)
    if config.rope_parameters["rope_type"] != "default":
        # llama.cpp divides each plain frequency by its entry here, which expresses any fixed scaling.
        frequencies, gain = rope_frequencies(config)
        weights["rope_freqs.weight"] = theta ** -(torch.arange(0, head_dim, 2) / head_dim) / frequencies
        writer.add_rope_scaling_attn_factors(gain)
    return weights


def _interleave(matrix: Tensor, head_dim: int) -> Tensor:
    """We rotate row i of a head with row i + head_dim / 2; llama.cpp rotates neighbours."""
    return matrix.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


def _gpt2_tensors(writer: "GGUFWriter", model: PreTrainedModel) -> Weights:
    writer.add_layer_norm_eps(model.config.layer_norm_eps)
    return {name: x.T if ".c_" in name and x.ndim == 2 else x for name, x in stock_weights(model).items()}

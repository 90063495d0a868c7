"""Read what `generate` was asked for: check it, and divide it between the kernel and Python."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import (
    Cache,
    EosTokenCriteria,
    GenerationConfig,
    LogitsProcessorList,
    MaxLengthCriteria,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    StoppingCriteriaList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from transformers.cache_utils import DynamicCache, DynamicLayer, StaticCache, StaticLayer

from .weights import Unsupported, Weights

# What the kernel applies, in its order, which is the one in which `generate` lists them.
_KERNEL_ORDER = (
    RepetitionPenaltyLogitsProcessor,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    MinPLogitsWarper,
)


@dataclass
class Sampling:
    """The kernel's share of the logits processors."""

    greedy: bool
    top_k: int
    penalty: float = 1.0
    min_length: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    min_p: float = 0.0


@dataclass(frozen=True)
class Request:
    prompt: np.ndarray  # [batch, columns], every id inside the vocabulary
    padding: np.ndarray  # [batch], the masked columns on the left
    max_length: int
    stride: int
    eos: list[int]
    pad: int | None  # what follows a row's end; without one, the row goes on until all have ended
    sampling: Sampling
    processors: LogitsProcessorList  # these run in Python, before the kernel's
    criteria: StoppingCriteriaList  # and these after each token
    streamer: Any
    cache: Cache | None  # one that the caller will see again
    as_dict: bool
    scores: bool
    logits: bool

    @property
    def reads_logits(self) -> bool:
        return bool(self.processors) or self.scores or self.logits


def read_request(
    weights: Weights,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    streamer: Any = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    cache: Cache | None = None,
    window_stride: int | None = None,
    use_cache: bool = True,
    logits_to_keep: int = 1,
    tokenizer: Any = None,
    **others: Any,
) -> Request:
    """Take the arguments of `GenerationMixin._sample`, or raise `Unsupported`."""
    if extra := [name for name, value in others.items() if value is not None and value is not False]:
        raise Unsupported(f"it does not take {extra[0]}")
    if not use_cache or not isinstance(logits_to_keep, int):
        raise Unsupported("use_cache is off, or logits_to_keep picks positions")
    vocab, as_dict = weights.config.vocab_size, bool(generation_config.return_dict_in_generate)
    prompt, padding = _read_prompt(input_ids, attention_mask, position_ids, vocab)
    if getattr(generation_config, "_mask_length", prompt.shape[1]) != prompt.shape[1]:  # of a dropped mask of ones
        raise Unsupported("attention_mask and input_ids differ in shape")

    limits = [rule.max_length for rule in stopping_criteria if type(rule) is MaxLengthCriteria]
    ends = [id for rule in stopping_criteria if type(rule) is EosTokenCriteria for id in _ids(rule.eos_token_id)]
    criteria = [rule for rule in stopping_criteria if type(rule) not in (MaxLengthCriteria, EosTokenCriteria)]
    pads = _ids(generation_config._pad_token_tensor)
    pad = None
    if len(prompt) > 1 and any(hasattr(rule, "eos_token_id") for rule in stopping_criteria):
        if len(pads) != 1 or not 0 <= pads[0] < vocab:
            raise Unsupported("pad_token_id is not in the vocabulary")
        pad = pads[0]
    max_length = max(math.ceil(min([*limits, 2**62])), prompt.shape[1] + 1)  # a limit may be NumPy's, or a float

    scores = as_dict and bool(generation_config.output_scores)
    sampling = Sampling(not generation_config.do_sample, vocab if generation_config.do_sample else 1)
    processors = LogitsProcessorList(logits_processor)
    if not scores:
        for kind in reversed(_KERNEL_ORDER):
            if processors and type(processors[-1]) is kind and _absorb(sampling, processors[-1], ends, padding):
                processors.pop()

    seen_again = cache is not None and (as_dict or getattr(cache, "_is_user_defined", False))
    if cache is not None:
        _check_cache(cache, weights, prompt, max_length)
    return Request(
        prompt=prompt,
        padding=padding,
        max_length=max_length,
        stride=window_stride or 1,
        eos=[id for id in ends if 0 <= id < vocab],
        pad=pad,
        sampling=sampling,
        processors=processors,
        criteria=StoppingCriteriaList(criteria),
        streamer=streamer,
        cache=cache if seen_again else None,
        as_dict=as_dict,
        scores=scores,
        logits=as_dict and bool(generation_config.output_logits),
    )


def _ids(tensor: Tensor | None) -> list[int]:
    return [] if tensor is None else tensor.flatten().tolist()


def _read_prompt(
    input_ids: Tensor, mask: Tensor | None, positions: Tensor | None, vocab: int
) -> tuple[np.ndarray, np.ndarray]:
    if not input_ids.is_cpu or input_ids.dtype not in (torch.int32, torch.int64) or input_ids.ndim != 2:
        raise Unsupported("input_ids is not a matrix of integers on the CPU")
    prompt = input_ids.numpy().astype(np.int64)
    if not prompt.size or prompt.min() < 0 or prompt.max() >= vocab:
        raise Unsupported("the prompt is empty, or has an id outside the vocabulary")
    real = np.ones(prompt.shape, bool) if mask is None else mask.cpu().bool().numpy()
    if real.shape != prompt.shape:
        raise Unsupported("attention_mask and input_ids differ in shape")
    padding = real.argmax(axis=1)
    counted = np.arange(prompt.shape[1]) - padding[:, None]
    if (real != (counted >= 0)).any():
        raise Unsupported("attention_mask hides more than padding on the left")
    shapes = (prompt.shape, (1, prompt.shape[1]))
    if positions is not None and (positions.shape not in shapes or (positions.cpu().numpy() != counted)[real].any()):
        raise Unsupported("position_ids do not count the tokens from 0")
    return prompt, padding


def _absorb(sampling: Sampling, processor: Any, eos: list[int], padding: np.ndarray) -> bool:
    """Let the kernel apply a processor, if it has the settings that the kernel knows."""
    kind = type(processor)
    if kind is RepetitionPenaltyLogitsProcessor:
        if np.any(np.asarray(0 if (skip := processor.prompt_ignore_length) is None else skip) != padding):
            return False
        sampling.penalty = processor.penalty
    elif kind in (MinLengthLogitsProcessor, MinNewTokensLengthLogitsProcessor):
        if _ids(processor.eos_token_id) != eos:
            return False
        old = kind is MinLengthLogitsProcessor
        length = processor.min_length if old else processor.prompt_length_to_skip + processor.min_new_tokens
        sampling.min_length = max(sampling.min_length, length)
    elif kind is TemperatureLogitsWarper:
        sampling.temperature = processor.temperature
    elif processor.filter_value != -math.inf or processor.min_tokens_to_keep != 1:
        return False
    elif kind is TopKLogitsWarper:
        sampling.top_k = min(sampling.top_k, processor.top_k)
    elif kind is TopPLogitsWarper:
        sampling.top_p = processor.top_p
    else:
        sampling.min_p = processor.min_p
    return True


def _check_cache(cache: Cache, weights: Weights, prompt: np.ndarray, max_length: int) -> None:
    config, past = weights.config, int(cache.get_seq_length())
    plain = type(cache) in (DynamicCache, StaticCache) and not cache.offloading
    if not plain or any(type(layer) not in (DynamicLayer, StaticLayer) for layer in cache.layers):
        raise Unsupported(f"it does not fill a {type(cache).__name__} of this kind")
    if any(0 <= layer.get_max_length() < min(max_length - 1, config.max_position_embeddings) for layer in cache.layers):
        raise Unsupported("the cache is too short")
    shape = (len(prompt), config.num_key_value_heads, config.head_dim)
    fits = past < prompt.shape[1] and len(cache.layers) == config.num_hidden_layers
    if past and not (fits and all(_holds(layer, past, shape) for layer in cache.layers)):
        raise Unsupported("the cache does not hold the start of this prompt")


def _holds(layer: Any, past: int, shape: tuple[int, ...]) -> bool:
    return layer.get_seq_length() == past and (*layer.keys.shape[:2], layer.keys.shape[3]) == shape

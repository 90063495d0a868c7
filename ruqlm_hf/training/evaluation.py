"""Score a model on text: every token of every document, exactly once."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from ruqlm_base.errors import RuqLMError
from ruqlm_base.sources import Source

from ..data.encoding import EncodedDocument, encode_documents
from ..data.reader import Sources
from ..data.tokenizer import load_tokenizer
from ..loading import load_model
from ..models.generation import evaluating
from ..models.loss import IGNORED
from .attention import BLOCK, blockwise
from .hardware import keep_freed_memory, wide_products

_POOL = 4096  # windows that are sorted by length together, so that a batch has little padding
_Window = tuple[np.ndarray, np.ndarray]  # tokens, and the target of each


@dataclass(frozen=True)
class Scores:
    """`tokens` were scored: each document's text and its end token. `loss` is in nats a token."""

    documents: int
    bytes: int
    tokens: int
    loss: float
    perplexity: float
    bits_per_byte: float

    @classmethod
    def from_total(cls, nats: float, documents: int, size: int, tokens: int) -> "Scores":
        loss = nats / tokens
        return cls(documents, size, tokens, loss, math.exp(min(loss, 700)), nats / math.log(2) / max(size, 1))


def evaluate_model(
    model: Source | PreTrainedModel,
    data: Sources,
    *,
    tokenizer: PreTrainedTokenizerFast | None = None,
    text_field: str | None = None,
    stride: int | None = None,
    device: str | None = None,
) -> Scores:
    """Score a model (a folder, a Hub id, or a loaded one) on files. Of a chat or an instruction, only answers count.

    A document longer than the context is read in windows `stride` tokens apart, by default a whole context. A smaller
    stride gives each token more context, and takes longer.
    """
    if isinstance(model, (str, os.PathLike)):
        model, tokenizer = load_model(model, device), tokenizer or load_tokenizer(model)
    elif tokenizer is None:
        raise RuqLMError("a loaded model needs its tokenizer too; pass tokenizer=")
    elif not is_language_model(model):
        raise RuqLMError(f"{type(model).__name__} is no RuqLM or NanoSLM language model; merge or convert it first")
    check_vocabulary(model, tokenizer)
    context = model.config.max_position_embeddings
    if stride is not None and not 1 <= stride <= context:
        raise RuqLMError(f"--stride must be from 1 to the model's context, {context}; not {stride}")
    documents = size = 0

    def windows() -> Iterator[_Window]:
        nonlocal documents, size
        for document in encode_documents(tokenizer, data, text_field):
            documents, size = documents + 1, size + document.bytes
            yield from _windows(document, context, stride or context)

    nats, tokens = total_loss(model, _batches(windows(), 2048 if model.device.type == "cpu" else 32768))
    if not math.isfinite(nats):
        raise RuqLMError("the model's loss is not finite: its weights are damaged, or its training diverged")
    return Scores.from_total(nats, documents, size, tokens)


def is_language_model(model: Any) -> bool:
    """Whether this is one of our causal models, from the package or from a folder's copy of the code."""
    return hasattr(type(model), "backbone_class") and hasattr(model, "lm_head")


def check_vocabulary(model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast) -> None:
    if len(tokenizer) > model.config.vocab_size:
        raise RuqLMError(f"the tokenizer has {len(tokenizer):,} tokens, and the model only {model.config.vocab_size:,}")


@torch.no_grad()
def total_loss(model: PreTrainedModel, batches: Iterable[dict[str, Tensor]]) -> tuple[float, int]:
    """The summed loss of unpadded or right-padded batches that have `shift_labels`, and how many tokens it covers."""
    keep_freed_memory()
    nats, tokens = 0.0, 0
    with evaluating(model), wide_products():
        for batch in batches:
            inputs: dict[str, Any] = {key: value.to(model.device) for key, value in batch.items()}
            inputs |= {"loss_only": True, "num_items_in_batch": 1}
            in_blocks = model.device.type == "cpu" and batch["input_ids"].shape[1] >= BLOCK
            attention: Any = blockwise(model) if in_blocks else nullcontext({})
            with attention as keywords:
                nats += model(**inputs, **keywords).loss.item()
            tokens += int((batch["shift_labels"] != IGNORED).sum())
    return nats, tokens


def _windows(document: EncodedDocument, context: int, stride: int) -> Iterator[_Window]:
    ids, done = document.ids, 0  # the first `done` tokens have had their successors scored
    for start in range(0, len(ids) - 1, stride):
        end = min(start + context, len(ids) - 1)
        targets = ids[start + 1 : end + 1].astype(np.int64)
        targets[: done - start] = IGNORED
        if document.scored is not None:
            targets[~document.scored[start + 1 : end + 1]] = IGNORED
        yield ids[start:end].copy(), targets  # a view would keep the whole document alive
        if (done := end) == len(ids) - 1:
            return


def _batches(windows: Iterator[_Window], batch_tokens: int) -> Iterator[dict[str, Tensor]]:
    while pool := [window for _, window in zip(range(_POOL), windows, strict=False)]:
        pool.sort(key=lambda window: len(window[0]))
        while pool:
            length = len(pool[-1][0])
            rows = [pool.pop() for _ in range(min(max(batch_tokens // length, 1), len(pool)))]
            ids, targets = np.zeros((len(rows), length), np.int64), np.full((len(rows), length), IGNORED)
            for index, (row, row_targets) in enumerate(rows):
                ids[index, : len(row)], targets[index, : len(row)] = row, row_targets
            yield {"input_ids": torch.from_numpy(ids), "shift_labels": torch.from_numpy(targets)}

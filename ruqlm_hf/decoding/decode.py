"""Stand in for transformers' sampling loop, returning to Python between tokens only when the request needs it."""

from contextlib import closing
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from .request import Request
from .session import Session
from .weights import Weights


def decode(weights: Weights, request: Request) -> Any:
    """What `GenerationMixin._sample` returns."""
    scores: tuple[Tensor, ...] | None = () if request.scores else None
    logits: tuple[Tensor, ...] | None = () if request.logits else None
    stepwise = request.reads_logits or request.criteria or request.streamer is not None
    with closing(Session(weights, request)) as session:
        if request.cache is not None:
            session.read_cache(request.cache)
        while session.width < request.max_length and not session.finished.all():
            if request.reads_logits:
                drawn_from = session.logits()
                raw = drawn_from.clone(memory_format=torch.contiguous_format)
                processed = request.processors(session.sequences(), raw)
                drawn_from.copy_(processed)
                scores = None if scores is None else (*scores, processed)
                logits = None if logits is None else (*logits, raw)
            session.extend(session.width + 1 if stepwise else request.max_length)
            if request.criteria:
                session.finished |= request.criteria(session.sequences(), scores).numpy()
            if request.streamer is not None:
                request.streamer.put(session.newest())
    if request.streamer is not None:
        request.streamer.end()
    if request.cache is not None:
        session.write_cache(request.cache, weights.dtype)
    if request.as_dict:
        return GenerateDecoderOnlyOutput(session.sequences(), scores, logits, cache=request.cache)
    return session.sequences()

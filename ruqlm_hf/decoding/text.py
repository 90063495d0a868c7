"""From a prompt or a conversation to text, streamed as it is written."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from ruqlm_base.errors import RuqLMError

from ..data.encoding import encode_chat, encode_prompt

logger = logging.getLogger(__name__)

_LIMITS: dict[str, tuple[str, Callable[[float], bool]]] = {
    "temperature": ("0 or more", lambda value: 0 <= value < math.inf),
    "top_k": ("0 or more", lambda value: value >= 0),
    "top_p": ("above 0 and at most 1", lambda value: 0 < value <= 1),
    "min_p": ("from 0 to 1", lambda value: 0 <= value <= 1),
    "repetition_penalty": ("above 0", lambda value: 0 < value < math.inf),
}


def generate_text(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerFast,
    prompt: str | Sequence[Mapping[str, str]] = "",
    *,
    max_new_tokens: int = 256,
    seed: int | None = None,
    on_text: Callable[[str], object] | None = None,
    **options: Any,
) -> str:
    """Continue a text, or answer a list of chat messages, and return what the model wrote.

    `on_text` gets that text piece by piece, in whole characters. A `seed` leaves torch's own generator as it was.
    Other options go to `model.generate`, and one that is None keeps the model's default.
    """
    context = model.config.max_position_embeddings
    options = _checked({name: value for name, value in options.items() if value is not None}, context)
    ids = encode_prompt(tokenizer, prompt) if isinstance(prompt, str) else encode_chat(tokenizer, prompt)
    if max(ids) >= model.config.vocab_size:
        raise RuqLMError(f"the tokenizer gives id {max(ids)}, but the model has {model.config.vocab_size} tokens")
    if len(ids) > context:
        kind = "prompt" if isinstance(prompt, str) else "conversation"
        logger.warning(f"the {kind} has {len(ids):,} tokens and the context holds {context:,}: only its end is read")

    stored = model.generation_config.eos_token_id
    ends = options.setdefault("eos_token_id", sorted({*_listed(tokenizer.eos_token_id), *_listed(stored)}))
    options |= {"num_return_sequences": 1, "return_dict_in_generate": False}  # whatever the model's folder stores
    beams = options.get("num_beams", model.generation_config.num_beams) or 1  # their text is known only at the end
    writer = _Writer(tokenizer, ids[-1:], _listed(ends), on_text)
    inputs = torch.tensor([ids], device=model.device)
    devices = [] if inputs.is_cpu else [model.device]
    with torch.random.fork_rng(devices, enabled=seed is not None, device_type=model.device.type):
        if seed is not None:
            torch.manual_seed(seed % 2**64)
        output = model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=max_new_tokens,
            streamer=writer if on_text and beams == 1 else None,
            tokenizer=tokenizer,
            **options,
        )
    return writer.finish(output[0, len(ids) :].tolist())


def _listed(ids: int | Sequence[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def _checked(options: dict[str, Any], context: int) -> dict[str, Any]:
    limits = _LIMITS | {"window_stride": (f"from 1 to the context, {context}", lambda value: 1 <= value <= context)}
    for name in options.keys() & limits.keys():
        wanted, holds = limits[name]
        if not holds(options[name]):
            raise RuqLMError(f"{name} must be {wanted}, not {options[name]}")
    for name in options.keys() & {"temperature", "repetition_penalty"}:
        options[name] = float(options[name])  # transformers refuses an int
    if options.keys() & {"temperature", "top_k", "top_p", "min_p"}:
        options.setdefault("do_sample", True)  # a model that is greedy by default would ignore them
    return options


class _Writer:
    """A streamer for `generate` that holds bytes back until they make a character."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerFast,
        before: list[int],
        ends: list[int],
        on_text: Callable[[str], object] | None,
    ) -> None:
        self._tokenizer, self._ends, self._on_text = tokenizer.backend_tokenizer, ends, on_text
        # Some decoders drop the space that opens a text, so they are shown the token before, if it is whole.
        self._before = [] if "\ufffd" in self._tokenizer.decode(before) else before
        self._stream, self._written = DecodeStream(self._before, skip_special_tokens=True), 0
        self._past_prompt = False

    def put(self, tokens: Tensor) -> None:
        if not self._past_prompt:
            self._past_prompt = True
            return
        for token in tokens.flatten().tolist():
            if token not in self._ends:
                self._write(self._stream.step(self._tokenizer, token))

    def end(self) -> None:
        """`finish` writes what is left."""

    def finish(self, tokens: list[int]) -> str:
        whole = self._tokenizer.decode(self._before + [token for token in tokens if token not in self._ends])
        text = whole[len(self._tokenizer.decode(self._before)) :]
        self._write(text[self._written :])
        return text

    def _write(self, piece: str | None) -> None:
        if piece and self._on_text:
            self._written += len(piece)
            self._on_text(piece)

"""One call's sequences, cache and threads, in memory that the kernel works on."""

import ctypes
import os
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from ruqlm_base.errors import RuqLMError

from ..models.rotary import rope_table
from .kernel import loop, threads
from .kernel.records import INVALID, MORE, PADDING, QUERY_TILE, ROW, SLOT, STATE
from .program import Program, aligned, padded
from .request import Request
from .weights import Weights

_PREFILL_SLOTS = 128  # tokens of a pass for each thread, whose activations then stay in the second-level cache
_FIRST_COLUMNS = 1024  # room for this many new tokens at first, and then for twice as many in all each time
_NANOSECONDS_A_CALL = 50_000_000  # Python hears Ctrl-C between calls
_TINY = 25_000  # nanoseconds a token, below which one core decodes a row faster than two
_SCREEN_AFTER = 8  # tokens that repay rounding the head

_Native = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)  # ctypes lets go of the GIL
if sys.platform == "win32":
    _YIELD = ctypes.windll.kernel32.SwitchToThread
else:
    _YIELD = ctypes.CDLL(None).sched_yield


def _thread_count(work: int) -> int:
    """What torch allows, and no more than a pass of this many multiplications keeps busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(torch.get_num_threads(), cores, 2 + work // 1_000_000, threads.MAX_THREADS)


@dataclass(frozen=True)
class _Rotary:
    settings: str
    config: Any = field(compare=False)


@lru_cache(maxsize=16)
def _rope(rotary: _Rotary, positions: int) -> list[np.ndarray]:
    """Kept, because torch's threads would compute it and then spin for milliseconds on the cores that ours need."""
    return [table.numpy() for table in rope_table(rotary.config, torch.arange(positions, device="cpu"))]


def _serve(state: np.ndarray, mailboxes: np.ndarray, code: int, thread: int) -> None:
    """Holds on to the two arrays that a waiting helper reads."""
    _Native(code)(state.ctypes.data, thread)


class Session:
    """Decodes one request. It shares nothing that is written with any other, so calls may run side by side."""

    def __init__(self, weights: Weights, request: Request) -> None:
        self._weights, self._request = weights, request
        config, (batch, self.width) = weights.config, request.prompt.shape
        self._context = config.max_position_embeddings
        self._advance = _Native(loop.advance())
        size = weights.head.numel() + 4 * len(weights.layers) * weights.layers[0].up.numel()
        helpers = _thread_count(size * max(batch, self.width // 16)) - 1
        self._helpers: list[threading.Thread | None] = [None] * helpers
        self._mailboxes = aligned((len(self._helpers) + 2, threads.MAILBOX // 8), np.int64)
        self._mailboxes[:] = 0
        self._mailboxes[0, 1] = ctypes.cast(_YIELD, ctypes.c_void_p).value
        self._rows, self._slots = (
            np.zeros(batch, ROW),
            np.zeros(batch + _PREFILL_SLOTS * (len(self._helpers) + 1), SLOT),
        )
        self._rows["padding"] = request.padding
        self._eos = np.array(request.eos, np.int64)
        self._tokens = request.prompt
        self._cache = aligned((len(weights.layers), 2, batch, config.num_key_value_heads, 0, config.head_dim))
        self._state = np.zeros(1, STATE)
        self._address = self._state.ctypes.data
        self._set(
            **vars(request.sampling),
            vocab=config.vocab_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            context=self._context,
            stride=request.stride,
            rows=self._rows,
            batch=batch,
            column=self.width,
            keep_finished=request.reads_logits or request.cache is not None or request.pad is None,
            slots=self._slots,
            slot_limit=len(self._slots),
            threads=len(self._helpers) + 1,
            mailboxes=self._mailboxes,
            eos=self._eos,
            eos_count=len(self._eos),
            pad=-1 if request.pad is None else request.pad,
            seed=0 if request.sampling.greedy else int(torch.randint(2**62, (), device="cpu")),
        )
        self.finished = self._rows["finished"]
        self._make_room()

    def sequences(self) -> Tensor:
        """The tokens so far. It is a copy, so that nobody can hand the kernel an unchecked id."""
        return torch.from_numpy(self._tokens[:, : self.width].copy())

    def newest(self) -> Tensor:
        """Each row's last token."""
        return torch.from_numpy(self._tokens[:, self.width - 1].copy())

    def logits(self) -> Tensor:
        """The next token's logits, [batch, vocab]. The draw uses what this tensor holds by then."""
        self.extend(self.width)
        return torch.from_numpy(self._program.logits)

    def close(self) -> None:
        """End the helper threads."""
        self._mailboxes[0, 0] = 1

    def read_cache(self, cache: Cache) -> None:
        """Take over the keys and values of the prompt's start. Past the context they belong to another window."""
        past, padding = int(cache.get_seq_length()), self._request.padding
        if not past or self.width - padding.min() > self._context:
            return
        self._rows["cached"] = counts = np.maximum(past - padding, 0)
        for ours, layer in zip(torch.from_numpy(self._cache), cache.layers, strict=True):
            for row, count in enumerate(counts.tolist()):
                ours[0, row, :, :count] = layer.keys[row, :, past - count : past]
                ours[1, row, :, :count] = layer.values[row, :, past - count : past]

    def write_cache(self, cache: Cache, dtype: torch.dtype) -> None:
        """Leave what the stock loop would: every token but the last, or each row's window, aligned to the right."""
        counts = self._rows["cached"].tolist()
        width = max(counts) if self._rows["dropped"].any() else self.width - 1
        states = np.zeros((*self._cache.shape[:4], width, self._cache.shape[5]), np.float32)
        for row, count in enumerate(counts):
            states[:, :, row, :, width - count :] = self._cache[:, :, row, :, :count]
        cache.reset()
        for index, (keys, values) in enumerate(torch.from_numpy(states).to(dtype)):
            cache.update(keys, values, index)

    def extend(self, until: int) -> None:
        """Draw tokens toward a width. It may stop short: when the rows end, or when their room does."""
        if self.width == self._tokens.shape[1]:
            self._make_room()
        until, result = min(until, self._tokens.shape[1]), MORE
        prompt = self.width == self._request.prompt.shape[1] > 32
        shared = prompt or len(self._rows) > 1 or until > self._context or self._program.cost >= _TINY
        while result == MORE:
            if shared:
                self._wake_helpers()
            result = self._advance(self._address, until)
        if result == INVALID:
            raise RuqLMError("no token can be drawn: the logits hold NaN or infinity, or every token is ruled out")
        self.width = result

    def _wake_helpers(self) -> None:
        for index, helper in enumerate(self._helpers):
            if helper is None or not helper.is_alive():
                arguments = (self._state, self._mailboxes, threads.serve(), index + 1)
                self._helpers[index] = helper = threading.Thread(target=_serve, args=arguments, name="ruqlm-kernel")
                with suppress(RuntimeError):  # the system gives no more threads: this one does their share
                    helper.start()

    def _make_room(self) -> None:
        """Size everything for the tokens to come. A generous `max_new_tokens` costs no memory until it is used."""
        request, config, sampling = self._request, self._weights.config, self._request.sampling
        columns = min(request.max_length, max(self.width + _FIRST_COLUMNS, 2 * self.width))
        capacity = padded(min(columns, self._context))
        tokens = np.full((len(self._rows), columns), request.pad or 0, np.int64)
        tokens[:, : self.width] = self._tokens
        cache = aligned((*self._cache.shape[:4], capacity, config.head_dim))
        cache[..., : self._cache.shape[4], :] = self._cache
        self._tokens, self._cache = tokens, cache

        few_can_win = 16 * sampling.top_k <= config.vocab_size and not request.reads_logits
        screen = few_can_win and not self._weights.int8 and columns - self.width >= _SCREEN_AFTER
        self._program = program = Program(self._weights, cache, len(self._slots), screen)
        floats = max(QUERY_TILE * (capacity + 1 + config.head_dim), 3 * padded(config.vocab_size) + PADDING)
        self._scratch = aligned((len(self._helpers) + 1, padded(floats)))
        if self._weights.positions is None:
            positions = 1 << (capacity - 1).bit_length()
            self._rope = _rope(
                _Rotary(repr((config.rope_parameters, config.head_dim, self._context)), config), positions
            )
            self._set(cos=self._rope[0], sin=self._rope[1])
        self._set(
            capacity=capacity,
            residual=program.residual.address,
            queries=program.queries.address,
            tokens=tokens,
            token_stride=tokens.strides[0],
            ops=program.table,
            first_pass=1,
            slots_a_thread=min(program.cost // _TINY, 32),
            op_count=len(program.table) - 1,
            slot_budget=1 + _NANOSECONDS_A_CALL // program.cost,
            scratch=self._scratch,
            scratch_stride=self._scratch.strides[0],
        )

    def _set(self, **fields: np.ndarray | float) -> None:
        for name, value in fields.items():
            self._state[name] = value.ctypes.data if isinstance(value, np.ndarray) else value

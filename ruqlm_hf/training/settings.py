"""What a user may choose about a run, and the plan that fills in the rest."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch

from ruqlm_base.errors import RuqLMError
from ruqlm_base.presets import PRESETS, check_presets

from ..models.configuration import DecoderConfig
from ..presets import count_parameters, preset
from .hardware import compiling_pays, fast_dtype, has_compiler, tokens_per_second
from .recipe import choose_batch_tokens, choose_dropout

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_SECONDS, _SAMPLE_SECONDS = 600, 30  # how long a run with no budget should take
_PASSES, _FINE_TUNING_PASSES = 12, 3  # more rarely lower the held-out loss
_SHAPE_FLAGS = ("preset", "vocab_size", "strip_diacritics")


@dataclass(frozen=True)
class Settings:
    """Everything that decides a run's weights, besides its data. `None` leaves the choice to us."""

    preset: str | None = None
    tokens: int | None = None
    vocab_size: int | None = None
    strip_diacritics: bool | None = None
    context: int | None = None
    batch_size: int | None = None  # rows a step, over all processes
    learning_rate: float | None = None
    weight_decay: float | None = None
    dropout: float | None = None
    optimizer: str | None = None
    precision: str | None = None
    compile: bool | None = None
    lora: bool | None = None
    lora_rank: int | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.tokens, float) and self.tokens.is_integer():  # such as 2e6
            object.__setattr__(self, "tokens", int(self.tokens))

    def check(self, fine_tuning: bool, has_tokenizer: bool) -> None:
        """Refuse a wrong value or combination before any work is done."""
        check_presets(self.preset)
        for name, known in (("optimizer", ("muon", "adamw")), ("precision", PRECISIONS)):
            if getattr(self, name) not in (None, *known):
                raise RuqLMError(f"{flag(name)} must be one of {', '.join(known)}; not {getattr(self, name)!r}")
        ranges = dict.fromkeys(("tokens", "batch_size", "lora_rank"), (1, 10**15)) | {"context": (2, 2**16)}
        ranges_of_reals = {"learning_rate": (1e-12, 10**6), "weight_decay": (0, 100), "dropout": (0, 0.99)}
        for name, (low, high) in {**ranges, **ranges_of_reals, "seed": (0, 2**32 - 1)}.items():
            value = getattr(self, name)
            kinds = (int, float) if name in ranges_of_reals else int
            if value is not None and not (isinstance(value, kinds) and low <= value <= high):
                kind = "a number" if name in ranges_of_reals else "a whole number"
                raise RuqLMError(f"{flag(name)} must be {kind} from {low} to {high:,}; not {value!r}")
        fixed, source = (_SHAPE_FLAGS, "--from") if fine_tuning else (_SHAPE_FLAGS[1:] * has_tokenizer, "--tokenizer")
        for name in fixed:
            if getattr(self, name):
                raise RuqLMError(f"{flag(name)} cannot be combined with {source}, which already decides it")
        if fine_tuning and has_tokenizer:
            raise RuqLMError("--tokenizer cannot be combined with --from: a model only knows its own tokenizer")
        if self.lora and not fine_tuning:
            raise RuqLMError("--lora adapts a trained model; name one with --from")
        if self.lora_rank and not self.lora:
            raise RuqLMError("--lora-rank needs --lora")

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class Plan:
    """The choices made for a run. They are stored, so that a resumed run does not choose again."""

    preset: str | None
    context: int
    batch_size: int
    steps: int
    passes: float
    dropout: float
    precision: str
    compile: bool
    processes: int

    @property
    def tokens(self) -> int:
        return self.steps * self.batch_size * self.context


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def new_config(name: str, vocab_size: int, context: int | None, **overrides: Any) -> DecoderConfig:
    sized = {"max_position_embeddings": context} if context else {}
    return preset(name, vocab_size=vocab_size, **sized, **overrides)


def choose_precision(settings: Settings, device: torch.device) -> str:
    if settings.precision == "fp16" and device.type == "cpu":
        raise RuqLMError("--precision fp16 needs a GPU; on a CPU, choose fp32 or bf16")
    return settings.precision or next(name for name, dtype in PRECISIONS.items() if dtype == fast_dtype(device))


def affordable_tokens(
    config: DecoderConfig, corpus_tokens: int, device: torch.device, seconds: float = _SECONDS
) -> int:
    return int(min(seconds * tokens_per_second(config, device, fast_dtype(device)), _PASSES * corpus_tokens))


def choose_preset(settings: Settings, vocab_size: int, corpus_tokens: int, device: torch.device) -> str:
    """The largest RuqLM that trains on at least as many tokens as it has parameters, in the time that we allow."""
    chosen, *larger = (name for name in PRESETS if name.startswith("ruq"))
    for name in larger:
        config = new_config(name, vocab_size, settings.context)
        tokens = affordable_tokens(config, corpus_tokens, device)
        if min(tokens, settings.tokens or tokens) >= count_parameters(config):
            chosen = name
    return chosen


def make_plan(
    settings: Settings,
    name: str | None,
    config: DecoderConfig,
    rows: int,
    context: int,
    device: torch.device,
    processes: int,
    sample: bool,
) -> Plan:
    """Plan a run over `rows` rows of `context` tokens. `name` is the preset, or None when fine-tuning."""
    corpus_tokens = rows * context
    tokens = affordable_tokens(config, corpus_tokens, device, _SAMPLE_SECONDS if sample else _SECONDS)
    if name is None:
        tokens = min(tokens, _FINE_TUNING_PASSES * corpus_tokens)
    tokens = settings.tokens or max(tokens, 32 * context * processes)  # enough steps for a schedule
    wanted = min(choose_batch_tokens(tokens, device.type == "cpu", settings.optimizer != "adamw") / context, rows)
    batch_size = settings.batch_size or max(round(wanted / processes), 1) * processes
    if batch_size % processes:
        raise RuqLMError(f"--batch-size {batch_size} does not divide among {processes} processes")
    steps = math.ceil(tokens / (batch_size * context))
    passes = steps * batch_size / rows
    dropout = choose_dropout(passes) if settings.dropout is None else settings.dropout
    precision, compiled = choose_precision(settings, device), settings.compile
    if compiled is None:
        compiled = not settings.lora and compiling_pays(config, tokens / processes, device, PRECISIONS[precision])
    elif compiled and not has_compiler():
        raise RuqLMError("--compile needs Linux and a C++ compiler, g++; leave it out")
    return Plan(name, context, batch_size, steps, passes, dropout, precision, compiled, processes)

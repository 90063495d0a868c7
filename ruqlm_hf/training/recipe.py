"""The training settings, as a rule of the model's size, the token budget and the passes over the data."""

import math
from dataclasses import dataclass
from typing import Literal

from torch import nn

Start = Literal["scratch", "trained", "adapter"]

WARMUP_SHARE = 0.03
DECAY_SHARE = 0.5  # the rate falls linearly to 0 over this last share of the steps
_FINE_TUNING_DIVISOR = 6


@dataclass(frozen=True)
class Recipe:
    learning_rate: float  # of the blocks' matrices
    embedding_learning_rate: float  # of the rest, beside Muon
    weight_decay: float
    embedding_weight_decay: float
    adam_beta1: float
    warmup_steps: float = WARMUP_SHARE


def choose_batch_tokens(tokens: float, on_cpu: bool, muon: bool = True) -> int:
    """Tokens a step. A short run needs many steps more than it needs quiet gradients; a GPU needs work to do."""
    ideal = _ideal_batch_tokens(tokens) / (1 if muon else 4)
    return max(2 ** round(math.log2(ideal)), 512 if on_cpu else 4096)


def choose_recipe(width: int, tokens: float, batch_tokens: int, passes: float, start: Start, muon: bool) -> Recipe:
    if start == "adapter":
        return Recipe(2e-3, 2e-3, 0.0, 0.0, 0.9)
    if muon:
        scale = min(math.sqrt(batch_tokens / _ideal_batch_tokens(tokens)), 1.5)  # noisier gradients, smaller steps
        rates = [0.011 * (64 / width) ** 0.25 * scale, 0.045 * (64 / width) ** 0.85 * scale]
    else:
        rates = [0.0025 * (64 / width) ** 0.9] * 2
    if start == "trained":
        rates = [rate / _FINE_TUNING_DIVISOR for rate in rates]
    # Text seen again and again gets memorised, so the weights should forget a share of each pass before the next.
    forgotten = 0.15 * math.log2(max(passes, 1)) * (start == "scratch")
    steps_per_pass = tokens / batch_tokens / passes
    decay, embedding_decay = (min(forgotten / (rate * steps_per_pass), 1.0) for rate in rates)
    return Recipe(rates[0], rates[1], max(decay, 0.05), embedding_decay, 0.6 if muon else 0.9)


def choose_dropout(passes: float) -> float:
    """Until the text has been seen several times, dropout only slows learning."""
    return 0.0 if passes <= 5 else 0.1 if passes <= 10 else 0.2


def _ideal_batch_tokens(tokens: float) -> float:
    return 1.5 * math.sqrt(tokens)


def starting_point(model: nn.Module) -> Start:
    """Weights count as trained if they were loaded, or if a norm's gain has moved from the 1 that it starts at."""
    if getattr(model, "peft_config", None):
        return "adapter"
    for name, weight in model.named_parameters():
        moved = name.endswith("norm.weight") and bool((weight != 1).any())
        if moved or getattr(weight, "_is_hf_initialized", False):
            return "trained"
    return "scratch"

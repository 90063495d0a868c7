"""The training settings, as a rule of the model's size, the token budget and the passes over the data."""

import math
from dataclasses import dataclass
from typing import Literal

from torch import nn

Start = Literal["scratch", "trained", "adapter"]

WARMUP_SHARE = 0.03
DECAY_SHARE = 0.5  # the rate falls linearly to 0 over this last share of the steps


@dataclass(frozen=True)
class Recipe:
    learning_rate: float  # of the blocks' matrices
    embedding_learning_rate: float  # of the rest, beside Muon
    weight_decay: float
    adam_beta1: float = 0.9
    warmup_steps: float = WARMUP_SHARE


def choose_batch_tokens(tokens: float, on_cpu: bool) -> int:
    """Tokens a step. A short run needs many steps more than it needs quiet gradients; a GPU needs work to do."""
    return max(2 ** round(math.log2(1.5 * math.sqrt(tokens))), 512 if on_cpu else 4096)


def choose_recipe(width: int, tokens: float, batch_tokens: int, passes: float, start: Start, muon: bool) -> Recipe:
    noise = min(math.sqrt(batch_tokens / (1.5 * math.sqrt(tokens))), 1.5)  # a smaller batch takes smaller steps
    if start == "adapter":
        return Recipe(2e-3, 2e-3, 0.0)
    if muon:
        rate, embedding_rate = 0.007 * noise, 0.02 * (64 / width) ** 0.5 * noise
    else:
        rate = embedding_rate = 0.003 * (64 / width) ** 0.45
    if start == "trained":
        return Recipe(rate / 5, embedding_rate / 5, 0.0)
    return Recipe(rate, embedding_rate, 0.05, 0.7 if muon else 0.9)


def choose_dropout(parameters: int, corpus_tokens: int, passes: float) -> float:
    return 0.0 if passes <= 4 else 0.1


def starting_point(model: nn.Module) -> Start:
    """Weights count as trained if they were loaded, or if a norm's gain has moved from the 1 that it starts at."""
    if getattr(model, "peft_config", None):
        return "adapter"
    for name, weight in model.named_parameters():
        moved = name.endswith("norm.weight") and bool((weight != 1).any())
        if moved or getattr(weight, "_is_hf_initialized", False):
            return "trained"
    return "scratch"

"""RoPE's frequencies, which an exported model carries in place of a table."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


def rope_frequencies(config: PreTrainedConfig) -> tuple[Tensor, float]:
    """Each pair's angle at position 1, and the gain on cosines and sines."""
    if (kind := config.rope_parameters["rope_type"]) != "default":
        return ROPE_INIT_FUNCTIONS[kind](config, "cpu")
    return 1.0 / config.rope_theta ** (torch.arange(0, config.head_dim, 2) / config.head_dim), 1.0

"""Rotary position embedding. No table is stored, so none can be rounded, left unloaded or go stale."""

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .configuration import DecoderConfig

Rotation = tuple[Tensor, Tensor]


def rope_frequencies(config: DecoderConfig, device: torch.device | None = None) -> tuple[Tensor, float]:
    """Each pair's angle a position, [head_dim / 2], and the gain that a scaling puts on the rotated vectors."""
    kind = config.rope_parameters["rope_type"]
    if kind != "default":
        return ROPE_INIT_FUNCTIONS[kind](config, device)
    pairs = torch.arange(0, config.head_dim, 2, dtype=torch.float32, device=device)
    return 1.0 / config.rope_theta ** (pairs / config.head_dim), 1.0


def rope_table(config: DecoderConfig, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The cosine and sine of each pair's angle, in fp32: [..., head_dim / 2]."""
    frequencies, gain = rope_frequencies(config, positions.device)
    angles = positions[..., None].float() * frequencies  # a product, as autocast would round a matmul
    return angles.cos() * gain, angles.sin() * gain


def rotation(config: DecoderConfig, positions: Tensor, dtype: torch.dtype) -> Rotation:
    """The table as `rotate` takes it: [batch, tokens, 1, head_dim], with the sine's sign folded in."""
    cos, sin = rope_table(config, positions[..., None])
    return torch.cat((cos, cos), -1).to(dtype), torch.cat((-sin, sin), -1).to(dtype)


def rotate(x: Tensor, by: Rotation) -> Tensor:
    """Turn each pair (x[i], x[i + head_dim / 2]) of x: [batch, tokens, heads, head_dim]."""
    cos, sin = by
    first, second = x.chunk(2, -1)
    return (x * cos).add_(torch.cat((second, first), -1) * sin)  # unfused, to round as the native code and Llama do

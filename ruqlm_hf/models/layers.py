"""The layers of both architectures."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .configuration import DecoderConfig
from .rotary import Rotation, rotate


def product_dtype(x: Tensor) -> torch.dtype:
    """The precision in which a matrix product with x will run."""
    device = x.device.type
    autocast = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocast else x.dtype


class RMSNorm(nn.RMSNorm):
    """Applies its gain in fp32 too, as the native code does. Llama rounds first."""

    def forward(self, x: Tensor) -> Tensor:
        weight, wide = self.weight, torch.promote_types(x.dtype, torch.float32)
        if x.dtype == weight.dtype == wide:  # even an idle cast shows in a small model's step
            return torch.rms_norm(x, self.normalized_shape, weight, self.eps)
        return torch.rms_norm(x.to(wide), self.normalized_shape, weight.to(wide), self.eps).to(x.dtype)


def residual_linear(config: DecoderConfig, inputs: int) -> nn.Linear:
    """A projection into the residual stream. It starts smaller in a deeper model, to hold that stream's variance."""
    linear: Any = nn.Linear(inputs, config.hidden_size, bias=False)
    linear.init_scale = (2 * config.num_hidden_layers) ** -0.5
    return linear


class SwiGLU(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = residual_linear(config, config.intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class GeluMLP(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = residual_linear(config, config.intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.gelu(self.up_proj(x)))


def eager_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float, dropout: float, **_: Any
) -> tuple[Tensor, Tensor]:
    """Attention that also returns its probabilities. Inputs are [batch, heads, tokens, head_dim]."""
    key, value = (x.repeat_interleave(module.num_key_value_groups, dim=1) for x in (key, value))
    scores = (query * scaling @ key.mT).to(torch.promote_types(query.dtype, torch.float32))
    lowest = torch.finfo(scores.dtype).min  # finite, so a row that sees nothing gives no NaN
    scores = scores.masked_fill(~mask, lowest) if mask.dtype == torch.bool else (scores + mask).clamp(min=lowest)
    weights = F.dropout(scores.softmax(-1).to(value.dtype), dropout)
    return (weights @ value).transpose(1, 2), weights


class Attention(nn.Module):
    is_causal = True

    def __init__(self, config: DecoderConfig, layer_idx: int) -> None:
        super().__init__()
        self.config, self.layer_idx, self.head_dim = config, layer_idx, config.head_dim
        self.num_key_value_groups = config.num_attention_heads // config.num_key_value_heads
        width, kv_width = config.hidden_size, config.num_key_value_heads * config.head_dim
        self.q_proj = nn.Linear(width, width, bias=False)
        self.k_proj = nn.Linear(width, kv_width, bias=False)
        self.v_proj = nn.Linear(width, kv_width, bias=False)
        self.o_proj = residual_linear(config, width)
        self.dropout = nn.Dropout(config.dropout)  # a module, so that tools which switch dropout off find it

    def forward(
        self, x: Tensor, mask: Tensor | None, rotation: Rotation | None, cache: Cache | None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        q, k, v = (proj(x).unflatten(-1, (-1, self.head_dim)) for proj in (self.q_proj, self.k_proj, self.v_proj))
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # [batch, heads, tokens, head_dim]
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention)
        dropout = self.dropout.p if self.training else 0.0
        mixed, weights = attend(self, q, k, v, mask, scaling=self.head_dim**-0.5, dropout=dropout, **kwargs)
        return self.o_proj(mixed.flatten(2)), weights


class Block(GradientCheckpointingLayer):
    def __init__(self, config: DecoderConfig, layer_idx: int, norm: type[nn.Module], mlp: type[nn.Module]) -> None:
        super().__init__()
        self.input_layernorm = norm(config.hidden_size, eps=config.norm_eps)
        self.self_attn = Attention(config, layer_idx)
        self.post_attention_layernorm = norm(config.hidden_size, eps=config.norm_eps)
        self.mlp = mlp(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, **kwargs: Any) -> Tensor:
        dtype = product_dtype(x)  # cast once here, or autocast makes and keeps a copy for each projection
        x = x + self.dropout(self.self_attn(self.input_layernorm(x).to(dtype), **kwargs)[0])
        return x + self.dropout(self.mlp(self.post_attention_layernorm(x).to(dtype)))

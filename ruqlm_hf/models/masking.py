"""Which position each token has, and which tokens it may see."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache
from transformers.masking_utils import create_causal_mask

from .configuration import DecoderConfig


def _columns(embeds: Tensor, cache: Cache | None) -> Tensor:
    """Where the new tokens stand in the row, after the cached ones."""
    return torch.arange(embeds.shape[1], device=embeds.device) + (0 if cache is None else cache.get_seq_length())


def default_positions(embeds: Tensor, attention_mask: Tensor | None, cache: Cache | None) -> Tensor:
    """Count real tokens only, so that padding moves nothing: [batch or 1, tokens]."""
    columns = _columns(embeds, cache)
    if attention_mask is None or attention_mask.ndim != 2:
        return columns[None]
    return (attention_mask.to(embeds.device).long().cumsum(-1)[:, columns] - 1).clamp(min=0)


def causal_mask(
    config: DecoderConfig,
    inputs_embeds: Tensor,
    attention_mask: Tensor | None,
    cache: Cache | None,
    position_ids: Tensor | None,
    **_: object,
) -> Tensor | None:
    """Hide the future, padding and earlier documents. A 4D mask is the caller's own, and is used as it is."""
    if position_ids is None or (attention_mask is not None and attention_mask.ndim != 2):
        return create_causal_mask(config, inputs_embeds, attention_mask, cache)

    columns = _columns(inputs_embeds, cache)
    if attention_mask is None:
        real, rank = torch.ones_like(columns, dtype=torch.bool)[None], columns[None]
    else:
        attention_mask = attention_mask.to(columns.device, torch.bool)
        real, rank = attention_mask[:, columns], attention_mask.cumsum(-1)[:, columns] - 1
    # A document starts at an unmasked position 0. The first new token's position tells of a start inside the cache.
    tells_start = real & ((position_ids == 0) | (real.cumsum(-1) == 1))
    start = torch.where(tells_start, rank - position_ids, 0).clamp(min=0)  # as a rank among the real tokens
    if not torch.compiler.is_compiling() and not start.any():
        return create_causal_mask(config, inputs_embeds, attention_mask, cache)

    mask = create_causal_mask(config, inputs_embeds, attention_mask, cache, allow_is_causal_skip=False)
    if mask is None:  # this attention implementation takes no mask, and reads `position_ids` itself
        return None
    keys = mask.shape[-1]
    if attention_mask is None:
        key_rank = torch.arange(keys, device=mask.device)[None]
    else:
        key_rank = F.pad(attention_mask, (0, keys - attention_mask.shape[1])).cumsum(-1) - 1
    earlier = key_rank[:, None, None, :] < start.cummax(-1).values[:, None, :, None]
    return mask & ~earlier if mask.dtype == torch.bool else mask.masked_fill(earlier, torch.finfo(mask.dtype).min)

"""Causal attention as batched matrix products over blocks of queries, for whole rows on a CPU.

At these head sizes it runs several times faster than torch's fused CPU kernel, and it skips the keys of earlier
documents where a mask would only hide them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

BLOCK = 128
_NAME = "ruqlm_blocks"


class Block(NamedTuple):
    queries: slice
    keys: slice
    bias: Tensor  # [batch or 1, 1, queries, keys]: 0 where a key is seen, and -inf where it is not


class _Shared:
    """What the first layer plans for all. The compiler would look into a bare list, and compile that layer apart."""

    blocks: list[Block] | None = None


@contextmanager
def blockwise(model: PreTrainedModel) -> Iterator[dict[str, Any]]:
    """Use this attention for one call of `model`, which must pass the yielded keywords and no cache."""
    config = model.config
    before, config._attn_implementation_internal = config._attn_implementation, _NAME
    try:
        yield {"attention_mask": None, "shared": _Shared()}
    finally:
        config._attn_implementation_internal = before


def _plan(positions: Tensor, dtype: torch.dtype) -> Iterator[Block]:
    columns = torch.arange(positions.shape[1])
    starts = torch.where(positions == 0, columns, 0).cummax(-1).values  # where each token's document begins
    # Row i of this view hides the keys before column i: whole rows are copied, far quicker than comparing elements.
    steps = torch.zeros(2 * len(columns), dtype=dtype)
    steps[: len(columns)] = -torch.inf
    before = steps.unfold(0, len(columns), 1)
    future = torch.full((BLOCK, BLOCK), -torch.inf, dtype=dtype).triu(1)
    for first in range(0, len(columns), BLOCK):
        queries = slice(first, min(first + BLOCK, len(columns)))
        keys = slice(int(starts[:, first].min()) // BLOCK * BLOCK, queries.stop)
        size = queries.stop - first
        bias = before[:, keys].index_select(0, len(columns) - starts[:, queries].flatten())
        bias = bias.view(len(positions), 1, size, -1)
        bias[..., -size:] += future[:size, :size]
        yield Block(queries, keys, bias)


class _BlockAttention(torch.autograd.Function):
    """Inputs are [batch, heads, tokens, head_dim]; the output is [batch, tokens, heads, head_dim]."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, blocks: list[Block], scale: float, dropout: float) -> Tensor:
        output = q.new_empty(q.transpose(1, 2).shape)
        q, saved = q * scale, []
        for queries, keys, bias in blocks:
            asking, asked, values = (
                q[:, :, queries].contiguous(),
                k[:, :, keys].contiguous(),
                v[:, :, keys].contiguous(),
            )
            weights = (asking @ asked.mT).add_(bias).softmax(-1)
            kept = torch.empty_like(weights).bernoulli_(1 - dropout).div_(1 - dropout) if dropout else None
            output[:, queries] = ((weights if kept is None else weights * kept) @ values).transpose(1, 2)
            saved += [asking, asked, values, weights, kept]
        ctx.save_for_backward(*saved)
        ctx.blocks, ctx.scale = blocks, scale
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        output_grad = output_grad.transpose(1, 2)
        q_grad, k_grad, v_grad = (
            torch.empty_like(output_grad),
            *(output_grad.new_zeros(output_grad.shape) for _ in "kv"),
        )
        saved = ctx.saved_tensors
        for index, (queries, keys, _) in enumerate(ctx.blocks):
            asking, asked, values, weights, kept = saved[5 * index : 5 * index + 5]
            grad = output_grad[:, :, queries].contiguous()
            weights_grad = grad @ values.mT if kept is None else (grad @ values.mT).mul_(kept)
            scores_grad = torch._softmax_backward_data(weights_grad, weights, -1, weights.dtype)
            q_grad[:, :, queries] = scores_grad @ asked
            k_grad[:, :, keys].add_(scores_grad.mT @ asking)
            v_grad[:, :, keys].add_((weights if kept is None else weights * kept).mT @ grad)
        return q_grad.mul_(ctx.scale), k_grad, v_grad, None, None, None


@torch.compiler.disable
def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    scaling: float,
    dropout: float,
    position_ids: Tensor,
    shared: _Shared,
    **_: Any,
) -> tuple[Tensor, None]:
    shared.blocks = shared.blocks or list(_plan(position_ids, query.dtype))
    if module.num_key_value_groups > 1:
        key, value = (x.repeat_interleave(module.num_key_value_groups, dim=1) for x in (key, value))
    return _BlockAttention.apply(query, key, value, shared.blocks, scaling, dropout), None


AttentionInterface.register(_NAME, _attend)

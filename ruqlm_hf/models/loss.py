"""Cross-entropy: from logits, or straight from hidden states without ever holding all the logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .layers import product_dtype

IGNORED = -100


def next_tokens(labels: Tensor) -> Tensor:
    """What each position must predict."""
    return F.pad(labels[..., 1:], (0, 1), value=IGNORED)


def average(total: Tensor, targets: Tensor, count: Tensor | int | None) -> Tensor:
    """Divide by Trainer's count over all accumulated batches, or else by this batch's. No targets give 0."""
    count = (targets != IGNORED).sum() if count is None else torch.as_tensor(count)
    return total / count.to(total.device).clamp(min=1)


def summed_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    wide = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(wide, targets.flatten().to(logits.device), ignore_index=IGNORED, reduction="sum")


def fused_cross_entropy(head: nn.Module, hidden: Tensor, targets: Tensor) -> Tensor:
    """`summed_cross_entropy(head(hidden), targets)`, a few rows at a time and on the scored positions only."""
    scored = (targets != IGNORED).to(hidden.device)
    hidden, targets = hidden[scored], targets.to(hidden.device)[scored]
    rows = 512 if hidden.is_cpu else 8192  # on a CPU, a chunk's logits then stay in the cache
    bare = type(head) is nn.Linear and head.bias is None and "forward" not in vars(head)
    if bare and not (head._forward_hooks or head._forward_pre_hooks) and product_dtype(hidden) != torch.float16:
        return _LinearCrossEntropy.apply(hidden, head.weight, targets, rows, torch.is_grad_enabled())
    # An adapted or hooked head has to be called, and fp16 gradients need the loss scale, known only going backward.
    chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
    losses = [checkpoint(lambda x, y: summed_cross_entropy(head(x), y), x, y, use_reentrant=False) for x, y in chunks]
    return torch.stack(losses).sum()


class _LinearCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients at once, while its logits are at hand, so that nothing is computed twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, rows: int, grad: bool) -> Tensor:
        dtype = product_dtype(hidden)
        wide = torch.promote_types(dtype, torch.float32)
        x, w = hidden.to(dtype), weight.to(dtype)
        chances = x.new_empty(len(x), dtype=wide)  # of the wanted tokens
        x_grad = torch.empty_like(x) if grad and ctx.needs_input_grad[0] else None
        w_grad = torch.zeros_like(w, dtype=wide) if grad and ctx.needs_input_grad[1] else None
        for start in range(0, len(x), rows):
            part = slice(start, start + rows)
            chunk = x[part]
            wanted = torch.arange(len(chunk), device=x.device), targets[part]
            logits = F.linear(chunk, w)
            error = torch.softmax(logits, -1, out=logits)
            chances[part] = error[wanted]
            error[wanted] -= 1
            if x_grad is not None:
                torch.mm(error, w, out=x_grad[part])
            if w_grad is not None:
                w_grad += error.T @ chunk
        tiny = chances < 1e-30  # these may have underflowed, so their loss is taken from their logits
        total = summed_cross_entropy(x[tiny] @ w.T, targets[tiny]) - chances[~tiny].log().sum()
        ctx.save_for_backward(None if x_grad is None else x_grad.to(hidden.dtype), w_grad)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if grad is None else grad * scale for grad in ctx.saved_tensors), None, None, None

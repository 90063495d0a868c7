"""Muon for the blocks' matrices and AdamW for the rest, as one optimizer."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring every singular value near 1, by five Newton-Schulz steps on [count, rows, columns]."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-12)
    x = x.to(dtype)
    for _ in range(5):
        gram = x.mT @ x if tall else x @ x.mT  # the smaller of the two
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        polynomial.diagonal(dim1=1, dim2=2).add_(3.4445)
        x = x @ polynomial if tall else polynomial @ x
    return x.float()


class Muon(torch.optim.Optimizer):
    """Groups marked `muon=True` take orthogonalised momentum, evened out between rows. Other groups take AdamW."""

    def __init__(
        self, groups: list[dict[str, Any]], momentum: float, betas: tuple[float, float], eps: float, bf16: bool = False
    ) -> None:
        defaults = {"muon": False, "momentum": momentum, "betas": betas, "eps": eps, "weight_decay": 0.0, "bf16": bf16}
        super().__init__(groups, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if group["muon"]:
                by_shape = defaultdict(list)
                for weight in weights:
                    by_shape[weight.shape, weight.device].append(weight)
                for batch in by_shape.values():
                    self._muon_step(batch, group)
            elif weights:
                self._adamw_step(weights, group)
        return loss

    def _muon_step(self, weights: list[Any], group: dict[str, Any]) -> None:
        rows, columns = weights[0].shape
        momenta = self._buffers(weights, "momentum", torch.zeros_like)
        row_powers = self._buffers(weights, "row_power", lambda weight: weight.new_zeros(rows, 1))
        grads = [weight.grad for weight in weights]
        torch._foreach_lerp_(momenta, grads, 1 - group["momentum"])
        ahead = torch.stack(torch._foreach_lerp(grads, momenta, group["momentum"])).float()
        update = orthogonalise(ahead, torch.bfloat16 if group["bf16"] else torch.float32)

        # An orthogonal matrix can still starve some neurons: divide each row by its running size, keeping the total.
        power = torch.linalg.vector_norm(update, dim=2, keepdim=True).square()
        running = torch.stack(row_powers).float().lerp_(power, 0.05)
        torch._foreach_copy_(row_powers, running.unbind())
        inverse = (running + 1e-12).reciprocal()
        total = power.sum(1, keepdim=True) / ((power * inverse).sum(1, keepdim=True) + 1e-12)
        update *= (inverse * total).sqrt()

        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(weights, update.unbind(), alpha=-group["lr"] * max(1, rows / columns) ** 0.5)

    def _adamw_step(self, weights: list[Any], group: dict[str, Any]) -> None:
        adamw(
            weights,
            [weight.grad for weight in weights],
            self._buffers(weights, "exp_avg", torch.zeros_like),
            self._buffers(weights, "exp_avg_sq", torch.zeros_like),
            [],
            self._buffers(weights, "step", lambda weight: weight.new_zeros((), dtype=torch.float32)),
            fused=weights[0].is_cpu or weights[0].is_cuda,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )

    def _buffers(self, weights: list[Tensor], name: str, make: Callable[[Tensor], Tensor]) -> list[Tensor]:
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = make(weight)
        return [self.state[weight][name] for weight in weights]


def split_parameters(model: nn.Module) -> tuple[list[nn.Parameter], list[nn.Parameter], list[nn.Parameter]]:
    """What is trained, as the blocks' matrices, the other matrices (embeddings, heads, adapters), and the vectors."""
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    matrices = {name: weight for name, weight in trained.items() if weight.ndim == 2}
    in_blocks = {name for name in matrices if name.endswith(("_proj.weight", "_proj.base_layer.weight"))}
    return (
        [weight for name, weight in matrices.items() if name in in_blocks],
        [weight for name, weight in matrices.items() if name not in in_blocks],
        [weight for name, weight in trained.items() if name not in matrices],
    )

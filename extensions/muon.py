"""Muon (Keller Jordan, 2024): momentum, with each matrix's update made orthogonal.

PyTorch's own always works in bf16, which many CPUs emulate at a crawl.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class Muon(torch.optim.Optimizer):
    def __init__(
        self, params: Iterable[Any], lr: float, weight_decay: float, dtype: torch.dtype, steps: int = 5
    ) -> None:
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay, momentum=0.9))
        self.dtype = dtype  # of the Newton-Schulz steps
        self.steps = steps

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    update = self._direction(weight, weight.grad, group["momentum"])
                    size = 0.2 * max(weight.shape) ** 0.5  # that of an AdamW update, so one learning rate serves both
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.add_(update, alpha=-group["lr"] * size)

    def _direction(self, weight: Tensor, gradient: Tensor, momentum: float) -> Tensor:
        average = self.state[weight].setdefault("average", torch.zeros_like(weight))
        average.lerp_(gradient, 1 - momentum)
        nesterov = gradient.lerp(average, momentum)
        update = _orthogonalise(nesterov.to(self.dtype), self.steps)
        if self.steps < 5:  # too few to make it orthogonal, and so to know its size
            update = update * (min(weight.shape) ** 0.5 / (update.norm() + 1e-7))
        return update


def _orthogonalise(matrix: Tensor, steps: int) -> Tensor:
    """Newton-Schulz steps, which push every singular value towards 1. On a CPU, five cost more than a small batch."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T, steps).T
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(steps):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.addmm(x, polynomial, x, beta=3.4445)
    return x

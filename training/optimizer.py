"""The drafter works in the target's dtype. The optimiser keeps its fp32 weights, each on one rank only.

An update is mostly smaller than bf16's last bit, so it is added to the fp32 master, and the working weight is rounded
from that. Nothing is cast during a pass, and at 27B a rank holds 5.6 GiB less than with fp32 weights and gradients.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from extensions.muon import Muon
from model import Drafter
from training.ranks import Ranks


class Optimizer:
    """Give it a drafter in fp32. It leaves that in the target's dtype."""

    def __init__(self, drafter: Drafter, settings: Any, ranks: Ranks) -> None:
        matrices = [module.weight for module in drafter.modules() if isinstance(module, nn.Linear)]
        codebooks = [parameter for name, parameter in drafter.named_parameters() if name.endswith("codebook")]
        others = [parameter for parameter in drafter.parameters() if parameter not in {*matrices, *codebooks}]
        adamw = partial(torch.optim.AdamW, betas=(0.9, 0.95), weight_decay=0.0, fused=True)  # makes no copies
        muon = partial(Muon, dtype=drafter.target.dtype, steps=settings.muon_steps)
        for_matrices = partial(muon if settings.optimizer == "muon" else adamw, weight_decay=settings.weight_decay)
        kinds: Any = [(matrices, for_matrices, 1.0), (others, adamw, 1.0), (codebooks, adamw, settings.codebook_boost)]
        self.parts = {
            ranks.shard(MasterWeights, some, inner=inner, lr=0.0): boost for some, inner, boost in kinds if some
        }
        for parameter in drafter.parameters():
            parameter.data = parameter.data.to(drafter.target.dtype)
            if parameter.requires_grad:  # from the start, so that DDP makes it a view of a bucket and not a copy
                parameter.grad = torch.zeros_like(parameter)

    def step(self, learning_rate: float) -> None:
        for part, boost in self.parts.items():
            part.param_groups[0]["lr"] = learning_rate * boost
            part.step()

    def share(self) -> Iterator[tuple[Tensor, Tensor, dict[str, Any]]]:
        """Each parameter that this rank updates, with its master and the optimiser's state for it."""
        for part in self.parts:
            local: Any = getattr(part, "optim", part)  # inside a sharded one
            for weight, master in local.masters.items():
                yield weight, master, local.inner.state[master]


class MasterWeights(torch.optim.Optimizer):
    def __init__(self, parameters: Any, inner: Callable, lr: float) -> None:
        super().__init__(parameters, dict(lr=lr))
        self.masters = {weight: weight.detach() for weight in self.param_groups[0]["params"]}
        self.inner = inner([{"params": list(self.masters.values())}], lr=lr)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self.inner.param_groups[0]["lr"] = self.param_groups[0]["lr"]
        for weight, master in self.masters.items():  # one at a time, so that no second set of gradients exists
            if weight.grad is not None:
                master.grad = weight.grad.float()
                self.inner.step()
                master.grad = None
                weight.copy_(master)

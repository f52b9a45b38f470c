"""The drafter works in the target's dtype. The optimiser keeps its fp32 master weights, each on one rank only.

An update is mostly smaller than bf16's last bit, so it is added to the fp32 master, and the working weight is rounded
from that. Nothing is cast during a pass, and at 27B a rank holds 5.6 GiB less than with fp32 weights and gradients.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from configurator import Settings
from model import Drafter
from training.ranks import Ranks


class Optimizer:
    """Takes a drafter in fp32, and casts it to the dtype that it trains in."""

    def __init__(self, drafter: Drafter, settings: Settings, ranks: Ranks) -> None:
        dtype = drafter.target.dtype
        if dtype == torch.float16:  # as an AWQ target is on CUDA. Gradients would overflow in it
            dtype = torch.float32 if settings.dtype == "float32" else torch.bfloat16

        linear_weights = {module.weight for module in drafter.modules() if isinstance(module, nn.Linear)}
        matrices, codebooks, others = [], [], []
        for name, parameter in drafter.named_parameters():
            if parameter in linear_weights:
                matrices.append(parameter)
            elif name.endswith("codebook"):  # the tables of DFlash 2's selector
                codebooks.append(parameter)
            else:
                others.append(parameter)

        adamw = partial(torch.optim.AdamW, betas=(0.9, 0.95), weight_decay=0.0, fused=True)  # fused makes no copies
        for_matrices: Callable[..., torch.optim.Optimizer] = partial(adamw, weight_decay=settings.weight_decay)
        if settings.optimizer == "muon":
            from extensions.muon import Muon

            for_matrices = partial(Muon, dtype=dtype, steps=settings.muon_steps, weight_decay=settings.weight_decay)
        groups = [(matrices, for_matrices, 1.0), (others, adamw, 1.0), (codebooks, adamw, settings.codebook_boost)]
        self.boosts = {  # for each group's optimiser, the factor on the learning rate
            ranks.shard(MasterWeights, parameters, inner=inner, lr=0.0): boost
            for parameters, inner, boost in groups
            if parameters
        }

        for tensor in (*drafter.parameters(), *drafter.buffers()):
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(dtype)
            if tensor.requires_grad:  # from the start, so that DDP makes the gradient a view of a bucket and no copy
                tensor.grad = torch.zeros_like(tensor)

    def step(self, learning_rate: float) -> None:
        for optimizer, boost in self.boosts.items():
            optimizer.param_groups[0]["lr"] = learning_rate * boost
            optimizer.step()

    def share(self) -> Iterator[tuple[Tensor, Tensor, dict[str, Any]]]:
        """Each parameter that this rank updates, with its master and the optimiser's state for it."""
        for optimizer in self.boosts:
            local: Any = getattr(optimizer, "optim", optimizer)  # a sharded optimiser wraps this rank's own
            for weight, master in local.masters.items():
                yield weight, master, local.inner.state[master]


class MasterWeights(torch.optim.Optimizer):
    """Runs the `inner` optimiser on the parameters' fp32 data, which stays here when the parameters are cast."""

    def __init__(self, parameters: Iterable[Any], inner: Callable[..., torch.optim.Optimizer], lr: float) -> None:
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

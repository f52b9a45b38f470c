"""Faster stand-ins for a drafter's layers, for decoding.

The drafter itself is never copied, so an edited one runs as it was written. Only inside `with packed:` do its plain
linear layers multiply by copies in the CPU's own layout (target/x86.py). Their `.weight` stays what it was.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch.nn.functional as F
from torch import nn

from common.graphs import compiled
from model import Drafter
from target import x86
from target.inspection import hooks_of, weights_checksum


class Packed(AbstractContextManager):
    def __init__(self, drafter: Drafter) -> None:
        target = drafter.target
        linears = _packable_linears(drafter)
        self.forwards: dict[nn.Module, Callable] = {
            each: x86.packed(each.weight, each.bias).forward for each in linears
        }
        self.compiled_layers = {}
        if target.compile and not drafter.training:
            self.compiled_layers = {layer: compiled(layer.forward) for layer in drafter.layers if _is_untouched(layer)}

        self.common_head: Callable | None = None  # for the shortlist's first ids
        if 0 < drafter.config.shortlist < drafter.config.vocab_size:
            rows = target.head.weight[: drafter.config.shortlist]
            self.common_head = x86.packed(rows) if linears and x86.can_pack(rows) else partial(F.linear, weight=rows)
        self.codebooks = drafter.candidate_selector.codebooks() if drafter.candidate_selector else None

    def __enter__(self) -> None:
        for module, forward in (self.forwards | self.compiled_layers).items():
            vars(module)["forward"] = forward

    def __exit__(self, *_: object) -> None:
        for module in self.forwards | self.compiled_layers:
            del vars(module)["forward"]


def drafter_checksum(drafter: Drafter) -> int:
    """Changes with whatever copies and graphs are made from: weights, their addresses, hooks and settings."""
    target = drafter.target
    tensors = [*drafter.parameters(), *drafter.buffers()]
    addresses = [tensor.data_ptr() for tensor in (*tensors, target.head.weight, target.embedding.weight)]
    head_norm = float(target.head.weight[: drafter.config.shortlist].float().norm())
    settings: list[object] = [repr(drafter.config)]
    for module in drafter.modules():
        settings += map(id, [type(module), vars(module).get("forward"), *hooks_of(module)])
        settings += [value for value in vars(module).values() if isinstance(value, int | float | str)]
    return hash((weights_checksum(tensors), head_norm, *addresses, *settings))


def _packable_linears(drafter: Drafter) -> list[nn.Linear]:
    """None in training mode, where weights may change at any moment, and none for the compiler."""
    if drafter.training or drafter.target.compile:
        return []
    linears = [module for module in drafter.modules() if type(module) is nn.Linear]  # a subclass may do anything
    return [linear for linear in linears if _is_untouched(linear) and x86.can_pack(linear.weight)]


def _is_untouched(module: nn.Module) -> bool:
    """With a pre-hook or a replaced forward, a layer may multiply by something else than `.weight`."""
    return "forward" not in vars(module) and not module._forward_pre_hooks

"""The target's passes at fixed shapes, for CUDA graphs and the compiler. Each is the plain one on padded inputs."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fast.attention import checked_attention
from fast.graphs import compiled
from target import Target
from target.attention import TreePass
from target.batch import Batch
from target.decoder import Decoder, capacity_for, layers_of
from target.sampling import Sampler

SPAN_STEP = 256  # a batch's graph reads the caches to a multiple of this length


def verify(target: Target, nodes: Tensor, ancestors: Tensor, length: int) -> tuple:
    """`Target.tree_pass` after a text of this length. It reads the KV cache to the next power of two."""
    count = len(ancestors)
    size = target.padded_size(count)
    padded = np.zeros((2, size), dtype=np.int64)  # padding nodes are roots that nobody sees
    padded[:, :count] = nodes.numpy()
    visible = np.eye(size, dtype=bool)
    visible[:count, :count] = ancestors.numpy()

    span = capacity_for(length + size)
    target.decoder.reserve(span)
    function = partial(target.tree_pass, span, None)
    inputs = [torch.from_numpy(padded), torch.from_numpy(visible)]
    return _run(target, "tree pass", function, inputs, (span, target.decoder.layer_ids), slice(length, length + size))


def commit(target: Target, tree: TreePass, tapped: Tensor, path: list[int], length: int) -> Tensor:
    """Each recorded pass has a commit graph of its own, which reads that pass's memory."""
    decoder = target.decoder
    decoder.tree = tree  # a replay of the pass has not set it

    def commit_path(nodes: Tensor) -> tuple[Tensor]:
        decoder.commit(nodes)
        return (tapped[nodes],)

    size = len(tapped)
    padded = torch.tensor(path + [path[-1]] * (size - len(path)))  # the extra KV entries land past the text's end
    [kept] = _run(target, "commit", commit_path, [padded], tree, slice(length, length + size), watch=[tree])
    return kept[: len(path)].clone()


def _run(
    target: Target, name: str, function: Callable, inputs: list, key: Any, entries: slice, watch: Sequence = ()
) -> tuple:
    """A function that writes these entries of the KV cache, and the recurrent states."""
    decoder = target.decoder
    return target.graphs.run(
        name,
        function,
        *inputs,
        key=key,
        depends_on=[cache.entries.data_ptr() for cache in decoder.attention] if target.graphs.on else (),
        writes=lambda: [cache.entries[:, :, entries] for cache in decoder.attention] + decoder.states(),
        watch=lambda: [*decoder.body.modules(), *watch],
    )


def picks(sampler: Sampler, logits: Tensor, *noise: Tensor) -> Tensor:
    """The pick at every node, and at the padding. A graph cannot seed a generator, so the noise is an input."""

    def pick(*inputs: Tensor) -> tuple[Tensor]:
        return (sampler.apply_rule(*inputs),)

    size = sampler.target.padded_size(len(logits))
    [tokens] = sampler.target.graphs.run("picks", pick, logits, *noise, rows=size, depends_on=sampler.rule)
    return tokens


def step(batch: Batch, inputs: Tensor, span: int) -> Tensor:
    """`Batch.one_token`, on the idle rows too."""
    span = min(math.ceil(span / SPAN_STEP) * SPAN_STEP, batch.decoder.capacity)
    padded = torch.zeros(batch.size, 2, dtype=torch.long)
    padded[: len(inputs)] = inputs

    def one_token(inputs: Tensor) -> tuple[Tensor]:
        return (batch.one_token(span, inputs),)

    def changed() -> list[Tensor]:
        """All that a step changes, except the KV cache, whose writes are idempotent."""
        recent = [layer.recent for layer in batch.decoder.recurrent]
        return recent + [tensor for backlog in batch.backlogs for tensor in (backlog.fade, backlog.updates)]

    [logits] = batch.graphs.run("step", one_token, padded, key=span, writes=changed, watch=batch.decoder.body.modules)
    return logits[: len(inputs)]


def prepare(decoder: Decoder, compile: bool) -> None:
    """Give a GPU the attention that fills it. Compile the layers for trees; a prompt's passes have any length."""
    for cache in decoder.attention:
        if decoder.device.type != "cpu":
            cache.stand_in = checked_attention(decoder.device, cache.query_dtype)

    def forward(eager: Callable, fast: Callable, *args: Any, tree: TreePass, **kwargs: Any) -> Any:
        chosen = fast if tree.start is None else eager
        return chosen(*args, tree=tree, **kwargs)

    if compile:
        for layer in layers_of(decoder.body):
            layer.forward = partial(forward, layer.forward, compiled(layer.forward))

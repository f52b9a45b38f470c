"""Where the time of a training step goes, beside a plain step on z-lab's model class.

    python -m tools.time_step config/cpu.py
    python -m tools.time_step config/dflash.py --ranks=8      # one GPU's share of the step, without the network

Takes train.py's config files and settings. The weights and the tokens are random, and only a config.json is read.
FLOPs are those of the matrix products that run, masked and recomputed ones too.

The plain step has the same target pass, anchors, losses, precision and optimiser. It runs all of a row's anchors at
once, against the whole row under a dense mask, and keeps every activation. It has no shortlist and no selector.
"""

import importlib.util
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import configurator
from common.devices import pick_device
from common.messages import Refusal
from configurator import Settings
from data.pack import Row
from evaluation.scores import table
from model import Blocks, Drafter, Recipe, block_mask, draw_anchors, place_blocks
from target import Target
from tools.workload import Step, made_up_row, milliseconds, peak_bytes, random_target, zlab_drafter
from training.settings import check_settings
from training.setup import training_dtype

ranks = 1  # time one rank's share of the rows and of the optimiser
documents = 4  # in each row, all of one length and all answer
repeats = 3  # steps timed for each figure, which is their median
target_layers: int | None = None  # keep only this many of the target's layers
plain = True  # also run the plain step, which needs the dflash package and far more memory

PROBE_SIZES = {"cuda": (2048, 4096, 8192), "cpu": (512, 1024, 2048)}  # of the square products that measure the peak


def run_plainly(theirs: Any, drafter: Drafter, tapped: Tensor, blocks: Blocks, recipe: Recipe) -> Tensor:
    """`Drafter.run_row` on z-lab's layers."""
    tokens, _, places, starts = (part.to(tapped.device) for part in blocks[:4])
    context = torch.arange(len(tapped), device=tapped.device)
    for layer, ours in zip(theirs.layers, drafter.layers, strict=True):  # their forward takes one mask for all
        mask = {"attention_mask": block_mask(context, places, starts, ours.causal, ours.window)[None, None]}
        layer.forward = lambda layer=layer, mask=mask, **inputs: type(layer).forward(layer, **inputs | mask)
    ids = F.pad(tokens[places[:, :1]], (0, places.shape[1] - 1), value=drafter.config.mask_token_id)
    everywhere = torch.cat([context, places.flatten()])[None]  # RoPE sees only their differences
    hidden = theirs(everywhere, noise_embedding=drafter.target.embedding(ids.view(1, -1)), target_hidden=tapped[None])
    return hidden.view(*places.shape, -1)[:, 1:].contiguous()


def plain_step(target: Target, settings: Settings) -> Step:
    step = Step(target, settings.but(shortlist=0, selector_rank=0, chunk_anchors=settings.max_anchors, recompute=False))
    vars(step.drafter)["run_row"] = partial(run_plainly, zlab_drafter(step.drafter), step.drafter)
    return step


def whole(step: Step, row: Row, rows: int) -> None:
    for _ in range(rows):
        step.learn(row, step.states(row))
    step.update()


def measure(function: Callable[[], Any], device: torch.device, times: int = 1) -> Tensor:
    """The milliseconds and the GFLOP of so many calls. The counter cannot see into the CPU's fused attention."""
    backends = [SDPBackend.MATH] + [SDPBackend.EFFICIENT_ATTENTION] * (device.type == "cuda")
    with sdpa_kernel(backends), FlopCounterMode(display=False) as counter:
        function()
    return times * torch.tensor([milliseconds(function, repeats), counter.get_total_flops() / 1e9])


def report_parts(step: Step, row: Row, rows: int) -> None:
    """Each part is timed alone, forward and backward. The loss, with the head, is what the layers leave of a pass."""
    target, states, recipe = step.drafter.target, step.states(row), step.recipe
    squares = [target.head.weight.new_ones(n, n) for n in PROBE_SIZES.get(target.device.type, PROBE_SIZES["cpu"])]
    peak = max(2e-9 * len(square) ** 3 / milliseconds(partial(F.linear, square, square)) for square in squares)
    anchors = draw_anchors(row.loss_mask[0], row.lengths, recipe.max_anchors, torch.Generator().manual_seed(0))
    blocks = place_blocks(*row, None, anchors, step.drafter.config.block_size)
    parts = {"target": measure(partial(step.states, row), target.device, rows)}
    parts["drafter"] = measure(
        lambda: step.drafter.run_row(states[0][0], blocks, recipe).sum().backward(), target.device, rows
    )
    parts["loss"] = measure(partial(step.learn, row, states), target.device, rows) - parts["drafter"]
    parts["optimiser"] = measure(step.update, target.device)
    parts["whole step"] = measure(partial(whole, step, row, rows), target.device)
    lines = [
        {"part": part, "ms": float(took), "GFLOP": float(work), "% of the peak": float(100 * work / took / peak)}
        for part, (took, work) in parts.items()
    ]
    print(f"The measured peak of a matrix product is {1000 * peak:,.0f} GFLOP/s\n\n{table(lines)}")
    lines = []
    for count in sorted({math.ceil(len(anchors) * quarters / 4) for quarters in (1, 2, 3, 4)}):
        step.recipe = replace(recipe, max_anchors=count)
        lines.append({"anchors a row": count, "ms": milliseconds(partial(whole, step, row, rows), repeats)})
    print(table(lines))


def cost(name: str, build: Callable[[], Step], row: Row, rows: int) -> dict[str, Any]:
    try:
        step = build()
        run = partial(whole, step, row, rows)
        took, memory = milliseconds(run, repeats), peak_bytes(run, step.drafter.target.device)
        return {"step": name, "ms": took, "GiB beyond weights, gradients and optimiser": memory / 2**30}
    except torch.OutOfMemoryError:
        return {"step": name, "ms": "out of memory"}


def main(settings: Settings) -> None:
    check_settings(settings)
    if min(repeats, documents, ranks) < 1:
        raise Refusal("repeats, documents and ranks must be 1 or more")
    if plain and not importlib.util.find_spec("dflash"):
        raise Refusal("the plain step needs z-lab's code: pip install dflash, or give --plain=False")
    device = pick_device(settings.device)
    target = random_target(settings.target, device, training_dtype(settings.dtype, device), target_layers)
    settings = settings.but(target_layer_ids=None) if target_layers else settings  # the config's may be gone
    row, rows = made_up_row(target, settings, (1,) * documents), math.ceil(settings.rows_per_step / ranks)
    print(f"{target.name}, {target.config.num_hidden_layers} layers, {target.dtype} on {target.device}")
    print(f"A step is {rows} x {row.input_ids.numel()} tokens, in documents of {int(row.lengths[-1])}")
    report_parts(Step(target, settings), row, rows)

    steps = {"ours": partial(Step, target, settings)}
    if settings.shortlist or settings.selector_rank:
        steps["ours, with no shortlist or selector"] = partial(Step, target, settings.but(shortlist=0, selector_rank=0))
    if plain:
        steps["plain, on z-lab's class"] = partial(plain_step, target, settings)
    print(table([cost(name, build, row, rows) for name, build in steps.items()]))


if __name__ == "__main__":
    configurator.run(main, globals(), also="train.py")

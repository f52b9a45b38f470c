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
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import configurator
from common.devices import pick_device
from common.messages import Refusal
from configurator import FLAG, Settings
from data.pack import Row
from evaluation.scores import table
from model import Blocks, Drafter, Recipe, block_mask, draw_anchors, place_blocks
from target import Target
from tools.workload import Step, check_made_up_run, made_up_row, milliseconds, peak_bytes, random_target, zlab_drafter
from training.setup import training_dtype
from training.state import saved_settings

ranks = 1  # time one rank's share of the rows and of the optimiser
documents = 4  # in each row, all of one length and all answer
repeats = 3  # steps timed for each figure, which is their median
target_layers: int | None = None  # keep only this many of the target's layers
plain = True  # also run the plain step, which needs the dflash package and far more memory

PROBE_SIZES = {"cuda": (2048, 4096, 8192), "cpu": (512, 1024, 2048)}  # of the square products that measure the peak


def run_plainly(theirs: Any, drafter: Drafter, tapped: Tensor, blocks: Blocks, recipe: Recipe) -> Tensor:
    """`Drafter.run_row` on z-lab's layers: the final hidden states [A, B-1, H] of every block's slots."""
    tokens = blocks.tokens.to(tapped.device)
    places = blocks.places.to(tapped.device)  # [A, B]
    starts = blocks.starts.to(tapped.device)
    context = torch.arange(len(tapped), device=tapped.device)
    for their_layer, our_layer in zip(theirs.layers, drafter.layers, strict=True):
        mask = block_mask(context, places, starts, our_layer.causal, our_layer.window)
        their_layer.forward = partial(_forward_with_mask, their_layer, mask[None, None])
    anchors = tokens[places[:, :1]]
    block_ids = F.pad(anchors, (0, places.shape[1] - 1), value=drafter.config.mask_token_id)
    embeddings = drafter.target.embedding(block_ids.view(1, -1))
    positions = torch.cat([context, places.flatten()])  # places in the row will do, as RoPE sees only differences
    hidden = theirs(positions[None], noise_embedding=embeddings, target_hidden=tapped[None])
    return hidden.view(*places.shape, -1)[:, 1:].contiguous()


def _forward_with_mask(layer: nn.Module, mask: Tensor, **inputs: Any) -> Tensor:
    """z-lab's model passes one mask to all its layers, but a sliding layer needs another than a full one."""
    inputs["attention_mask"] = mask
    return type(layer).forward(layer, **inputs)


def plain_step(target: Target, settings: Settings) -> Step:
    step = Step(target, settings.but(shortlist=0, selector_rank=0, chunk_anchors=settings.max_anchors, recompute=False))
    step.drafter.run_row = partial(run_plainly, zlab_drafter(step.drafter), step.drafter)  # type: ignore[method-assign]
    return step


def whole(step: Step, row: Row, rows: int) -> None:
    """Run a whole step: gradients from `rows` copies of the row, and then one update."""
    for _ in range(rows):
        step.learn(row, step.states(row))
    step.update()


def measure(function: Callable[[], object], device: torch.device) -> Tensor:
    """[milliseconds, GFLOP] of one call."""
    backends = [SDPBackend.MATH]  # the counter cannot see into the CPU's fused attention
    if device.type == "cuda":
        backends.append(SDPBackend.EFFICIENT_ATTENTION)
    with sdpa_kernel(backends), FlopCounterMode(display=False) as counter:
        function()
    return torch.tensor([milliseconds(function, repeats), counter.get_total_flops() / 1e9])


def peak_gflop_per_ms(target: Target) -> float:
    """The best rate of a square matrix product, on the target's device and in its dtype."""
    rates = []
    for size in PROBE_SIZES.get(target.device.type, PROBE_SIZES["cpu"]):
        square = target.head.weight.new_ones(size, size)
        gflop = 2 * size**3 / 1e9
        rates.append(gflop / milliseconds(partial(F.linear, square, square)))
    return max(rates)


def report_parts(step: Step, row: Row, rows: int, anchors: Tensor) -> None:
    """Time each part of a step alone, forward and backward."""
    device = step.drafter.target.device
    states = step.states(row)
    tapped = states[0][0]  # [T, K*H]
    blocks = place_blocks(*row, None, anchors, step.drafter.config.block_size)
    peak = peak_gflop_per_ms(step.drafter.target)

    def run_layers() -> None:
        step.drafter.run_row(tapped, blocks, step.recipe).sum().backward()

    parts = {}
    parts["target"] = rows * measure(partial(step.states, row), device)
    parts["drafter"] = rows * measure(run_layers, device)
    layers_and_loss = rows * measure(partial(step.learn, row, states), device)
    parts["loss"] = layers_and_loss - parts["drafter"]  # with the head
    parts["optimiser"] = measure(step.update, device)
    parts["whole step"] = measure(partial(whole, step, row, rows), device)
    lines = [
        {"part": part, "ms": float(ms), "GFLOP": float(gflop), "% of the peak": float(100 * gflop / ms / peak)}
        for part, (ms, gflop) in parts.items()
    ]
    print(f"The measured peak of a matrix product is {1000 * peak:,.0f} GFLOP/s\n\n{table(lines)}")


def report_anchors(step: Step, row: Row, rows: int, most_anchors: int) -> None:
    """Time a whole step with one, two, three and four quarters of the anchors."""
    lines = []
    for count in sorted({math.ceil(most_anchors * quarters / 4) for quarters in (1, 2, 3, 4)}):
        step.recipe = replace(step.recipe, max_anchors=count)
        lines.append({"anchors a row": count, "ms": milliseconds(partial(whole, step, row, rows), repeats)})
    print(table(lines))


def report_peers(target: Target, settings: Settings, row: Row, rows: int) -> None:
    """Compare the time and the memory of our step with those of simpler ones."""
    builders = {"ours": partial(Step, target, settings)}
    if settings.shortlist or settings.selector_rank:
        without_extensions = settings.but(shortlist=0, selector_rank=0)
        builders["ours, with no shortlist or selector"] = partial(Step, target, without_extensions)
    if plain:
        builders["plain, on z-lab's class"] = partial(plain_step, target, settings)
    print(table([{"step": name, **time_and_memory(build, row, rows)} for name, build in builders.items()]))


def time_and_memory(build: Callable[[], Step], row: Row, rows: int) -> dict[str, float | str]:
    """The step is built here, so that it is freed before the next one is."""
    try:
        step = build()
        run = partial(whole, step, row, rows)
        ms = milliseconds(run, repeats)
        memory = peak_bytes(run, step.drafter.target.device)
    except torch.OutOfMemoryError:
        return {"ms": "out of memory"}
    return {"ms": ms, "GiB beyond weights, gradients and optimiser": memory / 2**30}


def main(settings: Settings) -> None:
    check_made_up_run(settings)
    settings.refuse_unused(dict.fromkeys(("data", "eval_data", "server"), "the tokens are random"))
    if min(repeats, documents, ranks) < 1:
        raise Refusal("repeats, documents and ranks must be 1 or more")
    if plain and not importlib.util.find_spec("dflash"):
        raise Refusal("the plain step needs z-lab's code: pip install dflash, or give --plain=False")
    device = pick_device(settings.device)
    target = random_target(settings.target, device, training_dtype(settings.dtype, device), target_layers)
    if target_layers and settings.origin("target_layer_ids") != FLAG:
        settings = settings.but(target_layer_ids=None)  # the layers that the config taps may have been cut off
    row = made_up_row(target, settings, (1,) * documents)  # in equal shares
    rows = math.ceil(settings.rows_per_step / ranks)
    print(f"{target.name}, {target.config.num_hidden_layers} layers, {target.dtype} on {target.device}")
    print(f"A step is {rows} x {row.input_ids.numel()} tokens, in documents of {int(row.lengths[-1])}")

    step = Step(target, settings)
    anchors = draw_anchors(row.loss_mask[0], row.lengths, step.recipe.max_anchors, torch.Generator().manual_seed(0))
    report_parts(step, row, rows, anchors)
    report_anchors(step, row, rows, len(anchors))
    del step  # its memory may be needed
    report_peers(target, settings, row, rows)


if __name__ == "__main__":
    configurator.run(main, globals(), also="train.py", stored=saved_settings)

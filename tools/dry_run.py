"""Will this run fit, and how long will it take at the least? Found with no GPU and no weights.

    python -m tools.dry_run config/ddtree.py --ranks=8
    python -m tools.dry_run config/dflash.py --ranks=8 --target=my/model --row_length=8192

Takes train.py's config files and settings, and runs the real code on tensors that have shapes but no values. Times are
floors on an H100 (tools/meter.py) for a typical row, and memory is for the worst. Above the limit, it exits with 1.
"""

import math
from collections import Counter

import torch

import configurator
from common.devices import release_memory
from common.messages import Refusal
from configurator import Settings
from evaluation.scores import table
from target import Target
from target.batch import Batch
from target.deltanet import Backlog
from tools.meter import Meter, metered
from tools.workload import Step, full_batch, made_up_row, random_target
from training.settings import check_settings

ranks = 1  # GPUs, over all nodes
allowance = 3.0  # GiB that no tensor accounts for: the CUDA context, NCCL's buffers and the kernels' workspaces
limit = 76.0  # GiB; an 80 GB card has 79.6, and the allocator loses some to fragments
mean_tokens: int | None = None  # of a conversation, for the hours; by default half of max_new_tokens, and 64 more

GIB = 2**30
ANSWERS_AT_ONCE = 24  # in an evaluation, as in training/replay.py
CURES = {
    "writing a token": "lower write_batch_size",
    "the target's pass": "lower row_length",
    "drafter and losses": "set recompute=True, add ranks, or lower max_anchors, row_length or a large chunk_anchors",
    "the update": "lower layers, or add ranks",
    "evaluation": "lower eval_prompts or eval_tokens, or add ranks",
}


def count_writing(meter: Meter, target: Target, settings: Settings) -> Counter[str]:
    """A mean step of a full batch. One in `Backlog.LENGTH` costs more."""
    batch = full_batch(target, settings)
    peak = meter.take()["peak"]
    batch.step()
    usual, batch.steps = meter.take(), Backlog.LENGTH - 1
    batch.step()
    cost = Counter({name: usual[name] + (more - usual[name]) // Backlog.LENGTH for name, more in meter.take().items()})
    return cost | Counter(peak=peak)


def count_training(meter: Meter, target: Target, settings: Settings) -> dict[str, Counter[str]]:
    step, costs = Step(target, settings), {}
    costs["the update"] = Counter(peak=meter.take()["peak"])  # with the set-up, when all the weights are in fp32
    step.update()
    costs["the update"] |= meter.take()

    row = made_up_row(target, settings)
    states = step.states(row)
    costs["the target's pass"] = meter.take()
    step.learn(row, states)
    costs["drafter and losses"] = meter.take()
    del states

    # The worst row is one document. Its first slice shares no teachers, and its other anchors see the most context.
    row = made_up_row(target, settings, (1,))
    length = row.input_ids.numel()
    count = min(settings.max_anchors, length - 1)
    first = min(count, settings.chunk_anchors)
    spacing = min(step.drafter.config.block_size, (length - 1 - count + first) // first)
    gaps = torch.tensor([1] * (count - first) + [spacing] * first)
    step.learn(row, step.states(row), anchors=(length - 1 - gaps.cumsum(0)).flip(0))
    costs["drafter and losses"] |= Counter(peak=meter.take()["peak"])

    prompts = min(ANSWERS_AT_ONCE, math.ceil(settings.eval_prompts / settings.ranks))
    Batch(target, prompts, min(length + settings.eval_tokens, target.max_length)).add(0, [0] * (length // 16), 1)
    return costs | {"evaluation": Counter(peak=meter.take()["peak"])}


def forecast(settings: Settings, layers: int | None = None) -> dict[str, Counter[str]]:
    """For each phase of a run: its kernels, flops, bytes, nanoseconds, and the peak of its memory in bytes."""
    with metered() as meter:
        target = random_target(settings.target, torch.device("meta"), settings.dtype, layers)
        costs = {} if settings.server else {"writing a token": count_writing(meter, target, settings)}
        release_memory()
        meter.take()
        return costs | count_training(meter, target, settings)


def hours(settings: Settings, costs: dict[str, Counter[str]], row_seconds: float) -> str:
    tokens = settings.conversations * min(
        settings.row_length, settings.mean_tokens or settings.max_new_tokens // 2 + 64
    )
    steps = settings.epochs * tokens / settings.row_length / settings.rows_per_step
    step = math.ceil(settings.rows_per_step / settings.ranks) * row_seconds + costs["the update"]["nanoseconds"] / 1e9
    training = step * (steps if settings.max_iters is None else settings.max_iters)
    if settings.max_minutes:
        training = min(60 * settings.max_minutes, math.inf if settings.max_iters is None else training)
    text = f"training takes {training / 3600:.1f} hours or more"
    if "writing a token" in costs and (settings.data is None or settings.regenerate):
        passes = tokens / settings.ranks / settings.write_batch_size
        text = (
            f"writing takes {passes * costs['writing a token']['nanoseconds'] / 3.6e12:.1f} hours or more, and {text}"
        )
    return f"For {settings.conversations:,} conversations of {tokens // settings.conversations:,} tokens, {text}"


def main(settings: Settings) -> None:
    check_settings(settings)
    if allowance < 0 or limit <= 0 or (mean_tokens is not None and mean_tokens < 1):
        raise Refusal("allowance must be 0 or more, and limit and mean_tokens more than 0")
    costs = forecast(settings)
    peaks = {phase: cost["peak"] / GIB + allowance for phase, cost in costs.items()}
    units = {"TFLOP": ("flops", 1e12), "GB moved": ("bytes", 1e9), "floor, ms": ("nanoseconds", 1e6)}
    lines = [
        {"": phase, "peak, GiB": peaks[phase], "kernels": cost["kernels"] or None}
        | {title: cost[name] / unit or None for title, (name, unit) in units.items()}
        for phase, cost in costs.items()
    ]
    row, worst = costs["the target's pass"] + costs["drafter and losses"], max(peaks, key=peaks.__getitem__)
    print(f"{settings.target}, one rank of {ranks}, rows of {settings.row_length} tokens\n\n{table(lines)}")
    print(hours(settings, costs, row["nanoseconds"] / 1e9))
    print(f"a row: {row['nanoseconds'] / 1e9:.2f} s or more, {row['kernels']:,} kernels, {peaks[worst]:.1f} GiB")
    if peaks[worst] > limit:
        raise Refusal(f"{worst} needs {peaks[worst]:.1f} GiB, and the limit is {limit:g}: {CURES[worst]}")


if __name__ == "__main__":
    configurator.run(main, globals(), also="train.py")

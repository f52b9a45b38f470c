"""Will this run fit, and how long will it take at the least? Found with no GPU and no weights.

    python -m tools.dry_run config/ddtree.py --ranks=8
    python -m tools.dry_run config/dflash.py --ranks=8 --target=my/model --row_length=8192

Takes train.py's config files and settings, and runs the real code on tensors that have shapes but no values. Times are
floors on an H100 (tools/meter.py) for a typical row, and memory is for the worst. Above the limit, it exits with 1.
"""

import math
from collections import Counter
from unittest.mock import patch

import torch

import configurator
from common.devices import release_memory
from common.messages import Refusal
from configurator import Settings
from ddtree import generate
from evaluation.replay import ANSWERS_AT_ONCE
from evaluation.scores import table
from fast.graphs import Graphs
from model import Drafter
from target import Target
from target.batch import Batch
from target.decoder import Decoder
from target.deltanet import Backlog
from tools.meter import Meter, metered
from tools.workload import Step, check_made_up_run, full_batch, made_up_row, random_target
from training.report import forecast_length
from training.state import saved_settings

ranks = 1  # GPUs, over all nodes
allowance = 3.0  # GiB that no tensor accounts for: the CUDA context, NCCL's buffers and the kernels' workspaces
limit = 76.0  # GiB; an 80 GB GPU has 79.6, and the allocator loses some to fragments
mean_tokens: int | None = None  # of a prompt and its answer, for the hours; by default max_new_tokens / 2 + 64
turns = 1.0  # answers in a mean conversation, for the hours; WildChat has 2.5

GIB = 2**30
NODES = 64
LENGTHS = (128, 8192)  # of the text, for a round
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
    usual = meter.take()
    batch.steps = Backlog.LENGTH - 1
    batch.step()
    dearer = meter.take()
    cost = Counter({name: usual[name] + (dearer[name] - usual[name]) // Backlog.LENGTH for name in dearer})
    return cost | Counter(peak=peak)


def worst_anchors(length: int, block_size: int, settings: Settings) -> torch.Tensor:
    """The first slice's blocks lie apart, and so share no teachers. The other anchors see the most context."""
    count = min(settings.max_anchors, length - 1)
    apart = min(count, settings.chunk_anchors)
    spacing = min(block_size, (length - 1 - count + apart) // apart)
    gaps = torch.tensor([1] * (count - apart) + [spacing] * apart)  # from the end of the row
    return (length - 1 - gaps.cumsum(0)).flip(0)


def count_training(meter: Meter, target: Target, settings: Settings) -> dict[str, Counter[str]]:
    """`a | b` of two Counters takes the larger of each count, which here is the higher peak."""
    step = Step(target, settings)
    costs = {}
    costs["the update"] = Counter(peak=meter.take()["peak"])  # with the set-up, when all the weights are in fp32
    step.update()
    costs["the update"] |= meter.take()

    row = made_up_row(target, settings)
    states = step.states(row)
    costs["the target's pass"] = meter.take()
    step.learn(row, states)
    costs["drafter and losses"] = meter.take()
    del states

    row = made_up_row(target, settings, (1,))  # the worst row is one document
    length = row.input_ids.numel()
    step.learn(row, step.states(row), anchors=worst_anchors(length, step.drafter.config.block_size, settings))
    costs["drafter and losses"] |= Counter(peak=meter.take()["peak"])

    prompts = min(ANSWERS_AT_ONCE, math.ceil(settings.eval_prompts / settings.ranks))
    capacity = min(length + settings.eval_tokens, target.max_length)
    batch = Batch(target, prompts, capacity)
    batch.add(0, [0] * (length // 16), 1)
    batch.prefill()
    costs["evaluation"] = Counter(peak=meter.take()["peak"])
    del batch
    for length in LENGTHS:
        costs[f"a round of {NODES} nodes at {length:,} tokens"] = count_round(meter, step.drafter.eval(), length)
    return costs


def count_round(meter: Meter, drafter: Drafter, length: int) -> Counter[str]:
    """At the padded shapes of CUDA graphs, as a text nears this length. Its memory is no part of a run's."""
    target = drafter.target
    target.graphs = Graphs(target.device, enabled=False, compile=True)  # which fixes the shapes, and records nothing
    length = min(length, target.max_length)
    prompt = [0] * (length - min(NODES + 32, length // 2))
    rounds = generate(target, drafter, prompt, length, tree_budget=NODES, method="ddtree")
    with patch.object(Decoder, "chunk_length", return_value=length):  # one pass is the quickest to count
        next(rounds)
    next(rounds)  # the first round also checks the draft
    meter.take()
    next(rounds)
    cost = meter.take()
    del cost["peak"]
    return cost


def forecast(settings: Settings, layers: int | None = None) -> dict[str, Counter[str]]:
    """For each phase of a run: its kernels, flops, bytes, nanoseconds, and the peak of its memory in bytes."""
    with metered() as meter:
        target = random_target(settings.target, torch.device("meta"), settings.dtype, layers)
        costs = {} if settings.server else {"writing a token": count_writing(meter, target, settings)}
        release_memory()
        meter.take()
        return costs | count_training(meter, target, settings)


def conversation_tokens(settings: Settings) -> tuple[float, float]:
    """The tokens that a mean conversation takes to write, and those of its documents, which are trained on.

    Qwen3's templates rewrite earlier turns, so each turn is a document of its own that repeats the history.
    """
    turn_tokens = settings.mean_tokens or settings.max_new_tokens // 2 + 64
    written = trained = 0.0
    for earlier in range(math.ceil(settings.turns)):
        share = min(1.0, settings.turns - earlier)  # of the conversations that have this turn
        history = earlier * turn_tokens
        if history >= settings.row_length:
            break
        document = min(history + turn_tokens, settings.row_length)
        written += share * (document - history)
        trained += share * document
    return written, trained


def hours(settings: Settings, costs: dict[str, Counter[str]], row_seconds: float) -> str:
    written, trained = conversation_tokens(settings)
    rows = settings.conversations * trained / settings.row_length
    step = math.ceil(settings.rows_per_step / settings.ranks) * row_seconds + costs["the update"]["nanoseconds"] / 1e9
    _, training = forecast_length(settings, rows, step, step)
    text = f"training takes {training / 3600:.1f} hours or more"
    if "writing a token" in costs and (settings.data is None or settings.regenerate):
        passes = settings.conversations * written / settings.ranks / settings.write_batch_size
        writing = passes * costs["writing a token"]["nanoseconds"] / 1e9
        text = f"writing takes {writing / 3600:.1f} hours or more, and {text}"
    return f"For {settings.conversations:,} conversations of {written:,.0f} tokens (--turns={settings.turns:g}), {text}"


def main(settings: Settings) -> None:
    check_made_up_run(settings)
    if settings.device != "cuda":
        settings.refuse_unused({"device": "the forecast is for an H100"})
    if allowance < 0 or limit <= 0 or (mean_tokens is not None and mean_tokens < 1):
        raise Refusal("allowance must be 0 or more, and limit and mean_tokens more than 0")
    if not 1 <= turns <= 1000:
        raise Refusal(f"turns is {turns}: give 1 to 1,000")
    costs = forecast(settings)
    peaks = {phase: cost["peak"] / GIB + allowance for phase, cost in costs.items()}
    lines = [
        {
            "": phase,
            "peak, GiB": peaks[phase] if cost["peak"] else None,
            "kernels": cost["kernels"] or None,
            "TFLOP": cost["flops"] / 1e12 or None,
            "GB moved": cost["bytes"] / 1e9 or None,
            "floor, ms": cost["nanoseconds"] / 1e6 or None,
        }
        for phase, cost in costs.items()
    ]
    row = costs["the target's pass"] + costs["drafter and losses"]
    row_seconds = row["nanoseconds"] / 1e9
    worst = max(peaks, key=lambda phase: peaks[phase])
    print(f"{settings.target}, one rank of {ranks}, rows of {settings.row_length} tokens\n\n{table(lines)}")
    print(hours(settings, costs, row_seconds))
    print(f"a row: {row_seconds:.2f} s or more, {row['kernels']:,} kernels, {peaks[worst]:.1f} GiB")
    if peaks[worst] > limit:
        raise Refusal(f"{worst} needs {peaks[worst]:.1f} GiB, and the limit is {limit:g}: {CURES[worst]}")


if __name__ == "__main__":
    configurator.run(main, globals(), also="train.py", stored=saved_settings)

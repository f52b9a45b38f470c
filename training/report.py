"""What a run tells its owner: before it, how much training there will be, and after it, what came of that."""

import math
from datetime import timedelta
from typing import Any

from common.messages import say
from data.pack import Corpus
from evaluation.scores import paired_difference, tau, tau_interval
from model import Drafter
from target import Target
from training.evaluate import row_loss
from training.prepare import must_write
from training.run import Run
from training.trial import Pace

FEWEST_STEPS, FEWEST_TOKENS = 100, 5_000  # for a new drafter
OVERFITTED = 0.8  # the loss on what was learnt, as a share of that on what was held out
SAMPLE = 16  # documents of each


def announce(target: Target, corpus: Corpus, settings: Any, pace: Pace) -> None:
    rows = len(corpus.rows(settings.seed, 0, settings.pack_length))
    tokens, learnt = corpus.training_tokens()
    epoch = rows / settings.rows_per_step  # in steps
    kept = target.kept.share_that_fits(tokens, target.head.weight) if target.kept else 0.0
    first = pace.new * settings.rows_per_step  # seconds a step, in the first epoch and in later ones
    later = kept * pace.kept * settings.rows_per_step + (1 - kept) * first
    if target.kept and must_write(settings) and not settings.server:
        first = later  # writing has left its states

    steps = settings.max_iters if settings.max_iters is not None else math.inf
    if seconds := 60 * (settings.max_minutes or 0):
        steps = min(steps, min(seconds / first, epoch) + max(0, seconds - epoch * first) / later)
    steps = math.ceil(settings.epochs * epoch if steps == math.inf else steps)
    seconds = min(steps, epoch) * first + max(0, steps - epoch) * later
    say(
        f"Training on {target.device}: about {steps:,} steps and {steps / epoch * tokens:,.0f} tokens, which is "
        f"{steps / epoch:.1f} times the data, in about {timedelta(seconds=round(min(seconds, 1e9)))} (h:mm:ss)"
    )
    if settings.init_from == "scratch" and steps < FEWEST_STEPS:
        advice = "raise epochs, max_iters or max_minutes, or lower rows_per_step"
        say(f"Warning: that is too little. A useful drafter takes {FEWEST_STEPS} steps at the very least: {advice}")
    if settings.init_from == "scratch" and learnt < FEWEST_TOKENS:
        advice = "add conversations, or leave out --data and let the target write some"
        say(f"Warning: {learnt:,} tokens of answers are too little. Give {FEWEST_TOKENS:,} at the very least: {advice}")


def conclude(run: Run) -> None:
    """Every rank calls this."""
    run.ranks.wait()  # for the export
    best = Drafter.from_pretrained(run.out, run.drafter.target)
    methods = ("conditioned", "lookup", "all")
    alone, lookup, both = (run.evaluate.rounds(best, method, run.settings.tree_budget) for method in methods)
    score, gain = _ranged(tau(alone), *tau_interval(alone)), _ranged(*paired_difference(lookup, both))
    say(f"The best drafter is in {run.out}. Its held-out tau, with a 95% interval, is {score} on {len(alone)} prompts")
    say(f"With lookup it is {tau(both):.2f}, against {tau(lookup):.2f} for lookup alone: a gain of {gain}")

    learnt, unseen = (row_loss(run.drafter, rows(SAMPLE)) for rows in (run.corpus.trained_on, run.corpus.held_out))
    advice = "More steps would help: raise epochs, max_iters or max_minutes"
    if learnt < OVERFITTED * unseen:
        advice = "More data would help, and more steps on this data much less"
    say(f"The loss is {learnt:.2f} on the training data and {unseen:.2f} on held-out data. {advice}")


def _ranged(value: float, low: float, high: float) -> str:
    return f"{value:.2f} [{low:.2f}, {high:.2f}]"

"""What a run tells its owner: before it, how much training there will be, and after it, what came of that."""

import math
from typing import NamedTuple

from checkpoint.folder import DRAFTER
from common.messages import say
from configurator import Settings
from data.pack import Corpus
from evaluation.scores import paired_difference, tau, tau_interval
from model import Drafter
from target import Target
from training.evaluate import row_loss
from training.log import duration
from training.prepare import must_write
from training.run import Run

FEWEST_STEPS = 100  # for a new drafter to be of use
FEWEST_TOKENS = 5_000  # of answers, likewise
OVERFITTED = 0.8  # the loss on the training data, as a share of that on held-out data
LOSS_DOCUMENTS = 16  # of each, to measure those two losses on


class Pace(NamedTuple):
    """The seconds that each of a step's rows adds to the step."""

    new: float
    kept: float  # if the target's hidden states for the row are kept


def forecast_length(settings: Settings, rows: float, first: float, later: float) -> tuple[int, float]:
    """A run's steps and their seconds, if an epoch has this many rows.

    A step takes `first` seconds in the first epoch, and `later` after that.
    """
    epoch = rows / settings.rows_per_step  # in steps
    limits = []
    if settings.max_iters is not None:
        limits.append(settings.max_iters)
    if settings.max_minutes:
        allowed = 60 * settings.max_minutes
        limits.append(min(allowed / first, epoch) + max(0, allowed - epoch * first) / later)
    steps = math.ceil(min(limits, default=settings.epochs * epoch))
    return steps, min(steps, epoch) * first + max(0, steps - epoch) * later


def announce_trial(drafter: Drafter, settings: Settings, pace: Pace) -> None:
    step = pace.new * settings.rows_per_step
    say(drafter.config.describe(sum(parameter.numel() for parameter in drafter.parameters())))
    say(f"A trial step, evaluation and save went well. A step takes about {step:.1f} s")
    if settings.data is None:  # writing takes long, so say now what will follow it if no answer ends early
        tokens = settings.conversations * min(settings.row_length, settings.max_new_tokens + 100)
        _, seconds = forecast_length(settings, tokens / (settings.pack_length or settings.row_length), step, step)
        say(f"Training will take up to {duration(seconds)}, once the data is ready")


def announce(target: Target, corpus: Corpus, settings: Settings, pace: Pace) -> None:
    rows = len(corpus.rows(settings.seed, 0, settings.pack_length))
    tokens, answer_tokens = corpus.training_tokens()
    kept = target.kept.share_that_fits(tokens) if target.kept else 0.0
    first = pace.new * settings.rows_per_step
    later = (kept * pace.kept + (1 - kept) * pace.new) * settings.rows_per_step
    if target.kept and must_write(settings) and not settings.server:  # the states were kept as the data was written
        first = later

    steps, seconds = forecast_length(settings, rows, first, later)
    epochs = steps * settings.rows_per_step / rows
    say(
        f"Training on {target.device}: about {steps:,} steps and {epochs * tokens:,.0f} tokens, which is "
        f"{epochs:.1f} times the data, in about {duration(seconds)}"
    )
    if settings.init_from != "scratch":
        return
    if steps < FEWEST_STEPS:
        advice = "raise epochs, max_iters or max_minutes, or lower rows_per_step"
        say(f"Warning: that is too little. A useful drafter takes {FEWEST_STEPS} steps at the very least: {advice}")
    if answer_tokens < FEWEST_TOKENS:
        advice = (
            f"Give {FEWEST_TOKENS:,} at the very least: add conversations, or leave out --data to have some written"
        )
        say(f"Warning: {answer_tokens:,} tokens of answers are too little. {advice}")


def conclude(run: Run) -> None:
    """Say which step was exported, how good it is, and what would make it better. Every rank calls this."""
    say(_which_step(run))
    run.ranks.wait()  # for the export
    exported = Drafter.from_pretrained(run.out, run.drafter.target)
    budget = run.settings.tree_budget
    alone = run.evaluate.rounds(exported, "conditioned", budget)
    lookup = run.evaluate.rounds(exported, "lookup", budget)
    both = run.evaluate.rounds(exported, "all", budget)
    score = _with_interval(tau(alone), *tau_interval(alone))
    gain = _with_interval(*paired_difference(lookup, both))
    say(f"Its held-out tau, with a 95% interval, is {score} on {len(alone)} prompts")
    say(f"With lookup it is {tau(both):.2f}, against {tau(lookup):.2f} for lookup alone: a gain of {gain}")

    engine_tau = tau(run.evaluate.served_rounds(exported))
    run.record_engine_tau(engine_tau)
    say(f"As vLLM and SGLang will run it, a chain with no shortlist and no lookup, tau is {engine_tau:.2f}")

    trained_on = row_loss(run.drafter, run.corpus.trained_on(LOSS_DOCUMENTS))
    held_out = row_loss(run.drafter, run.corpus.held_out(LOSS_DOCUMENTS))
    if trained_on < OVERFITTED * held_out:
        advice = "More data would help, and more steps on this data much less"
    elif run.progress.exported_step != run.progress.step:
        advice = "A lower learning_rate would help, or data that is more like the prompts of the evaluation"
    else:
        advice = "More steps would help: raise epochs, max_iters or max_minutes"
    say(f"The loss is {trained_on:.2f} on the training data and {held_out:.2f} on held-out data. {advice}")


def _which_step(run: Run) -> str:
    progress = run.progress
    if progress.exported_step == progress.step:
        return f"The drafter in {run.out / DRAFTER} is that of step {progress.step}, the last"
    which = f"The drafter in {run.out / DRAFTER} is that of step {progress.exported_step} of {progress.step}"
    if progress.exported_step == 0:
        which += f", so it has the weights that the run began with, from {progress.settings['init_from']}"
    return f"{which}: later steps did worse. To have the last step instead, add --init_from=resume --export=last"


def _with_interval(value: float, low: float, high: float) -> str:
    return f"{value:.2f} [{low:.2f}, {high:.2f}]"

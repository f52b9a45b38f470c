"""What a run tells its owner: before it, how much training there will be, and after it, what came of that."""

import math
from pathlib import Path
from typing import NamedTuple

from checkpoint.folder import DRAFTER
from common.messages import say
from configurator import Settings
from data.pack import Corpus
from evaluation.scores import tau, tau_interval
from model import Drafter
from target import Target
from training.evaluate import Evaluator, row_loss, tree_method
from training.log import duration
from training.prepare import must_write
from training.ranks import Ranks
from training.state import Progress, save_progress

FEWEST_STEPS = 100  # for a new drafter to be of use
FEWEST_TOKENS = 5_000  # of answers, likewise
OVERFITTED = 0.8  # the loss on the training data, as a share of that on held-out data
LOSS_DOCUMENTS = 16  # of each, to measure those two losses on
PROMPT_TOKENS = 100  # a guess at the length of a prompt that the target has yet to invent


class Trained(NamedTuple):
    """What train.py's loop leaves."""

    drafter: Drafter  # of the last step, which may not be the exported one
    evaluator: Evaluator
    progress: Progress
    last_step_seconds: float


class Pace(NamedTuple):
    """The seconds that each of a step's rows adds to the step."""

    new: float
    kept: float  # if the target's hidden states for the row are kept


def forecast_length(settings: Settings, rows: float, first_pace: float, later_pace: float) -> tuple[int, float]:
    """A run's steps and their seconds, if an epoch has this many rows.

    A step takes `first_pace` seconds in the first epoch, and `later_pace` after that.
    """
    steps_an_epoch = rows / settings.rows_per_step
    step_limits = []
    if settings.max_iters is not None:
        step_limits.append(settings.max_iters)
    if settings.max_minutes:
        allowed_seconds = 60 * settings.max_minutes
        first_seconds = min(allowed_seconds, steps_an_epoch * first_pace)
        later_seconds = allowed_seconds - first_seconds
        step_limits.append(first_seconds / first_pace + later_seconds / later_pace)
    steps = math.ceil(min(step_limits, default=settings.epochs * steps_an_epoch))
    first_steps = min(steps, steps_an_epoch)
    later_steps = steps - first_steps
    return steps, first_steps * first_pace + later_steps * later_pace


def announce_trial(drafter: Drafter, settings: Settings, pace: Pace) -> None:
    step_seconds = pace.new * settings.rows_per_step
    say(drafter.config.describe(sum(parameter.numel() for parameter in drafter.parameters())))
    say(f"A trial step, evaluation and save went well. A step takes about {step_seconds:.1f} s")
    if settings.data is None:  # writing takes long, so say now what will follow it if no answer ends early
        longest_conversation = min(settings.row_length, PROMPT_TOKENS + settings.max_new_tokens)
        rows = settings.conversations * longest_conversation / (settings.pack_length or settings.row_length)
        _, seconds = forecast_length(settings, rows, step_seconds, step_seconds)
        say(f"Training will take up to {duration(seconds)}, once the data is ready")


def announce(target: Target, corpus: Corpus, settings: Settings, pace: Pace) -> None:
    rows = len(corpus.rows(settings.seed, 0, settings.pack_length))
    tokens, answer_tokens = corpus.training_tokens()
    kept_share = target.kept.share_that_fits(tokens) if target.kept else 0.0
    later_row_seconds = kept_share * pace.kept + (1 - kept_share) * pace.new
    first_pace = pace.new * settings.rows_per_step
    later_pace = later_row_seconds * settings.rows_per_step
    if target.kept and must_write(settings) and not settings.server:  # the states were kept as the data was written
        first_pace = later_pace

    steps, seconds = forecast_length(settings, rows, first_pace, later_pace)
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


def conclude(trained: Trained, corpus: Corpus, settings: Settings, ranks: Ranks) -> None:
    """Say which step was exported, how good it is, and what would make it better. Every rank calls this."""
    drafter, evaluator, progress, _ = trained
    out = Path(settings.out_dir)
    say(_which_step(out, progress))
    ranks.wait()  # for the export
    exported = Drafter.from_pretrained(out, drafter.target)
    rounds = evaluator.rounds(exported, tree_method(exported), settings.tree_budget)
    low, high = tau_interval(rounds)
    say(f"Its held-out tau, with a 95% interval, is {tau(rounds):.2f} [{low:.2f}, {high:.2f}] on {len(rounds)} prompts")

    engine_tau = tau(evaluator.served_rounds(exported))
    say(f"As vLLM and SGLang will run it, a chain with no shortlist and no lookup, tau is {engine_tau:.2f}")
    progress.engine_tau = round(engine_tau, 4)  # for the model card
    last_step_is_saved = progress.folder.startswith(f"step{progress.step}-")  # and so has not diverged
    if last_step_is_saved:
        save_progress(out, progress, ranks)

    trained_on = row_loss(drafter, corpus.trained_on(LOSS_DOCUMENTS))
    held_out = row_loss(drafter, corpus.held_out(LOSS_DOCUMENTS))
    if trained_on < OVERFITTED * held_out:
        advice = "More data would help, and more steps on this data much less"
    elif progress.exported_step != progress.step:
        advice = "A lower learning_rate would help, or data that is more like the prompts of the evaluation"
    else:
        advice = "More steps would help: raise epochs, max_iters or max_minutes"
    say(f"The loss is {trained_on:.2f} on the training data and {held_out:.2f} on held-out data. {advice}")


def _which_step(out: Path, progress: Progress) -> str:
    if progress.exported_step == progress.step:
        return f"The drafter in {out / DRAFTER} is that of step {progress.step}, the last"
    which = f"The drafter in {out / DRAFTER} is that of step {progress.exported_step} of {progress.step}"
    if progress.exported_step == 0:
        which += f", so it has the weights that the run began with, from {progress.settings['init_from']}"
    return f"{which}: later steps did worse. To have the last step instead, add --init_from=resume --export=last"

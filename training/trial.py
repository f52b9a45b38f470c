"""A rehearsal of the whole loop on made-up rows, so that what will fail does so before the data is written."""

import shutil
from collections.abc import Callable
from contextlib import redirect_stderr
from datetime import timedelta
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

from common.devices import release_memory
from common.messages import Refusal, say
from data.write import write_filler
from target import Target
from training.prepare import tokenized
from training.ranks import Ranks
from training.run import Run


class Pace(NamedTuple):
    """The seconds that each of a step's rows adds to it."""

    new: float
    kept: float  # if the target's states for it are kept


def rehearse(train: Callable[..., Run], target: Target, settings: Any, ranks: Ranks) -> Pace:
    """Two steps on full rows, since the second has the optimiser's state in memory too, an evaluation and a save."""
    folder = Path(settings.out_dir, ".trial")
    short = dict(max_iters=2, max_minutes=None, rows_per_step=ranks.size, learning_rate=0.0, eval_interval=2)
    quiet = dict(out_dir=str(folder), eval_data=None, eval_prompts=1, eval_tokens=4, wandb_project=None)
    trial = settings.but(**short, **quiet)
    try:
        length = min(settings.pack_length or settings.row_length, settings.row_length, target.max_length)
        trial.row_length = length
        filler = write_filler(folder, length) if ranks.rank == 0 else ""
        corpus = tokenized(target, trial, ranks, filler, folder)
        with redirect_stderr(StringIO()):
            run = train(target, corpus, trial, ranks)
        ranks.wait()
    except Refusal as error:
        raise Refusal(f"the trial run failed: {error}".replace(f"{folder}", settings.out_dir)) from error
    finally:
        if ranks.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)  # NFS keeps the files that are still mapped
    if run.progress.skipped:
        raise run.not_finite("the trial step")

    last, first = run.step_seconds / ranks.size, (run.progress.seconds - run.step_seconds) / ranks.size
    pace = Pace(first if target.kept else last, last)  # both steps had the same document
    seconds = pace.new
    say(run.drafter.config.describe(sum(parameter.numel() for parameter in run.drafter.parameters())))
    say(f"A trial step, evaluation and save went well. A step takes about {seconds * settings.rows_per_step:.1f} s")
    if total := _most_seconds(settings, seconds):
        say(f"Training will take up to {timedelta(seconds=round(min(total, 1e9)))} (h:mm:ss), once the data is ready")
    del run
    release_memory()
    return pace


def _most_seconds(settings: Any, a_row: float) -> float | None:
    if settings.max_minutes:
        return 60 * settings.max_minutes
    if settings.max_iters is not None:
        return a_row * settings.max_iters * settings.rows_per_step
    if settings.data is None:  # if no answer ends early
        filled = min(settings.row_length, settings.max_new_tokens + 100) / (settings.pack_length or settings.row_length)
        return a_row * settings.epochs * settings.conversations * filled
    return None  # known once the data is tokenised

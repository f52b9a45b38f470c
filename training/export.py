"""Which step's drafter goes to out_dir/drafter."""

from pathlib import Path
from typing import Any

import torch

from common.messages import Refusal, say
from configurator import Settings
from data.pack import Corpus
from evaluation.acceptance import training_record
from evaluation.scores import tau
from model import Drafter
from target import Target
from training.evaluate import Evaluator, is_clearly_worse
from training.folder import export_drafter, has_drafter_on_top
from training.ranks import Ranks
from training.state import Progress

EVALUATION_SETTINGS = ("eval_data", "eval_prompts", "eval_tokens", "tree_budget")


def record_of(target: Target, corpus: Corpus, settings: Settings) -> dict[str, Any]:
    """What the drafter is trained on. The temperature is known only of answers that the target wrote in this run."""
    is_written = any(Path(settings.out_dir).glob("conversations/*.jsonl"))
    return training_record(target.tokenizer, corpus, settings.temperature if is_written else None, settings.tree_budget)


def export_step(out: Path, drafter: Drafter, progress: Progress, ranks: Ranks, tau_tree: float = 0.0) -> None:
    """Write the drafter to out_dir/drafter. A `tau_tree` of 0 says that the drafter has not been evaluated."""
    progress.exported_step = progress.step
    progress.best_tau = tau_tree
    progress.engine_tau = None
    if ranks.rank == 0:
        export_drafter(out, drafter, tau_tree)


def keeps_up(rounds: list[list[int]], progress: Progress) -> bool:
    """Whether an evaluation is the best so far, or within the noise of the best. Notes a new best in `progress`."""
    peak = progress.peak_rounds
    if not peak or tau(rounds) > tau(peak):
        progress.peak_rounds = rounds
        return True
    return not is_clearly_worse(rounds, than=peak)


def check_exported(
    drafter: Drafter, evaluator: Evaluator, progress: Progress, settings: Settings, ranks: Ranks
) -> None:
    """On resuming: the exported drafter must be whole, and its score comparable with those to come.

    `progress` still has the settings that the run was saved with.
    """
    out = Path(settings.out_dir)
    if not progress.best_tau:
        return
    try:
        exported = Drafter.from_pretrained(out, drafter.target)
    except Refusal as error:
        say(f"The best drafter so far is lost, and the latest takes its place ({error})")
        progress.best_tau = 0.0
        progress.peak_rounds = []
        return

    same_settings = all(progress.settings.get(name) == getattr(settings, name) for name in EVALUATION_SETTINGS)
    same_answers = [sum(rounds) for rounds in progress.peak_rounds] == evaluator.answer_lengths()
    if not (same_settings and same_answers):
        scores = evaluator(exported, settings.tree_budget)
        progress.best_tau = scores["tau_tree"]
        progress.peak_rounds = scores["rounds"]
        progress.engine_tau = None

    ranks.wait()  # until all have read the exported drafter
    config = drafter.config.as_saved()
    target_has_moved = exported.config != config
    if ranks.rank == 0 and (target_has_moved or has_drafter_on_top(out)):
        export_drafter(out, Drafter.from_pretrained(out, drafter.target, config, torch.bfloat16), progress.best_tau)

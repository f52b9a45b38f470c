"""The bookkeeping around train.py's loop: which rows come next, how far the run is, and what is saved when."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.devices import release_memory
from common.messages import Refusal, say
from configurator import Settings
from data.pack import Corpus, Row
from evaluation.acceptance import training_record
from evaluation.scores import tau
from model import Drafter
from training.evaluate import Evaluator, given_prompts, held_out_prompts, is_clearly_worse
from training.folder import clear_run, export_drafter, has_drafter_on_top
from training.log import Log
from training.optimizer import Optimizer
from training.ranks import Ranks, caught_signals
from training.state import Progress, load_state, save_progress, save_state

IDLE = Row(torch.zeros(1, 2, dtype=torch.long), torch.zeros(1, 2, dtype=torch.bool), torch.tensor([2]))  # no loss
EVALUATIONS = 10  # in a run, unless eval_interval is given
EVALUATION_SETTINGS = ("eval_data", "eval_prompts", "eval_tokens", "tree_budget")
# Limits on the typical size of a matrix's weights, which in a sound drafter is well below 1.
DIVERGED = 3.0
OVERFLOWED = 1e5


class Run:
    def __init__(
        self,
        drafter: Drafter,
        optimizer: Optimizer,
        corpus: Corpus,
        settings: Settings,
        ranks: Ranks,
        resumed: Progress | None = None,
    ) -> None:
        self.drafter = drafter
        self.optimizer = optimizer
        self.corpus = corpus
        self.settings = settings
        self.ranks = ranks
        self.out = Path(settings.out_dir)
        self.progress = resumed or Progress(settings.stored(), config={}, data=corpus.checksum)
        self.rows = corpus.rows(settings.seed, self.progress.epoch, settings.pack_length)  # of this epoch
        self.stop = 0  # the number of the signal that has asked for a stop
        self.step_tokens = 0  # in this rank's rows of the last step
        self.step_sums: dict[str, Any] = {}  # the last step's metrics, over all ranks
        self.step_seconds = 0.0  # how long the last step took
        self.step_end = 0.0  # and when it ended
        if resumed:
            load_state(self.out, drafter, optimizer, resumed)
        if settings.eval_data:
            prompts = given_prompts(drafter.target, settings)
        else:
            prompts = held_out_prompts(corpus, settings.eval_prompts)
        self.evaluate = Evaluator(drafter, prompts, ranks, settings.eval_tokens)
        release_memory()

    # -----------------------------------------------------------------------------------------------------------------
    # A step

    @property
    def done(self) -> float:
        """The share of the run that lies behind."""
        progress, settings = self.progress, self.settings
        shares = []
        if settings.max_iters is not None:
            shares.append(progress.step / settings.max_iters if settings.max_iters else 1.0)
        if settings.max_minutes is not None:
            shares.append(progress.seconds / (60 * settings.max_minutes))
        if not shares:
            shares.append((progress.epoch + progress.row / len(self.rows)) / settings.epochs)
        return min(1.0, max(shares))

    def next_rows(self) -> list[tuple[Row, torch.Generator]]:
        """Move on by a step, and return this rank's rows of it, each with the rng for its anchors and noise.

        An rng is seeded by its row's place in the run, so that a run repeats on any number of ranks.
        """
        progress, seed = self.progress, self.settings.seed
        mine = []
        for index in range(self.settings.rows_per_step):
            if index % self.ranks.size == self.ranks.rank:
                row_seed = np.random.SeedSequence([seed % 2**64, progress.epoch, progress.row]).generate_state(1)[0]
                mine.append((self.rows[progress.row], torch.Generator().manual_seed(int(row_seed))))
            progress.row += 1
            if progress.row == len(self.rows):
                progress.epoch += 1
                progress.row = 0
                self.rows = self.corpus.rows(seed, progress.epoch, self.settings.pack_length)
        progress.step += 1
        self.step_tokens = sum(row.input_ids.numel() for row, _ in mine)
        return mine or [(IDLE, torch.Generator())]  # DDP needs a row on every rank

    def add_up(self, row_metrics: list[dict[str, torch.Tensor]]) -> float:
        """Sum the metrics of all ranks' rows into `step_sums`, and return the weight of all their slots."""
        mine: dict[str, Any] = defaultdict(int)
        for metrics in row_metrics:
            for name, value in metrics.items():
                is_mean = name not in ("weight", "bad_rows")
                mine[name] += value * metrics["weight"] if is_mean else value
        on_host = {name: value.cpu().double().numpy() for name, value in mine.items()}

        self.step_sums = defaultdict(float)
        for sums in self.ranks.gather(on_host | {"tokens": self.step_tokens}):
            for name, value in sums.items():
                self.step_sums[name] += value
        return float(self.step_sums["weight"])

    def sync_clock_and_signals(self) -> None:
        """All ranks take rank 0's clock and any rank's signal, so that they keep one schedule and stop together."""
        now = time.perf_counter()
        reports = self.ranks.gather((now - self.step_end, max(self.signals, default=0)))
        seconds, signals = zip(*reports, strict=True)
        self.step_end = now
        self.step_seconds = seconds[0]
        self.progress.seconds += self.step_seconds
        self.stop = max(signals)

    def record(self, applied: bool) -> None:
        """Log the step. One whose gradient was not finite is not applied, and three of those in a row end the run."""
        self.progress.skipped = 0 if applied else self.progress.skipped + 1
        self.log.step(self.step_sums if applied else {}, self.done)
        if self.progress.skipped >= 3:
            raise self.not_finite(f"step {self.progress.step}")

    def not_finite(self, when: str) -> Refusal:
        if self.step_sums["bad_rows"]:
            cause = "the target's hidden states are not: check its weights, or use --dtype=float32"
        else:
            cause = "the drafter overflows: lower learning_rate or the noise"
        return Refusal(f"the loss is not finite at {when}, because {cause}. No such step was applied")

    def is_due(self, before: float) -> bool:
        """Whether to evaluate after the step that began with this share of the run done."""
        if self.settings.eval_interval:
            return self.progress.step % self.settings.eval_interval == 0
        return int(EVALUATIONS * self.done) > int(EVALUATIONS * before)

    # -----------------------------------------------------------------------------------------------------------------
    # Evaluating and saving

    def checkpoint(self) -> None:
        """Evaluate, and unless the drafter has diverged, save the state and export the drafter if it qualifies."""
        start = time.perf_counter()
        loss = self.evaluate.loss(self.drafter)
        is_sound = self.check_sound(loss)
        scores = self.evaluate(self.drafter, self.settings.tree_budget)
        rounds = scores.pop("rounds")
        self.log.evaluation(scores | {"held_out_loss": loss})
        if is_sound:
            is_random = self.progress.step == 0 and self.progress.settings["init_from"] == "scratch"
            if not is_random:
                self.consider_export(scores["tau_tree"], rounds)
            save_state(self.out, self.drafter, self.optimizer, self.progress, self.ranks)
        self.step_end += time.perf_counter() - start  # the clock counts steps alone

    def consider_export(self, score: float, rounds: list[list[int]]) -> None:
        """A later step replaces an earlier one, unless it is clearly worse than the step that scored highest."""
        peak = self.progress.peak_rounds
        if self.settings.export == "last" or not peak or not is_clearly_worse(rounds, than=peak):
            self.export(score)
        if not peak or tau(rounds) > tau(peak):
            self.progress.peak_rounds = rounds

    def export(self, score: float) -> None:
        """Write the drafter to out_dir/drafter. `score` is its tau_tree, or 0 if it has not been evaluated."""
        self.progress.exported_step = self.progress.step
        self.progress.best_tau = score
        self.progress.engine_tau = None
        if self.ranks.rank == 0:
            export_drafter(self.out, self.drafter, self.trained_on())

    def trained_on(self) -> dict[str, Any]:
        """The exported drafter's record. The temperature is known only of answers that the target wrote here."""
        settings = self.settings
        temperature = settings.temperature if any(self.out.glob("conversations/*.jsonl")) else None
        tokenizer = self.drafter.target.tokenizer
        return training_record(tokenizer, self.corpus, temperature, self.progress.best_tau, settings.tree_budget)

    def record_engine_tau(self, score: float) -> None:
        """For the exported drafter's model card."""
        self.progress.engine_tau = round(score, 4)
        is_saved = self.progress.folder.startswith(f"step{self.progress.step}-")  # and so has not diverged
        if is_saved:
            save_progress(self.out, self.progress, self.ranks)

    def check_sound(self, held_out_loss: float) -> bool:
        """Whether the drafter has not diverged, so that its state may replace the last one. Raises if it overflows."""
        step = self.progress.step
        if step == 0:
            return True
        matrices = [weight.detach() for weight in self.drafter.parameters() if weight.ndim == 2]
        size = float(torch.stack([matrix.abs().mean(dtype=torch.float32) for matrix in matrices]).median())
        advice = "The last good state is kept: resume it with a lower learning_rate"
        if not (math.isfinite(held_out_loss) and size < OVERFLOWED):
            raise Refusal(f"the drafter has diverged by step {step}: its weights overflow. {advice}")
        first_loss = self.progress.log[0].get("held_out_loss", held_out_loss)
        uniform_loss = math.log(self.drafter.config.vocab_size)
        if size > DIVERGED or held_out_loss > 3 * max(first_loss, uniform_loss):
            say(f"The drafter has diverged by step {step}, with weights near {size:.2g}. {advice}")
            return False
        return True

    # -----------------------------------------------------------------------------------------------------------------
    # Before and after the loop

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Around the loop: evaluate before and after it, and save if a signal ends it."""
        with caught_signals() as self.signals:
            self.log = Log(self.out, self.progress, self.done, self.settings.wandb_project)
            try:
                self.begin()
                self.step_end = time.perf_counter()
                yield
                if self.done < 1:
                    self.interrupt()
                self.finish()
            finally:
                self.log.close()

    def begin(self) -> None:
        progress = self.progress
        before = progress.settings
        progress.config = self.drafter.config.to_json()
        progress.settings = self.settings.stored() | {"init_from": before["init_from"]}
        if progress.log:
            self.check_exported(before)
            return
        if self.ranks.rank == 0:
            clear_run(self.out)
        self.checkpoint()  # the score to beat

    def check_exported(self, before: dict[str, Any]) -> None:
        """On resuming: the exported drafter must be whole, and its score comparable with those to come."""
        progress = self.progress
        if not progress.best_tau:
            return
        try:
            exported = Drafter.from_pretrained(self.out, self.drafter.target)
        except Refusal as error:
            say(f"The best drafter so far is lost, and the latest takes its place ({error})")
            progress.best_tau = 0.0
            progress.peak_rounds = []
            return

        same_settings = all(before.get(name) == progress.settings[name] for name in EVALUATION_SETTINGS)
        same_answers = [sum(rounds) for rounds in progress.peak_rounds] == self.evaluate.answer_lengths()
        if not (same_settings and same_answers):
            scores = self.evaluate(exported, self.settings.tree_budget)
            progress.best_tau = scores["tau_tree"]
            progress.peak_rounds = scores["rounds"]
            progress.engine_tau = None

        self.ranks.wait()  # all have read it
        config = self.drafter.config.as_saved()
        target_has_moved = exported.config != config
        if self.ranks.rank == 0 and (target_has_moved or has_drafter_on_top(self.out)):
            exported = Drafter.from_pretrained(self.out, self.drafter.target, config, torch.bfloat16)
            export_drafter(self.out, exported, self.trained_on())

    def interrupt(self) -> None:
        """Save with no evaluation: there may be little time, and a resumed run must equal an unbroken one."""
        if self.check_sound(self.evaluate.loss(self.drafter)):
            if self.settings.export == "last" or not self.progress.best_tau:
                self.export(score=0.0)
            save_state(self.out, self.drafter, self.optimizer, self.progress, self.ranks)
            say(f"Saved at step {self.progress.step}. To carry on, add --init_from=resume")
        raise SystemExit(128 + self.stop)

    def finish(self) -> None:
        """See that the last step is evaluated, and that out_dir has a drafter."""
        progress = self.progress
        lacks_last = self.settings.export == "last" and progress.exported_step != progress.step
        if progress.log[-1]["step"] != progress.step:
            self.checkpoint()
        elif (lacks_last or not progress.best_tau) and self.check_sound(self.evaluate.loss(self.drafter)):
            self.export(self.evaluate(self.drafter, self.settings.tree_budget)["tau_tree"])
            save_progress(self.out, progress, self.ranks)
        if not progress.best_tau:
            raise Refusal("the drafter diverged before it was ever saved: resume with a lower learning_rate")

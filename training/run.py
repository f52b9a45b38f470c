"""What keeps train.py's loop alive and honest: which rows come next, how far it is, and what is saved when."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.devices import release_memory
from common.messages import Refusal, say
from data.pack import Corpus, Row
from model import Drafter
from training.evaluate import Evaluator, given_prompts, held_out_prompts
from training.log import Log
from training.optimizer import Optimizer
from training.ranks import Ranks, caught_signals
from training.state import Progress, clear_run, load_state, save_state

IDLE = Row(torch.zeros(1, 2, dtype=torch.long), torch.zeros(1, 2, dtype=torch.bool), torch.tensor([2]))  # no loss
EVALUATIONS = 10  # in a run, unless eval_interval is given
DIVERGED, OVERFLOWED = 3.0, 1e5  # sizes of a matrix's typical weight, which in a sound drafter is well below 1


class Run:
    def __init__(
        self,
        drafter: Drafter,
        optimizer: Optimizer,
        corpus: Corpus,
        settings: Any,
        ranks: Ranks,
        resumed: Progress | None = None,
    ) -> None:
        self.drafter, self.optimizer, self.corpus = drafter, optimizer, corpus
        self.settings, self.ranks, self.out = settings, ranks, Path(settings.out_dir)
        self.progress = resumed or Progress(settings.stored(), {}, corpus.fingerprint)
        self.rows = corpus.rows(settings.seed, self.progress.epoch, settings.pack_length)
        self.stop, self.sums = 0, dict[str, Any]()  # the signal that asked for a stop, and the last step's metrics
        self.clock, self.step_seconds = 0.0, 0.0  # when the last step ended, and how long it took
        if resumed:
            load_state(self.out, drafter, optimizer, resumed)
        given = settings.eval_data and given_prompts(drafter.target, settings)
        prompts = given or held_out_prompts(corpus, settings.eval_prompts)
        self.evaluate = Evaluator(drafter, prompts, ranks, settings.eval_tokens)
        release_memory()

    @property
    def done(self) -> float:
        """The share of the run that lies behind."""
        at, steps, minutes = self.progress, self.settings.max_iters, self.settings.max_minutes
        if steps is None and minutes is None:
            return min(1.0, (at.epoch + at.row / len(self.rows)) / self.settings.epochs)
        by_steps = 0.0 if steps is None else at.step / steps if steps else 1.0
        return min(1.0, max(by_steps, at.seconds / (60 * (minutes or math.inf))))

    def is_due(self, before: float) -> bool:
        """Whether to evaluate after the step that began with this share of the run done."""
        if interval := self.settings.eval_interval:
            return self.progress.step % interval == 0
        return int(EVALUATIONS * self.done) > int(EVALUATIONS * before)

    def next_rows(self) -> list[tuple[Row, torch.Generator]]:
        """This rank's rows of the next step, each with the dice for its anchors and noise.

        Those are keyed by the row, so that a run repeats on any number of ranks. DDP needs a row on every rank.
        """
        at, seed, mine = self.progress, self.settings.seed, []
        for index in range(self.settings.rows_per_step):
            if index % self.ranks.size == self.ranks.rank:
                key = np.random.SeedSequence([seed % 2**64, at.epoch, at.row]).generate_state(1)[0]
                mine.append((self.rows[at.row], torch.Generator().manual_seed(int(key))))
            at.row += 1
            if at.row == len(self.rows):
                at.epoch, at.row = at.epoch + 1, 0
                self.rows = self.corpus.rows(seed, at.epoch, self.settings.pack_length)
        at.step += 1
        self.tokens = sum(row.input_ids.numel() for row, _ in mine)
        return mine or [(IDLE, torch.Generator())]

    def add_up(self, rows: list[dict[str, torch.Tensor]]) -> float:
        """Take the metrics of this rank's rows, and return the weight of all ranks' slots."""
        sums = {name: sum(row[name] * row["weight"] for row in rows) for name in rows[0]}
        sums |= {name: sum(row[name] for row in rows) for name in ("weight", "bad_rows")}
        mine = {name: torch.as_tensor(value).cpu().double().numpy() for name, value in sums.items()}
        now = time.perf_counter()
        reports = self.ranks.gather((mine | {"tokens": self.tokens}, now - self.clock, max(self.signals, default=0)))
        every, seconds, signals = zip(*reports, strict=True)
        self.sums = {name: sum(each[name] for each in every) for name in every[0]}
        self.progress.seconds += seconds[0]  # one clock and one signal, so that all ranks stop together
        self.clock, self.step_seconds, self.stop = now, seconds[0], max(signals)
        return float(self.sums["weight"])

    def record(self, applied: bool) -> None:
        """A step whose gradient is not finite is skipped. Three in a row end the run."""
        self.progress.skipped = 0 if applied else self.progress.skipped + 1
        self.log.step(self.sums if applied else {}, self.done)
        if self.progress.skipped >= 3:
            raise self.not_finite(f"step {self.progress.step}")

    def not_finite(self, when: str) -> Refusal:
        cause = "the drafter overflows: lower learning_rate or the noise"
        if self.sums["bad_rows"]:
            cause = "the target's hidden states are not: check its weights, or use --dtype=float32"
        return Refusal(f"the loss is not finite at {when}, because {cause}. No such step was applied")

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Around the loop: evaluate before and after it, and save if a signal ends it."""
        at = self.progress
        with caught_signals() as self.signals:
            self.log = Log(self.out, at, self.done, self.settings.wandb_project)
            try:
                self.begin()
                self.clock = time.perf_counter()
                yield
                if self.done < 1:
                    self.interrupt()
                self.finish()
            finally:
                self.log.close()

    def begin(self) -> None:
        at, before = self.progress, self.progress.settings
        at.config, at.settings = self.drafter.config.to_json(), self.settings.stored()
        at.settings["init_from"] = before["init_from"]
        if not at.log:
            if self.ranks.rank == 0:
                clear_run(self.out)
            return self.checkpoint()  # the score to beat
        is_early = "held_out_loss" not in at.log[0]
        if is_early and before["init_from"] == "scratch" and at.best_tau == at.log[0]["tau_tree"]:
            at.best_tau = 0.0  # early releases counted the random drafter as the best so far
        yardstick = ("eval_data", "eval_prompts", "eval_tokens", "tree_budget")
        try:
            best = at.best_tau and Drafter.from_pretrained(self.out, self.drafter.target)
        except Refusal as error:
            say(f"The best drafter so far is lost, and the latest takes its place ({error})")
            best = at.best_tau = 0.0
        if best and any(before.get(name) != at.settings[name] for name in yardstick):
            at.best_tau = self.evaluate(best, self.settings.tree_budget)["tau_tree"]
        if best and self.ranks.gather(best.config)[0] != self.drafter.config and self.ranks.rank == 0:
            best.config = self.drafter.config  # its target has moved
            best.save_pretrained(self.out, torch.bfloat16)

    def checkpoint(self) -> None:
        """Evaluate and save. The best drafter so far goes to the top of out_dir, but never a random one."""
        at, start = self.progress, time.perf_counter()
        loss = self.evaluate.loss(self.drafter)
        sound = self.sound(loss)
        scores = self.evaluate(self.drafter, self.settings.tree_budget)
        self.log.evaluation(scores | {"held_out_loss": loss})
        is_best = scores["tau_tree"] >= at.best_tau and (at.step > 0 or at.settings["init_from"] != "scratch")
        if sound and is_best:
            at.best_tau = scores["tau_tree"]
            self.export()
        if sound:
            save_state(self.out, self.drafter, self.optimizer, at, self.ranks)
        self.clock += time.perf_counter() - start  # the clock counts steps alone

    def sound(self, loss: float) -> bool:
        """Whether the drafter has not diverged, so that its state may replace the last one."""
        at, advice = self.progress, "The last good state is kept: resume it with a lower learning_rate"
        matrices = [weight.detach() for weight in self.drafter.parameters() if weight.ndim == 2]
        size = float(torch.stack([matrix.abs().mean(dtype=torch.float32) for matrix in matrices]).median())
        if not at.step:
            return True
        if not (math.isfinite(loss) and size < OVERFLOWED):
            raise Refusal(f"the drafter has diverged by step {at.step}: its weights overflow. {advice}")
        chance = max(at.log[0].get("held_out_loss", loss), math.log(self.drafter.config.vocab_size))
        if size > DIVERGED or loss > 3 * chance:
            say(f"The drafter has diverged by step {at.step}, with weights near {size:.2g}. {advice}")
            return False
        return True

    def export(self) -> None:
        if self.ranks.rank == 0:
            self.drafter.save_pretrained(self.out, torch.bfloat16)

    def interrupt(self) -> None:
        """With no evaluation: there may be little time, and a resumed run must not differ from an unbroken one."""
        if self.sound(self.evaluate.loss(self.drafter)):
            save_state(self.out, self.drafter, self.optimizer, self.progress, self.ranks)
            if not self.progress.best_tau:
                self.export()
            say(f"Saved at step {self.progress.step}. To carry on, add --init_from=resume")
        raise SystemExit(128 + self.stop)

    def finish(self) -> None:
        at = self.progress
        if at.log[-1]["step"] != at.step or (at.step and not at.best_tau):
            self.checkpoint()
        if not at.step and not at.best_tau:  # no step was asked for
            at.best_tau = at.log[-1]["tau_tree"]
            self.export()
        if not at.best_tau:
            raise Refusal("the drafter diverged before it was ever saved: resume with a lower learning_rate")

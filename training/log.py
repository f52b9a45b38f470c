"""What a run reports as it goes: a progress bar, evaluations on stderr, and all its curves in log.jsonl and wandb."""

import json
from collections import defaultdict
from contextlib import AbstractContextManager
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from common.files import write_private
from common.messages import LEADER, say
from training.state import Progress

PACE_STEPS = 3  # after so many, a run says how long the rest will take


def duration(seconds: float) -> str:
    return f"{timedelta(seconds=round(min(seconds, 1e9)))} (h:mm:ss)"


class Log(AbstractContextManager):
    """The records live in `progress`, and are saved with it. So a resumed run repeats no line of log.jsonl."""

    def __init__(self, out: Path, progress: Progress, done: float, wandb_project: str | None, quiet: bool) -> None:
        self.path = out / "log.jsonl"
        self.progress = progress
        self.quiet = quiet or not LEADER
        self.first_step = progress.step
        self.sums: dict[str, Any] = defaultdict(float)  # of the steps' metrics since the last record
        self.seconds_before = progress.seconds  # at the last record
        if progress.log:
            self._write()  # without the lines that came after the save
        layout = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        self.bar = tqdm(total=1.0, initial=done, bar_format=layout, smoothing=0, miniters=0, disable=self.quiet)
        self.wandb = None
        if wandb_project and LEADER:
            import wandb

            self.wandb = wandb.init(project=wandb_project, config=progress.settings)

    def say(self, text: str) -> None:
        if not self.quiet:
            say(text)

    def step(self, sums: dict[str, Any], done: float) -> None:
        """`sums` are the step's metrics, over all ranks. `done` is the share of the run behind the step."""
        if self.progress.skipped:
            self.say(f"step {self.progress.step} was skipped: its loss is not finite")
        else:
            for name, value in sums.items():
                self.sums[name] += value
        means = self._means()
        if means:
            status = f"step {self.progress.step}, loss {means['loss']:.3f}, {means['tokens_per_second']:,.0f} tokens/s"
            self.bar.set_postfix_str(status, refresh=False)
        self.bar.update(done - self.bar.n)
        if self.progress.step == self.first_step + PACE_STEPS and done < 1:
            remaining = self.progress.seconds / done * (1 - done)
            self.say(f"At this pace, the remaining steps will take about {duration(remaining)}")

    def losses(self) -> None:
        record = self._record({})
        self.progress.losses.append(record)
        if LEADER:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(record) + "\n")

    def evaluation(self, scores: dict[str, Any]) -> None:
        record = self._record(scores)
        self.progress.log.append(record)
        self.say(", ".join(f"{name} {np.round(value, 2)}" for name, value in record.items()))
        self._write()

    def __exit__(self, *_: object) -> None:
        self.bar.close()
        if self.wandb:
            self.wandb.finish()

    def _record(self, scores: dict[str, Any]) -> dict[str, Any]:
        """Where the run stands, the scores, and the means since the last record. wandb gets a copy."""
        progress = self.progress
        record: dict[str, Any] = {"step": progress.step, "epoch": progress.epoch, "seconds": round(progress.seconds, 1)}
        record |= scores | self._means()
        self.sums.clear()
        self.seconds_before = progress.seconds
        if self.wandb:
            scalars = {name: value for name, value in record.items() if name != "accuracy"}
            slots = {f"accuracy/slot{k}": value for k, value in enumerate(record.get("accuracy", []), start=1)}
            self.wandb.log(scalars | slots, progress.step)
        return record

    def _write(self) -> None:
        """The whole file, with at most one line for a step."""
        by_step: dict[int, dict[str, Any]] = defaultdict(dict)
        for record in self.progress.losses + self.progress.log:
            by_step[record["step"]] |= record
        if LEADER:
            write_private(self.path, "".join(json.dumps(by_step[step]) + "\n" for step in sorted(by_step)))

    def _means(self) -> dict[str, Any]:
        """Since the last record, over all slots by their weights."""
        sums = dict(self.sums)
        weight = sums.pop("weight", 0)
        if not weight:
            return {}
        speed = sums.pop("tokens") / (self.progress.seconds - self.seconds_before)
        means = {name: np.round(value / weight, 4).tolist() for name, value in sums.items() if name != "bad_rows"}
        return means | {"tokens_per_second": round(speed)}

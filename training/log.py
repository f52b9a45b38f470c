"""What a run reports as it goes: a progress bar, and each evaluation on stderr, in log.jsonl and on wandb."""

import json
from collections import defaultdict
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from common.files import write_private
from common.messages import LEADER, say
from training.state import Progress


def duration(seconds: float) -> str:
    return f"{timedelta(seconds=round(min(seconds, 1e9)))} (h:mm:ss)"


class Log:
    def __init__(self, out: Path, progress: Progress, done: float, wandb_project: str | None) -> None:
        self.path = out / "log.jsonl"
        self.progress = progress
        self.first_step = progress.step
        self.sums: dict[str, Any] = defaultdict(float)  # of the steps' metrics since the last evaluation
        self.seconds_before = progress.seconds  # at the last evaluation
        layout = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        self.bar = tqdm(total=1.0, initial=done, bar_format=layout, smoothing=0, miniters=0, disable=not LEADER)
        self.wandb = None
        if wandb_project and LEADER:
            import wandb

            self.wandb = wandb.init(project=wandb_project, config=progress.settings)

    def step(self, sums: dict[str, Any], done: float) -> None:
        """`sums` are the step's metrics, and empty if it was skipped. `done` is the share of the run behind it."""
        if not sums:
            say(f"step {self.progress.step} was skipped: its loss is not finite")
        for name, value in sums.items():
            self.sums[name] += value
        means = self._means()
        if means:
            status = f"step {self.progress.step}, loss {means['loss']:.3f}, {means['tokens_per_second']:,.0f} tokens/s"
            self.bar.set_postfix_str(status, refresh=False)
        self.bar.update(done - self.bar.n)
        if self.progress.step == self.first_step + 3 and done < 1:
            remaining = self.progress.seconds / done * (1 - done)
            say(f"At this pace, the remaining steps will take about {duration(remaining)}")

    def evaluation(self, scores: dict[str, Any]) -> None:
        progress = self.progress
        record: dict[str, Any] = {"step": progress.step, "epoch": progress.epoch, "seconds": round(progress.seconds, 1)}
        record |= scores | self._means()
        progress.log.append(record)
        self.sums.clear()
        self.seconds_before = progress.seconds

        say(", ".join(f"{name} {np.round(value, 2)}" for name, value in record.items()))
        if LEADER:  # written whole, so that a resumed run repeats no line
            write_private(self.path, "".join(json.dumps(each) + "\n" for each in progress.log))
        if self.wandb:
            scalars = {name: value for name, value in record.items() if name != "accuracy"}
            slots = {f"accuracy/slot{k}": value for k, value in enumerate(record.get("accuracy", []), start=1)}
            self.wandb.log(scalars | slots, progress.step)

    def close(self) -> None:
        self.bar.close()
        if self.wandb:
            self.wandb.finish()

    def _means(self) -> dict[str, Any]:
        """Since the last evaluation, over all slots by their weights."""
        sums = dict(self.sums)
        weight = sums.pop("weight", 0)
        if not weight:
            return {}
        speed = sums.pop("tokens") / (self.progress.seconds - self.seconds_before)
        means = {name: np.round(value / weight, 4).tolist() for name, value in sums.items() if name != "bad_rows"}
        return means | {"tokens_per_second": round(speed)}

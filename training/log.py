"""What a run reports: a progress bar, and a record of each evaluation on stderr, in log.jsonl and on wandb."""

import json
from collections import defaultdict
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from common.messages import LEADER, say
from training.state import Progress


class Log:
    def __init__(self, out: Path, progress: Progress, done: float, wandb_project: str | None) -> None:
        self.path, self.progress, self.first_step = out / "log.jsonl", progress, progress.step
        self.sums: dict[str, Any] = defaultdict(float)  # since the last evaluation
        self.seconds = progress.seconds
        layout = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        self.bar = tqdm(total=1.0, initial=done, bar_format=layout, smoothing=0, miniters=0, disable=not LEADER)
        self.wandb = None
        if wandb_project and LEADER:
            import wandb

            self.wandb = wandb.init(project=wandb_project, config=progress.settings)

    def step(self, sums: dict[str, Any], done: float) -> None:
        if not sums:
            say(f"step {self.progress.step} was skipped: its loss is not finite")
        for name, value in sums.items():
            self.sums[name] += value
        if means := self._means():
            status = f"step {self.progress.step}, loss {means['loss']:.3f}, {means['tokens_per_second']:,.0f} tokens/s"
            self.bar.set_postfix_str(status, refresh=False)
        self.bar.update(done - self.bar.n)
        if self.progress.step == self.first_step + 3 and done < 1:
            left = timedelta(seconds=round(self.progress.seconds / done * (1 - done)))
            say(f"At this pace, the remaining steps will take about {left} (h:mm:ss)")

    def evaluation(self, scores: dict[str, Any]) -> None:
        at = self.progress
        record: dict[str, Any] = {"step": at.step, "epoch": at.epoch, "seconds": round(at.seconds, 1)}
        record |= scores | self._means()
        at.log.append(record)
        self.sums.clear()
        self.seconds = at.seconds
        say(", ".join(f"{name} {np.round(value, 2)}" for name, value in record.items()))
        if LEADER:  # written whole, so that a resumed run repeats no line
            self.path.write_text("".join(json.dumps(each) + "\n" for each in at.log), encoding="utf-8")
        if self.wandb:
            slots = {f"accuracy/slot{k}": value for k, value in enumerate(record.get("accuracy", []), start=1)}
            self.wandb.log({name: value for name, value in record.items() if name != "accuracy"} | slots, at.step)

    def close(self) -> None:
        self.bar.close()
        if self.wandb:
            self.wandb.finish()

    def _means(self) -> dict[str, Any]:
        sums = dict(self.sums)
        if not (weight := sums.pop("weight", 0)):
            return {}
        speed = sums.pop("tokens") / (self.progress.seconds - self.seconds)
        means = {name: np.round(value / weight, 4).tolist() for name, value in sums.items() if name != "bad_rows"}
        return means | {"tokens_per_second": round(speed)}

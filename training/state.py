"""The state of a run, saved so that a kill or a full disk at any moment leaves the last save whole.

state/progress.json                   where the run stands, and which folder has its tensors; replacing it is the commit
state/<folder>/rank<r>.safetensors    "<parameter>/weight" and "<parameter>/<optimiser's key>", for that rank's share,
                                      and from rank 0 "<buffer>/weight"

Tensors go by name, so any number of ranks can read what another number wrote.
"""

import json
import re
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from checkpoint.folder import drafter_folder
from common.files import FULL_DISK, read_tensors, replacing, write_tensors
from common.messages import NotFound, Refusal, refusing
from configurator import Settings
from model import Drafter
from training.optimizer import Optimizer
from training.ranks import Ranks
from training.settings import OF_THE_COMMAND, run_settings

FORMAT = 1


@dataclass
class Progress:
    settings: dict[str, Any]  # train.py's
    config: dict[str, Any]  # the drafter's config.json
    data: str  # the corpus's hash
    step: int = 0
    epoch: int = 0
    row: int = 0  # the next one in this epoch
    seconds: float = 0.0  # spent in steps
    skipped: int = 0  # steps in a row whose gradient was not finite
    log: list[dict[str, Any]] = field(default_factory=list)  # the evaluations so far
    losses: list[dict[str, Any]] = field(default_factory=list)  # the lines of log.jsonl between evaluations
    peak_rounds: list[list[int]] = field(default_factory=list)  # of the evaluation with the highest tau_tree
    # the exported drafter, in out_dir/drafter
    exported_step: int | None = None
    best_tau: float = 0.0  # its tau_tree; 0 if there is no such drafter, or if it has not been evaluated
    engine_tau: float | None = None  # its tau as vLLM and SGLang run it, measured when the run ends
    # the files
    folder: str = ""
    format: int = FORMAT


def read_progress(out_dir: Path) -> Progress:
    path = out_dir / "state" / "progress.json"
    if not path.exists():
        advice = (
            "check out_dir, which all nodes must see, or repeat the first command, which keeps any data that it wrote"
        )
        raise NotFound(f"there is no run to resume in {out_dir}: {advice}")
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        if stored["format"] > FORMAT:
            raise ValueError("a newer nanodflash wrote it, so upgrade")
        progress = Progress(**stored)
        if "exported_step" not in stored:
            _find_exported_step(progress)
        return progress
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise Refusal(f"cannot read {path} ({error}): {_how_to_start_anew(out_dir)}") from error


def _find_exported_step(progress: Progress) -> None:
    """Older runs recorded only the exported drafter's tau. The oldest could export the random drafter of step 0."""
    steps = [record["step"] for record in progress.log if record["tau_tree"] == progress.best_tau]
    progress.exported_step = max(steps, default=None)
    if progress.exported_step == 0 and progress.settings["init_from"] == "scratch":
        progress.best_tau = 0.0


def _how_to_start_anew(out_dir: Path) -> str:
    if (drafter_folder(out_dir) / "config.json").exists():
        return f"--init_from={out_dir} with another --out_dir starts anew from its drafter"
    return "the first command with --overwrite starts anew"


def _saved_buffers(drafter: Drafter) -> dict[str, Tensor]:
    persistent = drafter.state_dict().keys()
    return {name: buffer for name, buffer in drafter.named_buffers() if name in persistent}


def save_state(out_dir: Path, drafter: Drafter, optimizer: Optimizer, progress: Progress, ranks: Ranks) -> None:
    """Every rank calls this, and writes the parameters that it optimises."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in drafter.named_parameters()}
    tensors = {}
    for parameter, master, state in optimizer.share():
        for key, tensor in {"weight": master, **state}.items():
            tensors[f"{names[parameter]}/{key}"] = tensor
    if ranks.rank == 0:  # DDP gives every rank the buffers of rank 0
        tensors |= {f"{name}/weight": buffer for name, buffer in _saved_buffers(drafter).items()}

    root = out_dir / "state"
    progress.folder = ranks.gather(f"step{progress.step}-{uuid.uuid4().hex[:8]}")[0]
    folder = root / progress.folder
    fault = None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_tensors(folder / f"rank{ranks.rank}.safetensors", tensors)
    except OSError as error:
        fault = str(error)
    faults = [each for each in ranks.gather(fault) if each]
    if faults:
        shutil.rmtree(folder, ignore_errors=True)
        raise Refusal(f"cannot save to {root} ({faults[0]}): make room, then resume from the last save")

    save_progress(out_dir, progress, ranks)
    if ranks.rank == 0:
        remove_saves(out_dir, but=progress.folder)


def remove_saves(out_dir: Path, but: str = "") -> None:
    for folder in out_dir.glob("state/step*"):
        if re.fullmatch(r"step\d+-[0-9a-f]{8}", folder.name) and folder.name != but:
            shutil.rmtree(folder, ignore_errors=True)  # NFS keeps the files that are still mapped


def save_progress(out_dir: Path, progress: Progress, ranks: Ranks) -> None:
    """Replace progress.json in one piece. The tensors of its step must be in `progress.folder` already."""
    if ranks.rank == 0:
        with refusing(FULL_DISK), replacing(out_dir / "state" / "progress.json") as draft:
            draft.write_text(json.dumps(asdict(progress), indent=1), encoding="utf-8")


@torch.no_grad()
def load_state(out_dir: Path, drafter: Drafter, optimizer: Optimizer, progress: Progress) -> None:
    """Every rank reads all the weights, and keeps the masters and the optimiser's state of its own share."""
    folder = out_dir / "state" / progress.folder
    weights = dict(drafter.named_parameters()) | _saved_buffers(drafter)
    masters = {parameter: master for parameter, master, _ in optimizer.share()}
    states = {parameter: state for parameter, _, state in optimizer.share()}
    missing = set(weights)
    for stored, tensor in _read_state(folder, out_dir):
        name, key = stored.rsplit("/", 1)
        weight = weights.get(name)
        if weight is None or (key == "weight" and weight.shape != tensor.shape):
            raise Refusal(f"{folder} has a {name} that the drafter lacks: resume with the model.py that began the run")
        if key == "weight":
            missing.discard(name)
            weight.copy_(tensor)
            if weight in masters:
                masters[weight].copy_(tensor)
        elif weight in states:
            states[weight][key] = tensor.to(weight.device, copy=True)
    if missing:
        advice = f"all nodes must see the same out_dir, and {_how_to_start_anew(out_dir)}"
        raise Refusal(f"{folder} is damaged, or {min(missing)} was added to the drafter since: {advice}")


def _read_state(folder: Path, out_dir: Path) -> Iterator[tuple[str, Tensor]]:
    try:
        for path in folder.glob("rank*.safetensors"):
            yield from read_tensors(path)
    except SafetensorError as error:
        raise Refusal(f"{folder} is damaged ({error}): {_how_to_start_anew(out_dir)}") from error


def saved_settings(settings: Settings) -> dict[str, Any]:
    """What a resumed run starts from, before its flags are applied."""
    if settings.init_from != "resume":
        return {}
    progress = read_progress(Path(settings.out_dir))
    saved = run_settings(settings, progress.settings, progress.config)
    return {name: value for name, value in saved.items() if name not in OF_THE_COMMAND}

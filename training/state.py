"""The state of a run, saved so that a kill or a full disk at any moment leaves the last one whole.

state/progress.json         where the run stands, and which folder holds its tensors; replacing it is the commit
state/<folder>/rank<r>.safetensors   "<parameter>/weight" and "<parameter>/<optimiser's key>", for that rank's share

Tensors go by name, so any number of ranks can read what another number wrote.
"""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from common.files import read_tensors, write_synced, write_tensors
from common.messages import NotFound, Refusal, refusing
from model import Drafter
from training.optimizer import Optimizer
from training.ranks import Ranks
from training.settings import check_unchanged

FORMAT = 1


@dataclass
class Progress:
    settings: dict[str, Any]  # train.py's
    config: dict[str, Any]  # the drafter's config.json
    data: str  # the corpus's fingerprint
    step: int = 0
    epoch: int = 0
    row: int = 0  # the next one in this epoch
    seconds: float = 0.0  # spent in steps
    skipped: int = 0  # steps in a row whose gradient was not finite
    best_tau: float = 0.0  # of the drafter in out_dir; 0 if there is none, or if it was never evaluated
    log: list[dict[str, Any]] = field(default_factory=list)  # the evaluations so far
    folder: str = ""
    format: int = FORMAT


def read_progress(out_dir: Path) -> Progress:
    path = out_dir / "state" / "progress.json"
    if not path.exists():
        advice = "check out_dir, or repeat the first command, which keeps any data that it wrote"
        raise NotFound(f"there is no run to resume in {out_dir}: {advice}")
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        if stored["format"] > FORMAT:
            raise ValueError("a newer nanodflash wrote it, so upgrade")
        return Progress(**stored)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise Refusal(f"cannot read {path} ({error}): {start_anew(out_dir)}") from error


def start_anew(out_dir: Path) -> str:
    if (out_dir / "config.json").exists():
        return f"--init_from={out_dir} with another --out_dir starts anew from its drafter"
    return "the first command with --overwrite starts anew"


def save_state(out_dir: Path, drafter: Drafter, optimizer: Optimizer, progress: Progress, ranks: Ranks) -> None:
    """Every rank calls this, and writes the parameters that it optimises."""
    root = out_dir / "state"
    names: dict[torch.Tensor, str] = {parameter: name for name, parameter in drafter.named_parameters()}
    progress.folder = ranks.gather(f"step{progress.step}-{uuid.uuid4().hex[:8]}")[0]
    folder = root / progress.folder
    tensors: dict[str, torch.Tensor] = {}
    for parameter, master, state in optimizer.share():
        tensors |= {f"{names[parameter]}/{key}": value for key, value in {"weight": master, **state}.items()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_tensors(folder / f"rank{ranks.rank}.safetensors", tensors)
        if ranks.rank == 0:
            write_synced(folder / "progress.json", [json.dumps(asdict(progress), indent=1).encode()])
        fault = None
    except OSError as error:
        fault = str(error)
    if fault := next(filter(None, ranks.gather(fault)), None):
        shutil.rmtree(folder, ignore_errors=True)
        raise Refusal(f"cannot save to {root} ({fault}): make room, then resume from the last save")
    if ranks.rank == 0:
        (folder / "progress.json").replace(root / "progress.json")
        for old in set(root.glob("step*")) - {folder}:
            shutil.rmtree(old, ignore_errors=True)  # NFS keeps the files that are still mapped


@torch.no_grad()
def load_state(out_dir: Path, drafter: Drafter, optimizer: Optimizer, progress: Progress) -> None:
    folder, parameters = out_dir / "state" / progress.folder, dict(drafter.named_parameters())
    share, missing = {parameter: rest for parameter, *rest in optimizer.share()}, set(parameters)
    try:
        for stored, tensor in (pair for path in folder.glob("rank*.safetensors") for pair in read_tensors(path)):
            name, key = stored.split("/")
            master, state = share.get(parameters[name], (None, None))
            if key == "weight":
                missing.remove(name)
                parameters[name].copy_(tensor)
            if isinstance(master, torch.Tensor) and key == "weight":
                master.copy_(tensor)
            elif isinstance(state, dict):
                state[key] = tensor.to(parameters[name].device, copy=True)
        if missing:
            raise KeyError(f"{min(missing)} is missing")
    except (SafetensorError, KeyError) as error:
        advice = f"all nodes must see the same out_dir, and {start_anew(out_dir)}"
        raise Refusal(f"{folder} is damaged ({error}): {advice}") from error


# ---------------------------------------------------------------------------------------------------------------------
# out_dir: one run at a time, and none replaced by mistake.


def saved_settings(settings: Any) -> dict[str, Any]:
    """What a resumed run starts from, before its command line is applied again."""
    if settings.init_from != "resume":
        return {}
    saved = read_progress(Path(settings.out_dir)).settings
    return {name: value for name, value in saved.items() if name not in ("out_dir", "overwrite", "init_from")}


@contextmanager
def open_folder(settings: Any, ranks: Ranks) -> Iterator[Progress | None]:
    """Hold out_dir, and yield the run that is to go on in it, if any."""
    out = Path(settings.out_dir)
    if settings.show_mask:  # which writes nothing there
        yield None
        return
    with ExitStack() as stack:
        if ranks.rank == 0:
            stack.enter_context(_locked(out))
        ranks.wait()
        progress = _run_in(out, settings)
        ranks.wait()  # all have looked before any writes
        yield progress


def clear_run(out: Path) -> None:
    """For `overwrite`. The state goes first, so that a kill leaves no run that is half of two."""
    for name in ("state/progress.json", "config.json", "model.safetensors", "log.jsonl"):
        (out / name).unlink(missing_ok=True)
    shutil.rmtree(out / "state", ignore_errors=True)


def _run_in(out: Path, settings: Any) -> Progress | None:
    config, has_state = out / "config.json", (out / "state" / "progress.json").exists()
    if settings.init_from == "resume" or (has_state and settings.prepare_only and not settings.overwrite):
        progress = read_progress(out)
        check_unchanged(settings, progress.settings)
        return progress
    if config.exists() and b"DFlash" not in config.read_bytes() and not has_state:
        raise Refusal(f"{out} holds a model that is not a drafter: give another --out_dir")
    if has_state and not settings.overwrite:
        raise Refusal(f"{out} holds a run: add --init_from=resume, another --out_dir, or --overwrite=True")
    if config.exists() and not (settings.overwrite or settings.prepare_only):
        raise Refusal(f"{out} holds a drafter: give another --out_dir, or add --overwrite=True")
    return None


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    """The system drops the lock with the process, however that ends. A refused command leaves no trace of it."""
    new = [folder for folder in (out, *out.parents) if not folder.exists()]
    lock = FileLock(out / ".lock")
    with refusing("give an out_dir that you can write to"):
        out.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise Refusal(f"another run is using {out}: wait for it to end, or give another --out_dir") from None
    try:
        yield
    finally:
        with suppress(OSError):
            (out / ".lock").unlink()
            for folder in new:
                folder.rmdir()  # only if it is still empty
        lock.release()

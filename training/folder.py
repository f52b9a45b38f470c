"""A run in out_dir: one at a time, none replaced by mistake, and its drafter apart from all that is private."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from checkpoint.folder import (
    DRAFTER,
    DRAFTER_FILES,
    TARGET_PATH,
    claimed,
    kept_private,
    refuse_to_replace,
    we_wrote,
)
from common.files import write_private
from common.messages import Refusal, refusing
from configurator import Settings
from model import Drafter
from training.ranks import Ranks
from training.settings import check_changes, run_settings
from training.state import Progress, read_progress, remove_saves


@contextmanager
def open_folder(settings: Settings, ranks: Ranks) -> Iterator[Progress | None]:
    """Hold out_dir, and yield the run that is to go on in it, if any."""
    out = Path(settings.out_dir)
    if settings.show_mask:  # which writes nothing there
        yield None
        return
    with ExitStack() as stack:
        with ranks.refusing_together():
            if ranks.rank == 0:
                stack.enter_context(claimed(out))
                stack.enter_context(_locked(out))
                stack.enter_context(kept_private(out))
        _check_shared(out, ranks)
        with ranks.refusing_together():  # and so all have looked before any writes
            progress = _run_to_resume(out, settings)
        yield progress


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    """The system drops the lock with the process, however that ends."""
    lock = FileLock(out / ".lock", mode=0o600)
    with refusing("give an out_dir that you can write to"):
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise Refusal(f"another run is using {out}: wait for it to end, or give another --out_dir") from None
    try:
        yield
    finally:
        with suppress(OSError):
            (out / ".lock").unlink()
        lock.release()


def _check_shared(out: Path, ranks: Ranks) -> None:
    """Rank 0 makes a file with a new name, and every rank looks for it."""
    probe = out / ranks.gather(f".probe-{uuid.uuid4().hex}")[0]
    if ranks.rank == 0:
        probe.touch()
    ranks.wait()
    seen = ranks.gather(probe.exists())
    if ranks.rank == 0:
        probe.unlink()
    if not all(seen):
        advice = "give an out_dir on a file system that all nodes share"
        raise Refusal(f"rank {seen.index(False)} has another {out} than rank 0: {advice}")


def _run_to_resume(out: Path, settings: Settings) -> Progress | None:
    """None for a new run, which is refused if it would replace something without `overwrite`."""
    has_state = (out / "state" / "progress.json").exists()
    prepares_again = has_state and settings.prepare_only and not settings.overwrite  # so the tokens must not change
    if settings.init_from == "resume" or prepares_again:
        progress = read_progress(out)
        check_changes(settings, run_settings(settings, progress.settings, progress.config))
        return progress
    if has_state and not settings.overwrite:
        raise Refusal(f"{out} holds a run: add --init_from=resume, another --out_dir, or --overwrite=True")
    for name in ("log.jsonl", f"{DRAFTER}/config.json"):
        refuse_to_replace(out, name)
    has_drafter = (out / DRAFTER / "model.safetensors").exists() or has_drafter_on_top(out)
    if has_drafter and not (settings.overwrite or settings.prepare_only):
        raise Refusal(f"{out} holds a drafter: give another --out_dir, or add --overwrite=True")
    return None


def clear_run(out: Path) -> None:
    """For `overwrite`. The state goes first, so that a kill leaves no run that is half of two."""
    for name in ("state/progress.json", "log.jsonl", TARGET_PATH):
        (out / name).unlink(missing_ok=True)
    for name in DRAFTER_FILES:
        (out / DRAFTER / name).unlink(missing_ok=True)
    _remove_drafter_on_top(out)
    remove_saves(out)


def export_drafter(out: Path, drafter: Drafter, held_out_tau: float) -> None:
    """Write out/drafter. The path of a local target goes beside that folder, and not into its config.json."""
    config = drafter.config
    record = (config.trained_on or {}) | {"tau": held_out_tau or None}  # 0 if it has not been measured
    exported = replace(config, trained_on=record)
    if config.target and Path(config.target).is_absolute():
        write_private(out / TARGET_PATH, config.target)
        exported = replace(exported, target=None)
    drafter.config = exported
    try:
        drafter.save_pretrained(out / DRAFTER, torch.bfloat16, overwrite=True)
    finally:
        drafter.config = config
    _remove_drafter_on_top(out)


def has_drafter_on_top(out: Path) -> bool:
    """Where earlier releases exported it."""
    return we_wrote(out, "config.json")


def _remove_drafter_on_top(out: Path) -> None:
    if has_drafter_on_top(out):
        for name in DRAFTER_FILES:
            (out / name).unlink(missing_ok=True)

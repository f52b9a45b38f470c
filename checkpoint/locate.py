"""Which drafter and target the scripts use when none is named."""

from pathlib import Path

from checkpoint.config import DrafterConfig
from checkpoint.files import ROOT, read_config
from checkpoint.folder import DRAFTER_FILES, drafter_folder, has_run
from common.messages import NotFound, Refusal, say
from target.info import TargetInfo, read_info

BUNDLED = ROOT / "pretrained" / "smollm2-135m"


def default_drafter(out_dir: str) -> str:
    """The drafter in out_dir, or the bundled one if no run has begun in the default out_dir."""
    out = Path(out_dir)
    if any((drafter_folder(out) / name).exists() for name in DRAFTER_FILES):
        return out_dir
    if has_run(out):
        raise NotFound(f"the run in {out} has exported no drafter yet: let train.py finish it, or give --drafter")
    if out_dir != "out":  # a slip, which the loader reports
        return out_dir
    say(f"There is no drafter in {out_dir}/, so this is the bundled one, for SmolLM2-135M-Instruct")
    return str(BUNDLED)


def target_of(drafter: str, target: str | None, config: DrafterConfig | None = None) -> TargetInfo:
    """The target that was asked for, or else the one that the drafter records. Checks the pair before any slow load."""
    config = config or read_config(drafter)
    name = target or config.target
    if not name:
        raise Refusal(f"{drafter} does not say which target it is for: add --target=NAME")
    try:
        info = read_info(name)
    except Refusal as error:
        if target:
            raise
        raise Refusal(f"pass --target, as {drafter}'s own cannot be found: {error}") from None
    config.check_fits(info)
    return info

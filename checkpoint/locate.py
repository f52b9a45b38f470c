"""Which drafter and target the scripts use when none is named."""

from pathlib import Path

from checkpoint.config import DrafterConfig
from checkpoint.files import ROOT, read_config
from common.messages import Refusal, say
from target.info import TargetInfo, read_info

BUNDLED = ROOT / "pretrained" / "smollm2-135m"


def default_drafter(out_dir: str) -> str:
    """The drafter in out_dir, or the bundled one if the default out_dir is empty. Any other empty one is a slip."""
    if out_dir != "out" or Path(out_dir, "config.json").exists() or Path(out_dir, "model.safetensors").exists():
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

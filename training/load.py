"""Which drafter and target the scripts use when none is named."""

from pathlib import Path

from data.checkpoint import DrafterConfig, read_config
from model import Drafter
from target import Target
from target.card import Card, read_card
from target.messages import Refusal, say

BUNDLED = Path(__file__).parent.parent / "pretrained" / "smollm2-135m"


def default_drafter(out_dir: str) -> str:
    """The one in out_dir. Only the default out_dir may be empty: any other is more likely a slip."""
    if out_dir != "out" or Path(out_dir, "config.json").exists() or Path(out_dir, "model.safetensors").exists():
        return out_dir
    say(f"There is no drafter in {out_dir}/, so this is the bundled one, for SmolLM2-135M-Instruct")
    return str(BUNDLED)


def target_of(drafter: str, target: str | None, config: DrafterConfig | None = None) -> Card:
    """The target that was asked for, or else the one that the drafter records. Checks the pair before any slow load."""
    config = config or read_config(drafter)
    if not (name := target or config.target):
        raise Refusal(f"{drafter} does not say which target it is for: add --target=NAME")
    try:
        card = read_card(name)
    except Refusal as error:
        raise error if target else Refusal(f"pass --target, as {drafter}'s own cannot be found: {error}") from None
    config.check_fits(card)
    return card


def load_models(
    drafters: list[str], name: str | None, device: str = "auto", dtype: str = "auto", compile: bool = False
) -> tuple[Target, list[Drafter]]:
    """The target, with a tokenizer, and the drafters in these folders."""
    configs = {folder: read_config(folder) for folder in drafters}
    card = target_of(drafters[0], name, configs[drafters[0]]) if drafters else read_card(str(name))
    for config in configs.values():
        config.check_fits(card)
    target = Target.from_pretrained(card, device, dtype, compile)
    if target.tokenizer is None:
        raise Refusal(f"{target.name} has no tokenizer to read prompts with: add its files to that folder")
    return target, [Drafter.from_pretrained(folder, target, configs[folder]) for folder in drafters]

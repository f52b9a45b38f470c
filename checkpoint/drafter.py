"""From a config or a checkpoint to a drafter of the class that it needs, and back."""

from pathlib import Path
from typing import Any

import torch

from checkpoint.config import DrafterConfig
from checkpoint.files import read_config, read_weights, write_drafter
from checkpoint.imported import ImportedConfig
from checkpoint.locate import target_of
from common.messages import Refusal
from model import Drafter
from target import Target
from target.info import read_info


def new_drafter(config: DrafterConfig, target: Target, base: type[Drafter] = Drafter) -> Any:
    """With random weights. `base` may be a subclass of one's own."""
    config.check_fits(target)
    needed = Drafter
    if isinstance(config, ImportedConfig) and not config.is_dflash2:
        from extensions.imported import ImportedDrafter

        needed = ImportedDrafter
    elif config.selector_rank:
        from extensions.dflash2 import DFlash2Drafter

        needed = DFlash2Drafter
    elif config.shortlist:
        from extensions.shortlist import ShortlistDrafter

        needed = ShortlistDrafter
    if issubclass(needed, base):
        base = needed
    elif not issubclass(base, needed):
        raise Refusal(f"this drafter is a {needed.__name__}: derive {base.__name__} from that class")
    return base(config.with_embedding_scale(target), target)


def load_drafter(
    name_or_dir: str | Path,
    target: Target,
    config: DrafterConfig | None = None,
    dtype: torch.dtype | None = None,
    base: type[Drafter] = Drafter,
) -> Drafter:
    config = config or read_config(name_or_dir)
    with torch.device("meta"):  # the checkpoint replaces every weight, so none is initialised
        drafter = new_drafter(config, target, base)
    if list(drafter.buffers()):  # but it need not hold a buffer
        drafter = new_drafter(config, target, base)
    config.note_if_trained_for_another(target)
    drafter.load_state_dict(read_weights(name_or_dir, like=drafter.state_dict(), config=config), assign=True)
    return drafter.to(target.device, dtype or target.dtype).eval()


def save_drafter(drafter: Any, folder: str | Path, dtype: torch.dtype | None = None, overwrite: bool = False) -> None:
    weights = drafter.state_dict()
    if drafter.config.selector_rank and drafter.config.codebook_mlp:
        weights = drafter.candidate_selector.fold(weights)
    write_drafter(folder, drafter.config.as_saved(), weights, drafter.target.config.model_type, dtype, overwrite)


def load_models(
    drafters: list[str],
    name: str | None,
    device: str = "auto",
    dtype: str = "auto",
    compile: bool = False,
    graphs: bool = True,
    kernel: bool = True,
) -> tuple[Target, list[Drafter]]:
    """The target, with a tokenizer, and the drafters in these folders."""
    configs = {folder: read_config(folder) for folder in drafters}
    info = target_of(drafters[0], name, configs[drafters[0]]) if drafters else read_info(str(name))
    for config in configs.values():
        config.check_fits(info)
    target = Target.from_pretrained(info, device, dtype, compile, graphs, kernel)
    if target.tokenizer is None:
        raise Refusal(f"{target.name} has no tokenizer to read prompts with: add its files to that folder")
    return target, [load_drafter(folder, target, configs[folder]) for folder in drafters]

"""train.py's defaults are there to be edited, so a test that depends on one pins it with these."""

import re

from scripts import ROOT

from training.fit import FIT

OTHERS = dict(
    fit=True, seed=0, data=None, regenerate=False, temperature=0.0, thinking=0.0, mask_token_id=None, noise_start=0.0,
    noise_end=0.0, recompute=True, max_iters=None, max_minutes=None, eval_interval=None, eval_data=None,
    tree_budget=16, export="best", wandb_project=None,
)  # fmt: skip
PLAIN = FIT.fallbacks | OTHERS  # to give as flags


def train_script(folder, **edits):
    """Writes a train.py that leaves open all that it can, but for these edited defaults."""
    source = (ROOT / "train.py").read_text(encoding="utf-8")
    values = dict.fromkeys(FIT.fallbacks, "FIT") | {name: repr(value) for name, value in (OTHERS | edits).items()}
    for name, value in values.items():
        source, found = re.subn(rf"^({name}(: [^=]+)? =) .*", rf"\1 {value}", source, flags=re.MULTILINE)
        assert found == 1
    (folder / "train.py").write_text(source, encoding="utf-8")
    return folder / "train.py"

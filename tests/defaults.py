"""train.py's defaults are there to be edited, so a test that depends on one pins it with these."""

import ast

from scripts import ROOT

from configurator import assigned
from training.fit import FIT

OTHERS = dict(
    fit=True, seed=0, data=None, regenerate=False, temperature=0.0, thinking=0.0, mask_token_id=None, noise_start=0.0,
    noise_end=0.0, recompute=True, max_iters=None, max_minutes=None, eval_interval=None, eval_data=None,
    tree_budget=16, export="best", wandb_project=None,
)  # fmt: skip
PLAIN = FIT.fallbacks | OTHERS  # to give as flags


def train_script(folder, **edits):
    """Writes a train.py that leaves open all that it can, but for these edited defaults."""
    module = ast.parse((ROOT / "train.py").read_bytes())
    values = dict.fromkeys(FIT.fallbacks, "FIT") | {name: repr(value) for name, value in (OTHERS | edits).items()}
    for statement in module.body:
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            for name in assigned(statement) & values.keys():
                statement.value = ast.parse(values.pop(name), mode="eval").body
    assert not values
    (folder / "train.py").write_text(ast.unparse(module), encoding="utf-8")
    return folder / "train.py"

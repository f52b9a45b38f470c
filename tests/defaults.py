"""train.py's defaults are there to be edited, so a test that depends on one pins it with these."""

import ast

from scripts import ROOT

from configurator import assigned

PLAIN = dict(  # to give as flags, so none of them is one that another setting can switch off
    seed=0, data=None, regenerate=False, conversations=2000, max_new_tokens=512, temperature=0.0, thinking=0.5,
    block_size=16, layers=5, sliding_layers=0, target_layer_ids=None, mask_token_id=None, intermediate_size=None,
    selector_rank=0, shortlist=0, max_anchors=512, dpace=False, kl_weight=0.0, cap_weight=0.0, noise_start=0.0,
    noise_end=0.0, pack_length=None, rows_per_step=32, recompute=True, keep_gib=0.0, optimizer="adamw",
    learning_rate=6e-4, warmup=0.04, weight_decay=0.0, max_iters=None, max_minutes=None, eval_interval=None,
    eval_data=None, eval_prompts=32, eval_tokens=128, tree_budget=16, wandb_project=None,
)  # fmt: skip


def train_script(folder, **edits):
    """Writes a train.py with the plain defaults, but for these edits."""
    module = ast.parse((ROOT / "train.py").read_bytes())
    values = {name: repr(value) for name, value in (PLAIN | dict(epochs=6.0) | edits).items()}
    for statement in module.body:
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            for name in assigned(statement) & values.keys():
                statement.value = ast.parse(values.pop(name), mode="eval").body
    assert not values
    (folder / "train.py").write_text(ast.unparse(module), encoding="utf-8")
    return folder / "train.py"

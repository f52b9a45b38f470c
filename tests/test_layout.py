"""Imports point one way, every file has its place, and the two papers need none of the optional folders."""

import ast
import json
import shutil
import subprocess
import sys

from scripts import ROOT, flags
from tiny import save_target

OPTIONAL = {"fast", "extensions", "tools"}
LADDER = [  # at the top of a file, each may import its own rung and those below
    "tools",
    "fast extensions",
    "train sample bench",
    "training",
    "evaluation",
    "ddtree",
    "checkpoint data",
    "model",
    "target",
    "configurator",
    "common",
]
RUNG = {name: rung for rung, names in enumerate(LADDER) for name in names.split()}
NOT_SOURCE = {"config", "tests", "test_smoke"}


def imports_in(nodes):
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            yield node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def faults_in(root):
    """Inside a function, a file may also import fast/ and extensions/, and model.py its checkpoint."""
    for path in (*root.glob("*.py"), *root.glob("[!.]*/*.py")):
        top = path.relative_to(root).parts[0].removesuffix(".py")
        if top in NOT_SOURCE:
            continue
        if top not in RUNG:
            yield f"{top} is not on the ladder"
            continue
        tree = ast.parse(path.read_text(encoding="utf-8"))
        on_demand = {"fast", "extensions", *(["checkpoint"] if top == "model" else [])}
        for module in set(imports_in(ast.walk(tree))):
            package = module.split(".")[0]
            is_on_demand = package in on_demand and module not in imports_in(tree.body)
            if RUNG.get(package, RUNG[top]) < RUNG[top] and not is_on_demand:
                yield f"{path.name} imports {module}"


def test_imports_point_one_way():
    assert list(faults_in(ROOT)) == []


def test_an_unknown_folder_and_an_import_from_above_are_faults(tmp_path):
    for folder in ("utils", "target"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "helper.py").write_text("import os, ddtree\n")
    assert sorted(faults_in(tmp_path)) == ["helper.py imports ddtree", "utils is not on the ladder"]


# One process for the three scripts, as starting Python takes seconds.
DRIVER = """
import json, runpy, sys
for sys.argv in json.loads(sys.argv[1]):
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_the_two_papers_run_with_the_optional_folders_deleted(tmp_path):
    for path in (*ROOT.glob("*.py"), *ROOT.glob("[!.]*/*.py")):
        name = path.relative_to(ROOT)
        if name.parts[0] not in OPTIONAL:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            shutil.copy(path, tmp_path / name)
    target = save_target(tmp_path / "tiny-target", "qwen3_5")
    sizes = dict(target_layer_ids=[0, 2], mask_token_id=3, conversations=8, max_new_tokens=12, row_length=96)
    sizes |= dict(rows_per_step=1, max_anchors=8, epochs=1, eval_prompts=2, eval_tokens=6)
    decoding = flags(tree_budget=8, kernel=False, max_new_tokens=8, device="cpu")
    commands = [
        ["train.py", "config/ddtree.py", *flags(target=target, device="cpu", dtype="float32", **sizes)],
        ["sample.py", "--method=ddtree", "--prompt=Hello", *decoding],
        ["bench.py", "--methods=ddtree", "--prompts=2", *decoding],
    ]
    command = [sys.executable, "-c", DRIVER, json.dumps(commands)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    assert "passes: tau" in done.stderr
    ours = [row for row in json.loads((tmp_path / "out/bench.json").read_text())["speed"] if row["method"] == "ddtree"]
    assert ours and all(row["same text"] == row["n"] for row in ours)

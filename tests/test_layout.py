"""Imports point one way, and every file has its place."""

import ast

from scripts import ROOT

LADDER = [  # each may import its own rung and those below
    "tools",
    "train sample bench",
    "training",
    "evaluation",
    "ddtree extensions fast",
    "model",
    "checkpoint data",
    "target",
    "configurator",
    "common",
]
RUNG = {name: rung for rung, names in enumerate(LADDER) for name in names.split()}
NOT_SOURCE = {"config", "tests", "test_smoke"}
OF_THE_MODEL = {"extensions.dflash2", "extensions.shortlist", "extensions.ubtree"}  # model.py may import these parts


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def faults_in(root):
    for path in (*root.glob("*.py"), *root.glob("[!.]*/*.py")):
        top = path.relative_to(root).parts[0].removesuffix(".py")
        if top in NOT_SOURCE:
            continue
        if top not in RUNG:
            yield f"{top} is not on the ladder"
            continue
        for module in imports_of(path):
            is_above = RUNG.get(module.split(".")[0], RUNG[top]) < RUNG[top]
            switches_on_fast = top == "target" and module.startswith("fast.")
            if is_above and not switches_on_fast and not (top == "model" and module in OF_THE_MODEL):
                yield f"{path.name} imports {module}"


def test_imports_point_one_way():
    assert list(faults_in(ROOT)) == []


def test_an_unknown_folder_and_an_import_from_above_are_faults(tmp_path):
    for folder in ("utils", "target"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "helper.py").write_text("import os, ddtree\n")
    assert sorted(faults_in(tmp_path)) == ["helper.py imports ddtree", "utils is not on the ladder"]

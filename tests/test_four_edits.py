"""The manual's edits, applied as they are printed to a copy of the project."""

import json
import re
import shutil
import subprocess
import sys

from safetensors.torch import load_file
from scripts import ROOT, TINY, flags, log
from tiny import random_drafter, save_target

from target import Target

# One process for all the scripts, as starting Python takes seconds. The last part turns the head's output up and down.
DRIVER = """
import json, runpy, sys
for sys.argv in json.loads(sys.argv[1]):
    runpy.run_path(sys.argv[0], run_name="__main__")

import ddtree
from checkpoint.drafter import Target, load_models
sys.path.append("tests")
import tiny
target, [drafter] = load_models(["out"], None, "cpu")
depths = []
for bias in (-9.0, 9.0):
    drafter.confidence.bias.data.fill_(bias)
    method = ddtree.make_method(target, drafter, "calibrated", 3)
    method.start([5, 6, 7], target.prefill([5, 6], method.layer_ids)[1])
    depths.append(ddtree.next_tree(method, 7, 9).depths)
other = Target.from_pretrained(tiny.save_target("olmo2", "olmo2"), "cpu")
print(json.dumps([depths, "olmo2" in tiny.CONFIGS, other.config.model_type]))
"""


def apply_edits(folder):
    """Each hunk is a file's name, the new lines, and the line that they go before."""
    manual = (ROOT / "docs/how-it-works.md").read_text(encoding="utf-8")
    hunks = re.findall(r"^--- (\S+)\n((?:\+.*\n)+) (.*)\n", manual, re.MULTILINE)
    for name, added, before in hunks:
        source = (folder / name).read_text(encoding="utf-8")
        assert source.count(f"\n{before}") == 1, f"{name} needs one line that starts with {before!r}"
        lines = re.sub(r"^\+", "", added, flags=re.MULTILINE)
        (folder / name).write_text(source.replace(f"\n{before}", f"\n{lines}{before}"), encoding="utf-8")
    return len(hunks) == manual.count("\n--- ")


def test_the_edits_train_decode_and_are_measured(tmp_path):
    for path in (*ROOT.glob("*.py"), *ROOT.glob("[!.]*/*.py")):
        (tmp_path / path.relative_to(ROOT)).parent.mkdir(exist_ok=True)
        shutil.copy(path, tmp_path / path.relative_to(ROOT))
    assert apply_edits(tmp_path)
    target = Target.from_pretrained(save_target(tmp_path / "tiny-target"), "cpu")
    random_drafter(target).save_pretrained(tmp_path / "published")
    (tmp_path / "chats.json").write_text(json.dumps([{"prompt": word, "completion": "a b c d"} for word in "wxyz"]))
    shared = {name: TINY[name] for name in ("device", "dtype", "row_length", "eval_prompts", "eval_tokens")}
    commands = [
        ["train.py", *flags(**shared, target="tiny-target", data="chats.json", init_from="published", max_iters=2)],
        ["train.py", *flags(init_from="resume", max_iters=3, export="last")],
        ["sample.py", *flags(method="narrow", prompt="Hi", max_new_tokens=6, device="cpu")],
        ["bench.py", *flags(prompts=1, max_new_tokens=6, tree_budget=4, baselines=False, device="cpu")],
    ]
    command = [sys.executable, "-c", DRIVER, json.dumps(commands)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr

    last = log(tmp_path / "out")[-1]
    assert last["step"] == 3 and last["entropy"] > 0 and last["calibration"] > 0
    assert "confidence.weight" in done.stderr and "confidence.weight" in load_file(
        tmp_path / "out/drafter/model.safetensors"
    )
    timed = {row["method"] for row in json.loads((tmp_path / "out/bench.json").read_text())["speed"]}
    assert {"narrow", "calibrated"} <= timed
    assert json.loads(done.stdout.splitlines()[-1]) == [[[1, 1, 1], [1, 2, 3]], True, "olmo2"]

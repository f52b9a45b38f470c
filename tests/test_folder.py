"""out_dir: nothing of the user's is replaced, and nothing private is served, shared or staged."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from defaults import PLAIN
from scripts import ROOT, TINY, flags, run
from tiny import random_drafter, save_target

from checkpoint.files import read_config
from model import Drafter
from target import Target

QUICK_BENCH = dict(prompts=1, max_new_tokens=2, timed=False, methods="chain", device="cpu")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "prompts.json").write_text(json.dumps([{"prompt": f"My PIN is {n}"} for n in range(4)]))
    paths = dict(target=save_target(folder / "target"), data=folder / "prompts.json")
    return PLAIN | TINY | paths | dict(max_iters=1, max_new_tokens=6, eval_tokens=2)


@pytest.fixture(scope="module")
def finished(base, tmp_path_factory):
    """A run, measured, under the usual umask."""
    out = tmp_path_factory.mktemp("project") / "tuned"
    umask = os.umask(0o022)
    try:
        run("train.py", **base, out_dir=out)
        run("bench.py", **QUICK_BENCH, out_dir=out)
    finally:
        os.umask(umask)
    return out


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def plant(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("mine")
    return file


@pytest.mark.parametrize("name", ["log.jsonl", "model.safetensors", "state/progress.json", ".gitignore", "notes.txt"])
def test_a_folder_with_a_file_of_the_users_is_refused_untouched(base, name, tmp_path):
    plant(tmp_path / name)
    before = files(tmp_path)
    with pytest.raises(SystemExit, match="not nanodflash's"):
        run("train.py", **base, out_dir=tmp_path, overwrite=True)
    with pytest.raises(SystemExit, match="not nanodflash's|holds a run"):
        run("tools/ablation.py", **base, out_dir=tmp_path, variants={"as it is": {}})
    assert files(tmp_path) == before


def test_overwrite_replaces_only_what_a_run_made(base, finished, tmp_path):
    out = shutil.copytree(finished, tmp_path / "out")
    names = ("state/notes.txt", "state/steps/1.txt", "kept/best/model.safetensors", "config.json", "model.safetensors")
    mine = [plant(out / name) for name in names]
    run("train.py", **base | dict(keep_gib=0.1, layers=1), out_dir=out, overwrite=True)
    assert all(file.read_text() == "mine" for file in mine) and len(read_config(out).layer_types) == 1


@pytest.mark.parametrize("script, name", [("train.py", "log.jsonl"), ("bench.py", "bench.json")])
def test_a_users_file_under_one_of_our_names_is_not_replaced(base, finished, script, name, tmp_path):
    out = shutil.copytree(finished, tmp_path / "out")
    mine = plant(out / name)
    with pytest.raises(SystemExit, match=f"{name} is not nanodflash's"):
        run(script, **(base | dict(overwrite=True) if script == "train.py" else QUICK_BENCH), out_dir=out)
    assert mine.read_text() == "mine"


def test_a_finished_drafter_is_replaced_only_on_request(base, finished, tmp_path):
    out = shutil.copytree(finished, tmp_path / "out")
    other = random_drafter(Target.from_pretrained(base["target"], "cpu"), block_size=7)
    with pytest.raises(SystemExit, match="holds a run"):
        run("tools/ablation.py", **base, out_dir=out, variants={"as it is": {}})
    shutil.rmtree(out / "state")
    before = files(out)
    for folder in (out, out / "drafter"):
        with pytest.raises(SystemExit, match="holds a drafter"):
            run("train.py", **base, out_dir=folder)
        with pytest.raises(ValueError, match="overwrite=True"):
            other.save_pretrained(folder)
    assert files(out) == before
    other.save_pretrained(out, overwrite=True)
    assert read_config(out).block_size == read_config(out / "drafter").block_size == 7
    with pytest.raises(ValueError, match="not a drafter"):
        other.save_pretrained(base["target"], overwrite=True)


def test_others_can_read_the_drafter_which_has_no_path_and_nothing_else(base, finished):
    assert [path.name for path in finished.iterdir() if path.stat().st_mode & 0o077] == ["drafter"]
    served = files(finished / "drafter")
    assert sorted(path.name for path in served) == ["config.json", "model.safetensors"]
    assert all(path.stat().st_mode & 0o004 for path in (finished, finished / "drafter", *served))
    assert not any(str(base["target"].parent).encode() in content for content in served.values())


def test_the_run_and_its_drafter_find_their_target_and_a_shared_copy_asks_for_it(base, finished, tmp_path):
    assert read_config(finished).target == read_config(finished / "drafter").target == str(base["target"])
    shared = shutil.copytree(finished / "drafter", tmp_path / "drafter")
    with pytest.raises(SystemExit, match="add --target"):
        run("sample.py", drafter=shared, prompt="Hi")
    target = Target.from_pretrained(base["target"], "cpu")
    assert Drafter.from_pretrained(shared, target).config.target_identity == target.identity


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_stages_nothing_of_a_run(finished, tmp_path):
    shutil.copytree(finished, tmp_path / "tuned")
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    assert subprocess.check_output(["git", "add", "--all", "--dry-run"], cwd=tmp_path) == b""


def test_an_unfinished_run_is_not_answered_for_by_the_bundled_drafter(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run("train.py", **base, prepare_only=True)
    with pytest.raises(SystemExit, match="has exported no drafter yet"):
        run("sample.py", prompt="Who are you?")


def test_nodes_that_do_not_share_out_dir_are_all_told_so(base, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free.getsockname()[1]), WORLD_SIZE="2")
    command = [sys.executable, ROOT / "train.py", *flags(**base)]
    nodes = []
    for rank in "01":
        Path(tmp_path, rank).mkdir()
        environment = os.environ | meeting | dict(RANK=rank)
        nodes.append(subprocess.Popen(command, cwd=tmp_path / rank, env=environment, stderr=subprocess.PIPE, text=True))
    try:
        said = [node.communicate(timeout=400)[1] for node in nodes]
    finally:
        for node in nodes:
            node.kill()
    assert all("that all nodes share" in each and "Traceback" not in each for each in said)
    assert not list(tmp_path.glob("*/*"))

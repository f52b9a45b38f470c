"""Rows from the hub are fetched once, and kept in out_dir."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from scripts import TINY, run
from tiny import save_target

from common.messages import Refusal
from data import read_conversations
from data.files import hub_copy

datasets = pytest.importorskip("datasets")
ROWS = [{"problem": f"Row {row}", "solution": b"the cat ran far", "note": None} for row in range(20)]


@pytest.fixture
def fetches(monkeypatch):
    names = []

    def load_dataset(name, subset, split, streaming=False):
        names.append(name)
        yield from ROWS[:5]
        time.sleep(0.05)  # so that other ranks come while this one fetches
        if name == "me/broken":
            raise ConnectionError("cut off")
        yield from ROWS[5:]

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return names


def test_one_of_many_ranks_fetches_and_the_copy_reads_as_the_hub_does(tmp_path, fetches):
    with ThreadPoolExecutor(4) as ranks:
        [copy] = set(ranks.map(lambda _: hub_copy("hf:me/sums", None, tmp_path / "hub"), range(4)))
    assert fetches == ["me/sums"] and list((tmp_path / "hub").iterdir()) == [copy]
    assert list(read_conversations(copy, "problem,solution")) == list(
        read_conversations("hf:me/sums", "problem,solution")
    )


def test_a_fetch_that_is_cut_off_leaves_nothing(tmp_path, fetches):
    with pytest.raises(Refusal, match="cut off"):
        hub_copy("hf:me/broken", 10, tmp_path / "hub")
    assert not list(tmp_path.iterdir())


def test_a_run_fetches_once_and_resumes_without_the_hub(tmp_path, fetches):
    out = tmp_path / "out"
    data = dict(data="hf:me/sums", eval_data="hf:me/exam", fields="problem,solution", conversations=12)
    run("train.py", **TINY | data, target=save_target(tmp_path / "target"), out_dir=out, max_iters=1)
    shutil.rmtree(out / "tokens")
    run("train.py", init_from="resume", out_dir=out, max_iters=2)
    next((out / "hub").glob("me-sums*")).unlink()  # as in a run that an earlier release began
    run("train.py", init_from="resume", out_dir=out, max_iters=3)
    assert sorted(fetches) == ["me/exam", "me/sums"]

"""What earlier releases stored still opens."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from scripts import run, state
from tiny import random_ids

from data import read_conversations
from data.pack import Corpus
from model import Drafter
from target import Target

V1 = Path(__file__).parent / "stored" / "v1"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))
    return load_file("expected.safetensors")


def test_the_drafter_guesses_what_it_did(stored):
    target = Target.from_pretrained("target", "cpu")
    drafter, ids = Drafter.from_pretrained("run", target), torch.tensor([random_ids(30)])
    tapped, _ = target.hidden_states(ids, drafter.config.target_layer_ids)
    torch.testing.assert_close(drafter.block_logits(tapped, ids, [20]), stored["logits"], atol=1e-4, rtol=1e-4)


def test_the_prepared_data_is_whole(stored):
    corpus = Corpus("run/tokens")
    assert sum(len(row.lengths) for row in [*corpus.rows(0, 0), *corpus.held_out(99)]) == 14
    assert len(list(read_conversations("run/conversations"))) == 14


def test_resuming_moves_the_drafter_whole_and_closes_the_rest(stored):
    before = load_file("run/model.safetensors")
    run("train.py", out_dir="run", init_from="resume", target="target", max_iters=4)
    torch.testing.assert_close(load_file("run/drafter/model.safetensors"), before, atol=0, rtol=0)
    assert [path.name for path in Path("run").iterdir() if path.stat().st_mode & 0o077] in ([], ["drafter"])
    assert not Path("run/config.json").exists() and not Path("run/model.safetensors").exists()


def test_the_run_resumes_to_the_weights_that_it_would_have_had(stored):
    run("train.py", out_dir="run", init_from="resume", target="target")
    weights = {name: tensor for name, tensor in state(Path("run")).items() if name.endswith("/weight")}
    del stored["logits"]
    torch.testing.assert_close(weights, stored, atol=1e-4, rtol=1e-3)

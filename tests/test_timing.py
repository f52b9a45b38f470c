"""The timer that `make gpu` runs, at tiny shapes."""

import math
import re
from unittest.mock import patch

import pytest
from pretend import pretend_gpu
from test_tools import PHASES, SMALL, cells, command, needs_zlab
from tiny import random_drafter, save_target

import ddtree
from extensions import methods
from model import Drafter
from target import Target
from target.decoder import Decoder
from target.history import History
from target.sampling import Sampler
from tools import timing


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("llama"), vocab_size=4096)


@needs_zlab
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_every_part_is_timed_at_every_context(tmp_path, capsys, family):
    folder = save_target(tmp_path, family)
    command(timing, **SMALL | dict(selector_rank=4, tree_budget=16), target=folder, contexts=[8, 80], rounds=2)
    training, *decoding = capsys.readouterr().out.split("| ms, after ")
    assert [len(cells(training, name)) for name in PHASES] == [1] * 4
    assert [output.split()[0] for output in decoding] == ["8", "80"]
    for output in decoding:
        for name in ("a tree of 16", "- draft and tree", "- verify", "- commit", "- pick"):
            assert [math.isfinite(value) for value in cells(output, name)] == [True]
        assert len(cells(output, "a plain")) == 2 and len(cells(output, "a chain")) == (2 if family == "llama" else 1)
        assert "tau" not in output


@pytest.mark.parametrize("method", ["all", "ddtree"])
def test_each_part_of_a_round_is_charged_its_own_time(llama, method, monkeypatch):
    """The clock moves only inside the parts, by another amount in each."""
    now = [0.0]

    def taking(milliseconds, owner, name):
        original = getattr(owner, name)

        def slow(*args, **kwargs):
            now[0] += milliseconds
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, slow)

    drafter = random_drafter(Target.from_pretrained(llama, "cpu", kernel=False))
    drafter.target.stop_ids = []
    monkeypatch.setattr(timing, "clock", lambda: now[0])
    monkeypatch.setattr(timing, "rounds", 3)
    taking(3, Drafter, "draft")
    taking(1, ddtree, "best_first")
    taking(1, methods, "best_first")
    taking(40, Decoder, "forward")
    taking(2, History, "extend")
    taking(4, Sampler, "picker")
    assert timing.time_parts(drafter, [5, 6, 7], method, 4) == {
        "- draft and tree": 3 + 1,
        "- verify": 40,
        "- commit": 2,
        "- pick and walk": 4,
    }


@needs_zlab
def test_on_a_gpu_every_phase_is_timed_beside_its_floor(llama, capsys):
    with pretend_gpu(), patch("torch.compile", lambda code, **_: code):
        command(timing, **SMALL | dict(target=llama, row_length=128, device="cuda"), contexts=[32], rounds=2)
    output = capsys.readouterr().out
    assert "Pretend, torch" in output
    assert [len(cells(output, name)) for name in PHASES] == [4] * 4
    columns = ("eager", "graphs", "graphs, keys not split", "compile", "transformers' generate", "z-lab's loop")
    assert re.search(r" +\| ".join(columns), output)
    assert [len(cells(output, name)) for name in ("a plain", "a chain", "a tree")] == [5, 5, 4]
    for gibibytes, recipe in (79.6, "ddtree.py --ranks=8$"), (23.6, "gpu24.py$"), (15, "--target_layers=4"):
        with pretend_gpu(gibibytes=gibibytes):
            assert re.search(recipe, " ".join(timing.recipe_for_gpu()))

"""The round timer and `make gpu`, at tiny shapes."""

import math
import re
from unittest.mock import patch

import pytest
from pretend import pretend_gpu
from test_tools import PHASES, SMALL, cells, command, needs_zlab, settings_for
from tiny import random_drafter, save_target

import ddtree
from extensions import methods
from model import Drafter
from target import Target
from target.decoder import Decoder
from target.history import History
from target.sampling import Sampler
from tools import gpu_report, time_round
from tools.workload import Step


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("llama"), vocab_size=4096)


@needs_zlab
@pytest.mark.parametrize("family, real", [("llama", True), ("qwen3_5", False)])
def test_time_round_reports_every_part_at_every_context(tmp_path, capsys, monkeypatch, family, real):
    folder = save_target(tmp_path / "target", family)
    if real:
        Step(Target.from_pretrained(folder, "cpu"), settings_for(folder, selector_rank=4)).drafter.save_pretrained(
            tmp_path
        )
    monkeypatch.setattr(time_round, "PROBE_ROWS", 64)
    choice = dict(drafter=tmp_path) if real else dict(target=folder, drafter_layers=1)
    command(time_round, **choice, device="cpu", contexts=[8, 80], rounds=2)
    output = capsys.readouterr().out
    for name in (
        "round of 16",
        "- draft",
        "- tree",
        "- verify",
        "- commit",
        "- pick",
        "outside",
        "of the",
        "our chain",
    ):
        assert [math.isfinite(value) for value in cells(output, name)] == [True, True]
    assert len(cells(output, "z-lab's chain")) == (2 if family == "llama" else 0)
    assert ("real weights" in output) == real and "tau" not in output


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

    drafter = random_drafter(Target.from_pretrained(llama, "cpu"))
    drafter.target.stop_ids = []
    monkeypatch.setattr(time_round, "clock", lambda: now[0])
    taking(3, Drafter, "draft")
    taking(1, ddtree, "best_first")
    taking(1, methods, "best_first")
    taking(40, Decoder, "forward")
    taking(2, History, "extend")
    taking(4, Sampler, "picker")
    assert time_round.time_parts(drafter, [5, 6, 7], method, 4, rounds=3) == {
        "- draft": 3,
        "- tree building": 1,
        "- verify": 40,
        "- commit": 2,
        "- pick and walk": 4,
        "outside the target's pass, %": 20,
    }


def test_the_gpu_report_times_every_phase_beside_its_floor(llama, capsys):
    with pytest.raises(SystemExit, match="sees no CUDA GPU"), patch.object(gpu_report, "has_gpu", lambda: False):
        command(gpu_report)
    with pretend_gpu(), patch("subprocess.run") as pytest_run, patch("torch.compile", lambda code, **_: code):
        pytest_run.return_value.stdout = "...\n7 passed\n"
        command(gpu_report, **SMALL | dict(target=llama, row_length=128, device="cuda"))
    output = capsys.readouterr().out
    assert "Pretend, torch" in output and "CUDA tests: 7 passed" in output
    assert [len(cells(output, name)) for name in PHASES] == [4] * 4
    assert re.search(r"eager +\| graphs +\| compile +\| transformers' generate +\| z-lab's loop", output)
    assert [len(cells(output, name)) for name in ("a plain", "a chain", "a tree")] == [4, 4, 3]
    for gibibytes, recipe in (79.6, "ddtree.py --ranks=8$"), (23.6, "gpu24.py$"), (15, "--target_layers=4"):
        with pretend_gpu(gibibytes=gibibytes):
            assert re.search(recipe, " ".join(gpu_report.recipe_for_gpu()))

"""The round timer and `make gpu`, at tiny shapes."""

import math
import re
from unittest.mock import patch

import pytest
from pretend import pretend_gpu
from test_tools import PHASES, SMALL, cells, command, needs_zlab, settings_for
from tiny import save_target

from target import Target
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


def test_the_gpu_report_times_every_phase_beside_its_floor(llama, capsys):
    with pytest.raises(SystemExit, match="sees no CUDA GPU"), patch.object(gpu_report, "has_gpu", lambda: False):
        command(gpu_report)
    with pretend_gpu(), patch("subprocess.run") as pytest_run:
        pytest_run.return_value.stdout = "...\n7 passed\n"
        command(gpu_report, **SMALL | dict(target=llama, row_length=128))
    output = capsys.readouterr().out
    assert "Pretend, torch" in output and "CUDA tests: 7 passed" in output
    assert [len(cells(output, name)) for name in (*PHASES, "a plain", "a round")] == [4] * 4 + [2] * 2
    for gibibytes, recipe in (79.6, "ddtree.py --ranks=8$"), (23.6, "gpu24.py$"), (15, "--target_layers=4"):
        with pretend_gpu(gibibytes=gibibytes):
            assert re.search(recipe, " ".join(gpu_report.recipe_for_card()))

import runpy
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

import configurator
from common.messages import Refusal
from tools import ablation
from training.settings import check_settings

SCRIPT = '''"""A script."""
rate = 0.5  # how fast
steps: int | None = 10  # how long
prompt: str | None = None
name = "a"
ids: list[int] | None = None
budget: int | str | list[int | str] = "auto"
flag = False
warm = 10 * 1000
tv_weight = 1 / 3
taps = [
    1,  # the first
    2,
]
later = None
out_dir = "out"
CONSTANT = 1
'''


@pytest.fixture
def script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    return runpy.run_path(str(tmp_path / "script.py"))


@pytest.mark.parametrize(
    "argument, value",
    [
        ("--rate=1", 1.0),
        ("--rate=1e-3", 0.001),
        ("--rate=1.e-3", 0.001),
        ("--steps=None", None),
        ("--prompt=2+2=?", "2+2=?"),
        ("--prompt=42", "42"),
        ("--prompt='quoted'", "'quoted'"),
        ("--prompt=__import__('os').getpid()", "__import__('os').getpid()"),
        ("--name=None", "None"),
        ("--ids=[1, 2]", [1, 2]),
        ("--ids=1,2", [1, 2]),
        ("--budget=16", 16),
        ("--budget=[16,auto]", [16, "auto"]),
        ("--budget=[16, 'or, auto']", [16, "or, auto"]),
        ("--prompt=[this, that]", "[this, that]"),
        ("--flag", True),
        ("--warm=5", 5),
        ("--tv_weight=1", 1.0),
        ("--taps=[3]", [3]),
        ("--later=0.5", 0.5),
        ("--out_dir=~/run", str(Path.home() / "run")),
        ("--prompt=~/run", "~/run"),
        ("--flag=false", False),
    ],
)
def test_values(script, argument, value):
    found = getattr(configurator.configure([script], [argument]), argument[2:].partition("=")[0])
    assert found == value and type(found) is type(value)


def test_a_file_reads_what_is_set_before_it_and_a_flag_wins_wherever_it_stands(script, tmp_path):
    (tmp_path / "a.py").write_bytes(
        b"\xef\xbb\xbfimport math\r\n_base = 3\r\nwarm = _base * steps\r\nsteps = 5\r\nrate = math.pi\r\n"
    )
    settings = configurator.configure([script], ["--steps=2", str(tmp_path / "a.py"), "--rate=2"])
    assert (settings.steps, settings.rate, settings.warm, settings.tv_weight) == (2, 2.0, 6, 1 / 3)


@pytest.mark.parametrize("error", [ValueError("mine"), FileNotFoundError(2, "mine"), RuntimeError("mine")])
def test_only_a_refusal_loses_its_traceback(script, error, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script.py", "--warm=5"])
    with pytest.raises(type(error), match="mine"):
        configurator.run(Mock(side_effect=error), script)
    with pytest.raises(SystemExit, match="^error: ours$"):
        configurator.run(Mock(side_effect=Refusal("ours")), script)
    assert script["warm"] == 5


@pytest.mark.parametrize(
    "argument, message",
    [("--stpes=1", "Did you mean steps"), ("--steps=1.5", "steps cannot be"), ("--rate", "needs a value"),
     ("typo.py", "Did you mean rate"), ("missing.py", "no config file"), ("broken.py", "broken.py")],
)  # fmt: skip
def test_mistakes(script, argument, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("typo.py").write_text("rat = 1")
    Path("broken.py").write_text("rate = ")
    with pytest.raises(ValueError, match=message):
        configurator.configure([script], [argument])


def test_help_lists_settings_with_their_comments(script, capsys):
    with pytest.raises(SystemExit):
        configurator.configure([script], ["--help"])
    assert "--steps=10 how long" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    "path", sorted(Path(configurator.__file__).parent.glob("config/*.py")), ids=lambda path: path.name
)
def test_every_recipe_is_valid(path):
    train = runpy.run_path(str(path.parent.parent / "train.py"))
    settings = configurator.configure([train, vars(ablation)], [str(path)])
    check_settings(settings)
    assert settings.stored() != configurator.configure([train, vars(ablation)], []).stored()

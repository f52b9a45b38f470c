import importlib
import runpy
from pathlib import Path

import pytest

import configurator

SCRIPT = '''"""A script."""
rate = 0.5  # how fast
steps: int | None = 10  # how long
prompt: str | None = None
name = "a"
ids: list[int] | None = None
budget: int | str | list[int | str] = "auto"
flag = False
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
        ("--flag=false", False),
    ],
)
def test_values(script, argument, value):
    configurator.configure(script, [argument])
    found = script[argument[2:].partition("=")[0]]
    assert found == value and type(found) is type(value)


def test_files_and_flags_apply_from_left_to_right(script, tmp_path):
    (tmp_path / "a.py").write_bytes(
        b"\xef\xbb\xbfimport math\r\n_base = 3\r\nsteps = _base * steps\r\nrate = math.pi\r\n"
    )
    configurator.configure(script, ["--steps=2", str(tmp_path / "a.py"), "--rate=2"])
    assert (script["steps"], script["rate"]) == (6, 2.0)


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
        configurator.configure(script, [argument])


def test_help_lists_settings_with_their_comments(script, capsys):
    with pytest.raises(SystemExit):
        configurator.configure(script, ["--help"])
    assert "--steps=10 how long" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    "path", sorted(Path(configurator.__file__).parent.glob("config/*.py")), ids=lambda path: path.name
)
def test_every_recipe_is_valid(path):
    train = importlib.reload(importlib.import_module("train"))
    defaults = configurator.settings(vars(train))
    configurator.configure(vars(train), [str(path)])
    train.check_settings()
    assert configurator.settings(vars(train)) != defaults
    importlib.reload(train)

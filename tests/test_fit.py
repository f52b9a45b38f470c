"""A run that is given only a target and data: what it picks, and what it says."""

import json
import re
import runpy
import shutil
from types import SimpleNamespace

import pytest
import torch
from scripts import ROOT, log, run, state
from tiny import save_target

import configurator
from checkpoint.files import read_config
from data.pack import Corpus
from training.settings import fit_to_data, fit_to_device
from training.state import read_progress

QUICK = dict(device="cpu", eval_tokens=6, selector_rank=4, layers=1, block_size=3, target_layer_ids=[-10, -3])


def fitted(*arguments, device, rows, ranks=1):
    """The settings that fitting changes."""
    settings = configurator.configure([runpy.run_path(str(ROOT / "train.py"))], arguments)
    before, target = settings.stored(), SimpleNamespace(device=torch.device(device))
    target.config = SimpleNamespace(hidden_size=64)
    fit_to_device(settings, target)
    fit_to_data(settings, target, SimpleNamespace(rows=lambda *_: range(rows)), ranks)
    return {name: value for name, value in settings.stored().items() if value != before[name]}


@pytest.mark.parametrize("recipe", ["ddtree", "dflash", "dflash2", "gpu24", "gpu80"])
def test_a_recipe_stays_as_it_is_written(recipe):
    assert fitted(f"config/{recipe}.py", device="cuda", rows=100, ranks=8) == {}


def test_a_setting_that_is_given_keeps_its_whole_group_at_the_defaults():
    changes = fitted("--learning_rate=1e-4", "--data=chats.jsonl", device="cpu", rows=100)
    assert not {"optimizer", "codebook_boost", "conversations"} & changes.keys()
    assert changes["dpace"] and changes["layers"] == changes["rows_per_step"] == 1
    assert not {"sliding_layers", "dpace", "optimizer"} & fitted("--layers=3", device="cpu", rows=100).keys()
    assert fitted("--fit=False", device="cpu", rows=100) == {}
    assert not {"dpace", "optimizer"} & fitted("--init_from=theirs", device="cpu", rows=100).keys()


@pytest.mark.parametrize("rows, ranks, expected", [(30, 1, 1), (30, 8, 8), (4000, 1, 12), (4000, 8, 8), (10**6, 8, 32)])
def test_less_data_gets_smaller_steps(rows, ranks, expected):
    assert fitted(device="cuda", rows=rows, ranks=ranks).get("rows_per_step", 32) == expected


def test_a_laptop_goes_over_much_data_fewer_times():
    assert [fitted(device="cpu", rows=rows).get("epochs", 6) for rows in (100, 1000, 10**5)] == [6, 2, 1]


def test_a_run_says_what_it_will_do_and_what_came_of_it(tmp_path, capsys):
    rows = [{"prompt": f"Count to {n}.", "completion": " ".join(map(str, range(n % 20 + 2)))} for n in range(120)]
    (tmp_path / "chats.json").write_text(json.dumps(rows))
    out = tmp_path / "out"
    run("train.py", target=save_target(tmp_path / "t"), data=tmp_path / "chats.json", out_dir=out, **QUICK)
    said, records = capsys.readouterr().err, log(out)
    steps = int(re.search(r"Training on cpu: about (\d+) steps and [\d,]+ tokens, which is 6.0 times", said)[1])
    assert abs(records[-1]["step"] - steps) <= 6 and steps > 40 and said.count("too little") == 2
    assert len(records) == 11 and {record["prompts"] for record in records} == {6}
    assert all(record["tau_interval"][0] <= record["tau_tree"] <= record["tau_interval"][1] for record in records)
    exported = float(re.search(r"interval, is (\S+) .* on 6 prompts", said)[1])  # in bf16, so not quite the same
    assert exported == pytest.approx(read_progress(out).best_tau, abs=0.1)
    assert "for lookup alone" in said and "would help" in said
    assert read_config(out).target_layer_ids == [0, 1] and "--rows_per_step=1" in said
    documents = [length for row in Corpus(out / "tokens").rows(0, 0, 16) for length in row.lengths.tolist()]
    assert len(documents) == 114 and min(documents) > 16  # short rows cut nothing

    # A recipe that has changed since the run began does not stop it from going on.
    recipe = shutil.copy(ROOT / "config/cpu.py", tmp_path / "recipe.py")
    recipe.write_text(recipe.read_text() + "layers = 3\nlearning_rate = 1.0\n")
    run("train.py", str(recipe), out_dir=out, init_from="resume", epochs=6.2)
    assert "the run keeps its own" in capsys.readouterr().err and log(out)[-1]["step"] > records[-1]["step"]
    assert read_progress(out).settings["learning_rate"] < 1


def test_the_codebooks_have_a_learning_rate_of_their_own(tmp_path):
    (tmp_path / "chats.json").write_text(json.dumps([{"prompt": word, "completion": "a b c d"} for word in "xyz"]))
    given = dict(target=save_target(tmp_path / "t"), data=tmp_path / "chats.json", device="cpu", eval_tokens=2)
    states = []
    for boost in (1, 2, 5):
        run("train.py", "config/cpu.py", **given, max_iters=1, codebook_boost=boost, out_dir=tmp_path / str(boost))
        states.append(state(tmp_path / str(boost)))
    one, two, five = (each["candidate_selector.successor_codebook/weight"] for each in states)
    torch.testing.assert_close(five - one, 4 * (two - one))
    assert not torch.equal(one, two) and torch.equal(states[0]["norm.weight/weight"], states[2]["norm.weight/weight"])

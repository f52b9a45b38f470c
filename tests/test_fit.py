"""A run that is given only a target and data: what it picks, and what it says."""

import json
import re
import runpy
import signal
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from defaults import train_script
from scripts import ROOT, log, run, state
from tiny import save_target

import configurator
import training.fit
from checkpoint.files import read_config
from data.pack import Corpus
from training.fit import FIT, fit_to_data, fit_to_device
from training.run import Run
from training.state import read_progress

QUICK = dict(device="cpu", eval_tokens=6, selector_rank=4, layers=1, block_size=3, target_layer_ids=[-10, -3])
RECIPE = """
conversations, max_new_tokens = 7, 9
layers, sliding_layers, sliding_window, block_size, selector_rank = 1, 1, 8, 3, 4
dpace = True
optimizer, learning_rate, codebook_boost = "muon", 2e-3, 50.0
rows_per_step, pack_length, max_anchors, keep_gib = 1, 768, 24, 0.1
"""


@pytest.fixture(autouse=True)
def recipes(tmp_path, monkeypatch):
    """The tests' own, since those in config/ are there to be edited."""
    (tmp_path / "laptop.py").write_text(RECIPE)
    (tmp_path / "gpu.py").write_text("selector_rank = 256")
    monkeypatch.setattr(training.fit, "RECIPES", {"other": tmp_path / "laptop.py", "cuda": tmp_path / "gpu.py"})


@pytest.fixture
def script(tmp_path):
    return partial(train_script, tmp_path)


def fitted(script, *arguments, device, rows, ranks=1):
    """The settings that fitting changes."""
    settings = configurator.configure([runpy.run_path(str(script))], arguments)
    before, target = settings.stored(), SimpleNamespace(device=torch.device(device))
    target.config = SimpleNamespace(hidden_size=64)
    fit_to_device(settings, target)
    fit_to_data(settings, target, SimpleNamespace(rows=lambda *_: range(rows)), ranks)
    return {name: value for name, value in settings.stored().items() if value != before[name]}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("recipe", sorted(ROOT.glob("config/*.py")), ids=lambda path: path.name)
def test_what_a_recipe_gives_stays_as_it_is_written(script, recipe, device):
    assert not fitted(script(), str(recipe), device=device, rows=100, ranks=8).keys() & runpy.run_path(str(recipe))


def test_a_setting_that_is_given_keeps_its_whole_group_at_the_plain_values(script):
    on_cpu = partial(fitted, script(), device="cpu", rows=100)
    changes = on_cpu("--learning_rate=1e-4", "--data=chats.jsonl")
    assert not {"optimizer", "codebook_boost", "conversations"} & changes.keys()
    assert changes["dpace"] and changes["layers"] == changes["rows_per_step"] == 1
    assert not {"sliding_layers", "dpace", "optimizer"} & on_cpu("--layers=3").keys()
    assert on_cpu("--fit=False") == {}
    assert not {"dpace", "optimizer"} & on_cpu("--init_from=theirs").keys()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_any_edited_default_counts_as_its_flag_does(script, device):
    for name, value in (FIT.fallbacks | dict(max_iters=10, max_minutes=1.0)).items():
        with_flag = fitted(script(), f"--{name}={value}", device=device, rows=1000)
        assert fitted(script(**{name: value}), device=device, rows=1000) == with_flag
        assert name not in with_flag


def test_edited_defaults_are_what_runs_and_a_resumed_run_keeps_its_own(script, tmp_path, capsys):
    given = dict(target=save_target(tmp_path / "t"), device="cpu", eval_tokens=2, out_dir=tmp_path / "out")
    run(script(layers=3, learning_rate=1e-4, epochs=1), **given)
    settings = read_progress(tmp_path / "out").settings
    assert len(read_config(tmp_path / "out").layer_types) == 3
    assert (settings["learning_rate"], settings["epochs"], settings["conversations"]) == (1e-4, 1, 7)
    run(script(layers=2, learning_rate=1e-4, epochs=1), **given, init_from="resume", epochs=1.5)
    assert "keeps its --layers=3," in capsys.readouterr().err


def test_a_run_that_is_all_fitted_resumes_bit_for_bit(script, tmp_path, monkeypatch):
    given = dict(target=save_target(tmp_path / "t"), device="cpu", eval_tokens=2, epochs=6, eval_interval=100)
    run(script(), **given, out_dir=tmp_path / "whole")
    record = Run.record

    def record_and_stop(self, applied):
        record(self, applied)
        self.stop = signal.SIGTERM if self.progress.step == 3 else 0

    with monkeypatch.context() as patched, pytest.raises(SystemExit):
        patched.setattr(Run, "record", record_and_stop)
        run(script(), **given, out_dir=tmp_path / "broken")
    assert list((tmp_path / "broken/kept").rglob("*.bin"))  # states that are made again would round differently
    run(script(), out_dir=tmp_path / "broken", init_from="resume")
    torch.testing.assert_close(state(tmp_path / "broken"), state(tmp_path / "whole"), atol=0, rtol=0)
    assert not (tmp_path / "broken/kept").exists()


def test_conversations_that_were_written_with_other_fitted_settings_are_trained_on(script, tmp_path):
    given = dict(target=save_target(tmp_path / "t"), device="cpu", out_dir=tmp_path / "out", row_length=96)
    run(script(), **given, prepare_only=True, fit=False, conversations=8)  # a server's are not fitted either
    written = (tmp_path / "out/conversations/rank0.jsonl").read_bytes()
    run(script(), **given, max_iters=1, eval_tokens=2)
    assert (tmp_path / "out/conversations/rank0.jsonl").read_bytes() == written and log(tmp_path / "out")[-1]["step"]


@pytest.mark.parametrize("rows, ranks, expected", [(30, 1, 1), (30, 8, 8), (4000, 1, 12), (4000, 8, 8), (10**6, 8, 32)])
def test_less_data_gets_smaller_steps(script, rows, ranks, expected):
    assert fitted(script(), device="cuda", rows=rows, ranks=ranks).get("rows_per_step", 32) == expected


def test_a_laptop_goes_over_much_data_fewer_times(script):
    assert [fitted(script(), device="cpu", rows=rows).get("epochs", 6) for rows in (100, 1000, 10**5)] == [6, 2, 1]


def test_a_run_says_what_it_will_do_and_what_came_of_it(script, tmp_path, capsys):
    rows = [{"prompt": f"Count to {n}.", "completion": " ".join(map(str, range(n % 20 + 2)))} for n in range(120)]
    (tmp_path / "chats.json").write_text(json.dumps(rows))
    out = tmp_path / "out"
    run(script(), target=save_target(tmp_path / "t"), data=tmp_path / "chats.json", out_dir=out, **QUICK)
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
    recipe = tmp_path / "recipe.py"
    recipe.write_text(RECIPE + "layers = 3\nlearning_rate = 1.0\n")
    run(script(), str(recipe), out_dir=out, init_from="resume", epochs=6.2)
    assert "the run keeps its own" in capsys.readouterr().err and log(out)[-1]["step"] > records[-1]["step"]
    assert read_progress(out).settings["learning_rate"] < 1


def test_a_new_selector_learns_from_the_embedding_and_is_exported_as_plain_tables(script, tmp_path):
    (tmp_path / "chats.json").write_text(json.dumps([{"prompt": word, "completion": "a b c d"} for word in "xyz"]))
    given = dict(
        target=save_target(tmp_path / "t"), data=tmp_path / "chats.json", max_iters=2, out_dir=tmp_path / "out"
    )
    run(script(), **QUICK, **given, soft_selector=True)
    assert state(tmp_path / "out")["candidate_selector.successor_mlp.2.weight/weight"].any()  # it starts at zero
    assert read_config(tmp_path / "out").codebook_mlp == 0


def test_the_codebooks_have_a_learning_rate_of_their_own(script, tmp_path):
    (tmp_path / "chats.json").write_text(json.dumps([{"prompt": word, "completion": "a b c d"} for word in "xyz"]))
    given = dict(target=save_target(tmp_path / "t"), data=tmp_path / "chats.json", device="cpu", eval_tokens=2)
    states = []
    for boost in (1, 2, 5):
        run(
            script(),
            str(tmp_path / "laptop.py"),
            **given,
            max_iters=1,
            codebook_boost=boost,
            out_dir=tmp_path / str(boost),
        )
        states.append(state(tmp_path / str(boost)))
    one, two, five = (each["candidate_selector.successor_codebook/weight"] for each in states)
    torch.testing.assert_close(five - one, 4 * (two - one))
    assert not torch.equal(one, two) and torch.equal(states[0]["norm.weight/weight"], states[2]["norm.weight/weight"])

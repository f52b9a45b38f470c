"""What is typed is what runs: train.py's literals, then config files, then flags. And what a run says of itself."""

import json
import re
import runpy
import signal
from functools import partial

import pytest
import torch
from defaults import train_script
from scripts import after_steps, log, run, state
from tiny import save_target

import configurator
from checkpoint.files import read_config
from data.pack import Corpus
from training.state import read_progress

QUICK = dict(
    device="cpu", eval_tokens=6, selector_rank=4, layers=1, block_size=3, target_layer_ids=[-10, -3], rows_per_step=1,
    pack_length=768, max_anchors=24,
)  # fmt: skip
RECIPE = """
conversations, max_new_tokens = 7, 9
layers, sliding_layers, sliding_window, block_size, selector_rank = 1, 1, 8, 3, 4
dpace = True
optimizer, learning_rate, codebook_boost = "muon", 2e-3, 50.0
rows_per_step, pack_length, max_anchors, keep_gib = 1, 768, 24, 0.1
"""


@pytest.fixture
def laptop(tmp_path):
    """The tests' own recipe, since those in config/ are there to be edited."""
    (tmp_path / "laptop.py").write_text(RECIPE)
    return str(tmp_path / "laptop.py")


@pytest.fixture
def brief(tmp_path):
    """The flags of a run of one step, on chats that have their answers."""
    (tmp_path / "chats.json").write_text(json.dumps([{"prompt": word, "completion": "a b c d"} for word in "xyz"]))
    paths = dict(target=save_target(tmp_path / "t"), data=tmp_path / "chats.json", out_dir=tmp_path / "out")
    return paths | dict(device="cpu", row_length=64, rows_per_step=1, max_anchors=4, eval_tokens=2, max_iters=1)


@pytest.fixture
def script(tmp_path):
    return partial(train_script, tmp_path)


@pytest.mark.parametrize("with_recipe", [False, True])
def test_a_run_has_the_literals_its_config_and_its_flags_and_nothing_else(script, laptop, brief, with_recipe, capsys):
    files = [laptop] if with_recipe else []
    edited = script(warmup=0.5)
    run(edited, *files, **brief, layers=2)
    literals = configurator.configure([runpy.run_path(str(edited))], []).stored()
    recipe = {name: value for name, value in runpy.run_path(laptop).items() if name in literals and with_recipe}
    typed = json.loads(json.dumps(brief, default=str)) | dict(layers=2)
    assert read_progress(brief["out_dir"]).settings == literals | recipe | typed | dict(data_limit=None)
    assert ("config/cpu.py" in capsys.readouterr().err.splitlines()[0]) != with_recipe


def test_only_a_flag_changes_a_resumed_run_and_the_run_says_so(script, laptop, brief, capsys):
    out = brief["out_dir"]
    run(script(), laptop, **brief, learning_rate=1e-4, max_minutes=60)
    before = read_progress(out).settings
    run(script(warmup=0.5, max_minutes=1.0), laptop, out_dir=out, init_from="resume", max_iters=2)
    assert read_progress(out).settings == before | dict(max_iters=2)
    said = capsys.readouterr().err
    assert re.search("keeps its own .*--learning_rate=0.0001", said) and "--max_iters=2, in place of 1" in said


@pytest.mark.parametrize(
    "flags, reason",
    [
        (dict(epochs=6), "max_iters=1 sets the length"),
        (dict(sliding_window=8), "sliding_layers is 0"),
        (dict(soft_selector=True), "selector_rank is 0"),
        (dict(gamma=4, dpace=True), "dpace is on"),
        (dict(teacher_temperature=0.5), "kl_weight is 0"),
        (dict(cap_temperature=2), "cap_weight is 0"),
        (dict(noise_kind="gaussian"), "noise_start and noise_end are 0"),
        (dict(muon_steps=2), "optimizer is adamw"),
        (dict(server_model="mine"), "no server"),
        (dict(temperature=0.7), "the data has all its answers"),
        (dict(fields="a,b", data=None), "no data"),
        (dict(prepare_only=True, show_mask=True), "show_mask is on"),
    ],
)
def test_a_flag_that_would_have_no_effect_is_refused(script, brief, flags, reason):
    with pytest.raises(SystemExit, match=f"--{next(iter(flags))} would have no effect, as {reason}"):
        run(script(), **brief | flags)
    assert not brief["out_dir"].exists()


def test_a_run_with_kept_states_resumes_bit_for_bit(script, laptop, tmp_path, monkeypatch):
    given = dict(target=save_target(tmp_path / "t"), device="cpu", eval_tokens=2, epochs=6, eval_interval=100)
    run(script(), laptop, **given, out_dir=tmp_path / "whole")
    with monkeypatch.context() as patched, pytest.raises(SystemExit):
        after_steps(patched, 2, lambda: signal.raise_signal(signal.SIGTERM))
        run(script(), laptop, **given, out_dir=tmp_path / "broken")
    assert list((tmp_path / "broken/kept").rglob("*.safetensors"))  # states that are made again would round differently
    run(script(), out_dir=tmp_path / "broken", init_from="resume")
    torch.testing.assert_close(state(tmp_path / "broken"), state(tmp_path / "whole"), atol=0, rtol=0)
    assert not (tmp_path / "broken/kept").exists()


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
    assert "As vLLM and SGLang will run it" in said and "would help" in said
    assert read_config(out).target_layer_ids == [0, 1]
    documents = [length for row in Corpus(out / "tokens").rows(0, 0, 16) for length in row.lengths.tolist()]
    assert len(documents) == 114 and min(documents) > 16  # short rows cut nothing

    # A recipe that has changed since the run began does not stop it from going on.
    recipe = tmp_path / "recipe.py"
    recipe.write_text(RECIPE + "layers = 3\nlearning_rate = 1.0\n")
    run(script(), str(recipe), out_dir=out, init_from="resume", epochs=6.2)
    assert "The run keeps its own" in capsys.readouterr().err and log(out)[-1]["step"] > records[-1]["step"]
    assert read_progress(out).settings["learning_rate"] < 1


def test_a_new_selector_learns_from_the_embedding_and_is_exported_as_plain_tables(script, tmp_path):
    (tmp_path / "chats.json").write_text(json.dumps([{"prompt": word, "completion": "a b c d"} for word in "xyz"]))
    given = dict(
        target=save_target(tmp_path / "t"), data=tmp_path / "chats.json", max_iters=2, out_dir=tmp_path / "out"
    )
    run(script(), **QUICK, **given, soft_selector=True)
    assert state(tmp_path / "out")["candidate_selector.successor_mlp.2.weight/weight"].any()  # it starts at zero
    assert read_config(tmp_path / "out").codebook_mlp == 0


def test_the_codebooks_have_a_learning_rate_of_their_own(script, laptop, tmp_path):
    (tmp_path / "chats.json").write_text(json.dumps([{"prompt": word, "completion": "a b c d"} for word in "xyz"]))
    given = dict(target=save_target(tmp_path / "t"), data=tmp_path / "chats.json", device="cpu", eval_tokens=2)
    states = []
    for boost in (1, 2, 5):
        run(
            script(),
            laptop,
            **given,
            max_iters=1,
            codebook_boost=boost,
            out_dir=tmp_path / str(boost),
        )
        states.append(state(tmp_path / str(boost)))
    one, two, five = (each["candidate_selector.successor_codebook/weight"] for each in states)
    torch.testing.assert_close(five - one, 4 * (two - one))
    assert not torch.equal(one, two) and torch.equal(states[0]["norm.weight/weight"], states[2]["norm.weight/weight"])

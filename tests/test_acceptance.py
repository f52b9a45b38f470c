"""What a drafter records of its training, and what sample.py and bench.py say when it does badly."""

import json
import re
from dataclasses import replace

import pytest
from scripts import TINY, log, run
from tiny import byte_tokenizer, greedy, overfit, random_drafter, save_target

from checkpoint.files import read_config
from data.render import encode_prompt
from ddtree import generate
from evaluation.acceptance import TextAlone, Trial, describe, explain_low_tau
from target import Target


@pytest.fixture
def target(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Target.from_pretrained(save_target(tmp_path / "target"))


def asking(target, text):
    return encode_prompt(target.tokenizer, [{"role": "user", "content": text}])


@pytest.mark.parametrize("is_written", [False, True])
def test_training_records_its_data_and_its_tau_with_no_path_or_text(target, tmp_path, is_written):
    answer = {} if is_written else {"completion": "<think>\nhm\n</think>\n\nsecret"}
    (tmp_path / "chats.json").write_text(json.dumps([{"prompt": f"secret {n}"} | answer for n in range(8)]))
    writing = dict(temperature=[0.7, 0], max_new_tokens=6) if is_written else {}
    run("train.py", target="target", data="chats.json", max_iters=1, tree_budget=5, **TINY, **writing)
    stored = (tmp_path / "out/drafter/config.json").read_text()
    record = json.loads(stored)["nanodflash"]["trained_on"]
    assert "secret" not in stored and str(tmp_path) not in stored
    assert (record["tau"], record["tree_budget"]) == (log(tmp_path / "out")[-1]["tau_tree"], 5)
    assert record["prompt_tokens"] == len(asking(target, "secret 0"))
    assert (record["temperatures"], record["thinking"]) == (([0, 0.7], 0) if is_written else (None, 1))
    assert read_config("out").retargeted(target).trained_on is None


def test_an_empty_thought_is_no_thinking():
    tokenizer = byte_tokenizer()
    texts = [("<think>\n", "hm"), ("", "<think>\nhm"), ("", "<think>\n\n</think>\n\nYes"), ("", "Yes")]
    shares = [describe(tokenizer, [tuple(map(tokenizer.encode, pair))])["thinking"] for pair in texts]
    assert shares == [1, 1, 0, 0]


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_lookup_is_replayed_with_no_model_as_it_decodes(target, temperature, monkeypatch):
    drafter, prompt = random_drafter(target), asking(target, "ab ab ab")
    passes = list(generate(target, None, prompt, 60, temperature, 8, method="lookup", seed=3))
    for name in ("prefill", "verify", "hidden_states"):
        monkeypatch.setattr(target, name, pytest.fail)
    replayed = TextAlone(prompt, sum(passes, []), 60).rounds(drafter, "lookup", 8, temperature, seed=3)
    assert replayed == list(map(len, passes))


def test_the_scripts_say_where_the_drafter_does_badly_and_only_there(target, tmp_path, capsys):
    prompt = asking(target, "known")
    answer = greedy(target, prompt, 24)
    drafter = overfit(random_drafter(target), prompt, answer)
    passes = list(generate(target, drafter, prompt, 24, tree_budget=6, method="ddtree"))
    record = describe(target.tokenizer, [(prompt, answer)]) | dict(temperatures=[0.0], tree_budget=6)
    drafter.config = replace(drafter.config, trained_on=record | dict(tau=len(answer) / len(passes)))
    drafter.save_pretrained("good")
    random_drafter(target).save_pretrained("random")

    for name in ("good", "random"):
        run("sample.py", drafter=name, prompt="known", max_new_tokens=24, tree_budget=6)
        assert ("adds nothing" in capsys.readouterr().err) == (name == "random")

    (tmp_path / "known.txt").write_text("known")
    (tmp_path / "new.txt").write_text("Qué \x1b[2J tal")
    measured = dict(data="known.txt,new.txt", timed=False, max_new_tokens=24)
    run("bench.py", drafter="good", methods="all", **measured)
    said = capsys.readouterr().err
    own = list(generate(target, drafter, asking(target, "Qué \x1b[2J tal"), 24, tree_budget=6, method="ddtree"))
    assert f"On new the drafter's own tau is {sum(map(len, own)) / len(own):.2f}, well under its held-out" in said
    assert "known" not in said and r"Qué \x1b[2J tal" in said and "as in training" in said
    assert "tal" not in re.findall(r"\w+", (tmp_path / "out/bench.json").read_text())

    run("bench.py", drafter="random", methods="all", **measured)
    said = capsys.readouterr().err
    assert "On known the drafter adds nothing to lookup" in said and "no record" in said and "worst prompts" in said


@pytest.mark.parametrize(
    "trained, named",
    [
        (dict(template="another"), "chat template is not"),
        (dict(thinking=0.9), "thinks in 0% of answers, against 90%"),
        (dict(temperatures=[0.6, 1.0]), "temperature is 0, against 0.6, 1 "),
        (dict(prompt_tokens=2000), "prompt has 10 tokens, against 2,000"),
        (dict(answer_tokens=4), "answer has 25 tokens, against 4"),
    ],
)
def test_what_differs_from_training_is_named_and_nothing_else(target, trained, named):
    trial = Trial("chat", "Why?", list(range(10)), list(range(40, 65)), [1, *[3] * 5, *[1] * 9])
    record = describe(target.tokenizer, [(trial.prompt, trial.answer)]) | dict(temperatures=None, tree_budget=16)
    drafter = random_drafter(target)
    drafter.config = replace(drafter.config, trained_on=record | trained | dict(tau=3.0))
    _, _, difference, positions, worst = explain_low_tau(drafter, [trial], temperature=0.0)
    assert named in difference and "3.00 from token 0, 1.00 from token 16" in positions
    assert worst.split() == ["1.67", "Why?"]
    drafter.config.trained_on["tau"] = 1.8
    assert explain_low_tau(drafter, [trial], temperature=0.0) == []

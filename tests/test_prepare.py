"""From train.py's settings to its tokens: what is left out, and what a resumed run accepts."""

import json
import re
import shutil
from pathlib import Path

import pytest
from scripts import ROOT, TINY, log, run
from tiny import byte_tokenizer, random_drafter, random_ids, save_target

import training.evaluate
from data.pack import Corpus
from target import Target
from training.ranks import Ranks


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_target("target")


def save(name, numbers, wording="Row #{}#", **fields):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(json.dumps([{"prompt": wording.format(number)} | fields for number in numbers]))


def train(**settings):
    run("train.py", **TINY | dict(target="target", max_iters=1) | settings)


def numbers_in_the_corpus():
    corpus = Corpus("out/tokens")
    rows = corpus.trained_on(99) + corpus.held_out(99)
    return {int(re.search(r"#(\d+)#", byte_tokenizer().decode(row.input_ids[0]))[1]) for row in rows}


@pytest.mark.parametrize("answer, writing", [(dict(completion="Yes"), {}), ({}, dict(max_new_tokens=2))])
def test_the_chats_of_eval_data_and_of_a_test_split_are_left_out(answer, writing):
    save("set/train.json", range(12), **answer)
    save("set/test.json", [0, 20], **answer)
    save("set/more.json", [1, 21], split="validation", **answer)
    save("exam.json", [2, 3, 4, 22], wording="row  #{}#\n")
    with pytest.raises(SystemExit, match="all its chats are in eval_data"):
        train(data="set", eval_data="set", prepare_only=True, **writing)
    assert not Path("out/conversations").exists()
    train(data="set", prepare_only=True, **writing)
    assert numbers_in_the_corpus() == set(range(2, 12))
    train(data="set", eval_data="exam.json", prepare_only=True, **writing)
    assert numbers_in_the_corpus() == set(range(5, 12))


def test_a_resumed_run_takes_other_eval_data_unless_it_has_trained_on_it():
    save("chats.json", range(8), completion="Yes")
    for name, numbers in dict(first=[0], seen=[1, 2], unseen=[9]).items():
        save(f"{name}.json", numbers)
    train(data="chats.json", eval_data="first.json")
    with pytest.raises(SystemExit, match="has trained on prompts of seen.json"):
        run("train.py", init_from="resume", eval_data="seen.json")
    run("train.py", init_from="resume", eval_data="unseen.json", max_iters=2)
    assert log(Path("out"))[-1]["step"] == 2 and numbers_in_the_corpus() == set(range(1, 8))


def test_the_tokens_do_not_depend_on_what_else_lies_among_the_conversations():
    invented = dict(max_new_tokens=2, row_length=256, prepare_only=True)
    train(**invented, conversations=5, out_dir="used [1]")
    save("used [1]/conversations/notes.json", range(3), completion="Yes")
    for out_dir in ("used [1]", "fresh"):
        train(**invented, conversations=3, out_dir=out_dir)
    assert Corpus("used [1]/tokens").checksum == Corpus("fresh/tokens").checksum


def test_an_earlier_releases_run_keeps_its_tokens_and_takes_no_other_data(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/v1", tmp_path / "v1"))
    checksum = Corpus("run/tokens").checksum
    resume = dict(out_dir="run", init_from="resume", target="target")
    save("other.json", range(14))
    with pytest.raises(SystemExit, match="other settings .data="):
        run("train.py", **resume, data="other.json")
    run("train.py", **resume, data="prompts.json")
    run("train.py", **resume)
    assert "keeps the tokens" in capsys.readouterr().err and Corpus("run/tokens").checksum == checksum


def test_held_out_tau_counts_a_looping_answer_up_to_its_first_repeat(monkeypatch):
    target = Target.from_pretrained("target", "cpu")
    monkeypatch.setattr(training.evaluate, "write_answers", lambda *_: [target.tokenizer.encode("And so on," * 10)])
    evaluator = training.evaluate.Evaluator(random_drafter(target), [random_ids(5)], Ranks("cpu"), 100)
    assert evaluator.answer_lengths() == [len("And so on,")]

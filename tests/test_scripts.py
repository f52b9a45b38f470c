import json
import sys

import pytest
from scripts import run
from tiny import byte_tokenizer, greedy, random_drafter, save_target

import sample
from data.render import encode_prompt
from target import Target


@pytest.fixture
def target(tmp_path, monkeypatch):
    """With a drafter for it in out/."""
    monkeypatch.chdir(tmp_path)
    target = Target.from_pretrained(save_target(tmp_path / "target"))
    random_drafter(target).save_pretrained("out")
    return target


def answer(target, prompt):
    ids = encode_prompt(target.tokenizer, [{"role": "user", "content": prompt}])
    return target.tokenizer.decode([token for token in greedy(target, ids, 20) if token not in target.stop_ids]) + "\n"


def test_a_prompt_a_file_and_standard_input_give_the_targets_text(target, tmp_path, capsys, monkeypatch):
    (tmp_path / "prompt.txt").write_bytes("\ufeff{{ 2+2=? }}\r\né\r\n".encode())
    with open("prompt.txt") as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        for source in (dict(prompt="{{ 2+2=? }}\né"), dict(prompt_file="prompt.txt"), {}):
            run("sample.py", max_new_tokens=20, **source)
            printed = capsys.readouterr()
            assert printed.out == answer(target, "{{ 2+2=? }}\né") and "tokens/s" in printed.err.splitlines()[-1]


def test_lookup_needs_no_drafter_and_a_terminal_gets_colours(target, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    run("sample.py", prompt="hi", target="target", method="lookup", out_dir="nowhere", max_new_tokens=20)
    assert "\033[33m" in capsys.readouterr().out


def test_a_character_split_across_rounds_comes_whole():
    tokenizer = byte_tokenizer()
    rounds = [[token] for token in tokenizer.encode("a€語")] + [[2]]
    assert [piece for piece, _ in sample.pieces(rounds, tokenizer, [2]) if piece] == ["a", "€", "語"]


def test_with_no_drafter_in_out_the_bundled_one_is_used(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        run("sample.py", prompt="What is 12 times 3? Explain.", max_new_tokens=32, tree_budget=16)
    except SystemExit as stop:
        if "cannot load target" not in str(stop):
            raise
        pytest.skip("its target cannot be downloaded")
    report = capsys.readouterr().err
    assert "bundled" in report and float(report.split("tau ")[1].split(",")[0]) > 1.5


@pytest.mark.parametrize(
    "script, settings, cause",
    [
        ("sample.py", dict(prompt=" "), "empty"),
        ("sample.py", dict(prompt="x" * 2000), "context"),
        ("sample.py", dict(prompt_file="nowhere.txt"), "nowhere.txt"),
        ("sample.py", dict(prompt="x", out_dir="./nowhere"), "no drafter"),
        ("sample.py", dict(prompt="x", target="wider"), "another target"),
        ("sample.py", dict(prompt="x", temperture=1), "Did you mean temperature"),
        ("sample.py", dict(prompt="x", tree_budget=-1), "tree_budget"),
        ("bench.py", dict(data="nowhere.jsonl"), "nowhere.jsonl"),
        ("bench.py", dict(prompts=0), "nothing to measure"),
    ],
)
def test_bad_input_gets_one_line(target, script, settings, cause):
    save_target("wider", hidden_size=48)
    with pytest.raises(SystemExit, match=f"^error: [^\n]*{cause}[^\n]*$"):
        run(script, **settings)


@pytest.mark.filterwarnings("ignore::FutureWarning")  # from z-lab's calls into transformers
@pytest.mark.parametrize("temperature", [0, 1])
def test_bench_compares_two_drafters_by_category(target, temperature, tmp_path, capsys):
    random_drafter(target, seed=1, selector_rank=4).save_pretrained("second")
    rows = [{"category": category, "turns": [f"Say {category} {n}"]} for category in "abc" for n in range(2)]
    (tmp_path / "set.json").write_text(json.dumps(rows))
    settings = dict(drafter="out,second", data="set.json", categories="a,b", max_new_tokens=12, temperature=temperature)
    run("bench.py", **settings, tree_budget=[4, "auto"])
    results = json.loads((tmp_path / "out" / "bench.json").read_text())
    assert {row["same text"] for row in results["speed"] if "same text" in row} == {"4/4"}
    assert {"generate", "generate, prompt lookup", "plain", "chain", "tree"} < {
        row["method"] for row in results["speed"]
    }
    assert [row["prompts"] for row in results["difference"]] == ["set", "set: a", "set: b", "all prompts"]
    assert "top-8 streak" in capsys.readouterr().out

    run("bench.py", **settings, timed=False)
    assert json.loads((tmp_path / "out" / "bench.json").read_text())["tau"] == results["tau"]

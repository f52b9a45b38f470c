import io
import json
import sys

import pytest
from scripts import ROOT, downloaded, run
from tiny import greedy, random_drafter, save_target

from data.render import encode_prompt
from target import Target
from training import llama_cpp
from training.prompts import BUILT_IN


@pytest.fixture
def target(tmp_path, monkeypatch):
    """With a drafter for it in out/."""
    monkeypatch.chdir(tmp_path)
    target = Target.from_pretrained(save_target(tmp_path / "target"))
    random_drafter(target).save_pretrained("out")
    return target


def answer(target, prompt, before=()):
    ids = encode_prompt(target.tokenizer, [*before, {"role": "user", "content": prompt}])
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


def test_control_bytes_reach_a_pipe_but_not_a_terminal_and_any_code_page_will_do(target, monkeypatch):
    scripted = "\x1b[2J\x9b≤\r\x07"
    monkeypatch.setattr("ddtree.generate", lambda *_, **__: iter([target.tokenizer.encode(scripted)]))
    for terminal, expected in [(False, scripted), (True, r"\x1b[2J\x9b≤\r\x07")]:
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
        monkeypatch.setattr(sys.stdout, "isatty", lambda terminal=terminal: terminal)
        run("sample.py", prompt="hi")
        assert expected in sys.stdout.buffer.getvalue().decode()


def test_a_chat_answers_each_line_given_all_before_it(target, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("One?\r\n\nTwo?\n"))
    run("sample.py", chat=True, system="Be brief.", max_new_tokens=20)
    before = [{"role": "system", "content": "Be brief."}]
    first = answer(target, "One?", before)
    before += [{"role": "user", "content": "One?"}, {"role": "assistant", "content": first[:-1]}]
    assert capsys.readouterr().out == first + answer(target, "Two?", before)


def test_the_readmes_example_prints_whole_characters(target, capsys, monkeypatch):
    example = (ROOT / "README.md").read_text(encoding="utf-8").split("```python\n")[1].split("```")[0]
    monkeypatch.setattr(Target, "from_pretrained", lambda _: target)
    monkeypatch.setattr("model.Drafter.from_pretrained", lambda *_: None)
    monkeypatch.setattr("ddtree.generate", lambda *_, **__: ([token] for token in target.tokenizer.encode("語 🌅")))
    exec(example, {})
    assert capsys.readouterr().out.strip() == "語 🌅"


def test_a_drafter_whose_target_has_moved_asks_for_it_and_knows_it_again(target, tmp_path, capsys, monkeypatch):
    (tmp_path / "target").rename(tmp_path / "moved")
    with pytest.raises(SystemExit, match="pass --target"):
        run("sample.py", prompt="hi")
    monkeypatch.setenv("HOME", str(tmp_path))
    run("sample.py", prompt="hi", target="~/moved", drafter="~/out", max_new_tokens=2, tree_budget=2)
    assert "trained for" not in capsys.readouterr().err
    run("sample.py", prompt="hi", target=save_target("other", initializer_range=0.1), max_new_tokens=2, tree_budget=2)
    assert "trained for" in capsys.readouterr().err


def test_with_no_drafter_in_out_the_bundled_one_is_used(tmp_path, capsys, monkeypatch):
    downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.chdir(tmp_path)
    run("sample.py", prompt="What is 12 times 3? Explain.", max_new_tokens=32, tree_budget=16)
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
        ("bench.py", dict(llama_cpp="nowhere"), "give a checkout of llama.cpp"),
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
    settings |= dict(top_k=30, top_p=0.9)
    run("bench.py", **settings, turns=3, system="Be brief.", tree_budget=[4, "auto"])
    results = json.loads((tmp_path / "out" / "bench.json").read_text())
    assert {row["same text"] for row in results["speed"] if "same text" in row} == {"4/4"}
    assert {"generate", "generate, prompt lookup", "plain", "chain", "tree"} < {
        row["method"] for row in results["speed"]
    }
    assert [row["prompts"] for row in results["difference"]] == ["set", "set: a", "set: b", "all prompts"]
    assert [row["turn"] for row in results["turns"]] == [1, 2, 3]
    assert "top-8 streak" in capsys.readouterr().out

    run("bench.py", **settings, timed=False)
    assert json.loads((tmp_path / "out" / "bench.json").read_text())["tau"] == results["tau"]


def stand_in_for_llama_cpp(folder, takes_drafter):
    """Programs that note how they were called, and report times in llama.cpp's words."""
    reports = {
        llama_cpp.CONVERTER: "" if takes_drafter else "if 'draft' in sys.argv[1][-7:]: exit('no such architecture')",
        llama_cpp.PLAIN: "print(json.dumps([dict(avg_ns=2e9 if sys.argv[2].endswith('f16.gguf') else 1e9)]))",
        llama_cpp.SPECULATIVE: "sys.stderr.write('encoded   9 tokens in  0.500 s, decoded   6 tokens in  2.500 s')",
    }
    for name, report in reports.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        note = f"print(*sys.argv[1:], file=open({str(folder / 'calls')!r}, 'a'))"
        (folder / name).write_text(f"#!{sys.executable}\nimport json, sys\n{note}\n{report}\n")
        (folder / name).chmod(0o755)
    return folder


@pytest.mark.parametrize("takes_drafter", [True, False])
def test_bench_times_llama_cpp_on_the_same_lengths(target, takes_drafter, tmp_path, capsys):
    checkout = stand_in_for_llama_cpp(tmp_path / "llama", takes_drafter)
    run("bench.py", llama_cpp=checkout, prompts=1, max_new_tokens=4, tree_budget=4, baselines=False)
    rows = {row["method"]: row for row in json.loads((tmp_path / "out" / "bench.json").read_text())["speed"]}
    theirs = {name: row["tokens/s"] for name, row in rows.items() if "llama" in name}
    drafted = {"llama.cpp F16, with the drafter": 2.0} if takes_drafter else {}
    assert theirs == {"llama.cpp F16": 2.0, "llama.cpp Q8_0": 4.0} | drafted
    assert rows["ddtree"]["x llama.cpp F16"] == rows["ddtree"]["tokens/s"] / 2
    assert ("no such architecture" in capsys.readouterr().err) != takes_drafter
    ids = encode_prompt(target.tokenizer, [{"role": "user", "content": BUILT_IN["chat"][0]}])
    assert f"-pg {len(ids)},3 " in (checkout / "calls").read_text()

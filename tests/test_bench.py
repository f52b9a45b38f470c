"""bench.py, as users run it."""

import json
import sys

import pytest
from scripts import run
from tiny import greedy, random_drafter, save_target

from data.render import encode_prompt
from evaluation import peers
from evaluation.prompts import BUILT_IN
from target import Target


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


def stand_in_for_llama_cpp(folder, takes_drafter):
    """Programs that note how they were called, and report times in llama.cpp's words."""
    reports = {
        peers.CONVERTER: "" if takes_drafter else "if 'draft' in sys.argv[1][-7:]: exit('no such architecture')",
        peers.PLAIN: "print(json.dumps([dict(avg_ns=2e9 if sys.argv[2].endswith('f16.gguf') else 1e9)]))",
        peers.SPECULATIVE: "sys.stderr.write('encoded   9 tokens in  0.500 s, decoded   6 tokens in  2.500 s')",
    }
    for name, report in reports.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        note = f"print(*sys.argv[1:], file=open({str(folder / 'calls')!r}, 'a'))"
        (folder / name).write_text(f"#!{sys.executable}\nimport json, sys\n{note}\n{report}\n")
        (folder / name).chmod(0o755)
    return folder

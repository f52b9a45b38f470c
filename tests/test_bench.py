"""bench.py and its plots, as users run them."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure
from scripts import ROOT, run
from tiny import byte_tokenizer, greedy, overfit, random_drafter, random_ids, save_target

import ddtree
from data import read_conversations
from data.render import encode_prompt
from evaluation import peers
from evaluation.prompts import BUILT_IN, draw_prompts, questions_of
from evaluation.replay import Recording, served_rounds
from evaluation.report import describe_code
from evaluation.tables import SERVED, speed_tables
from evaluation.timing import Contender, Timing, compare_texts
from model import Drafter
from target import Target


@pytest.fixture(scope="module")
def shared_target(tmp_path_factory):
    return Target.from_pretrained(save_target(tmp_path_factory.mktemp("target")))


@pytest.fixture
def target(shared_target, tmp_path, monkeypatch):
    """With a drafter for it in out/."""
    monkeypatch.chdir(tmp_path)
    random_drafter(shared_target).save_pretrained("out")
    return shared_target


def bench(**settings):
    run("bench.py", **settings)
    with open("out/bench.json") as file:
        return json.load(file, parse_constant=pytest.fail)  # NaN and Infinity are not JSON


def rows_with(rows, **wanted):
    return [row for row in rows if wanted.items() <= row.items()]


def printed_tables(capsys):
    """Each as a list of rows."""
    tables = []
    for paragraph in capsys.readouterr().out.split("\n\n"):
        if paragraph.startswith("|"):
            header, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in paragraph.splitlines())
            tables.append([dict(zip(header, cells, strict=True)) for cells in lines])
    return tables


def plots(monkeypatch, **settings):
    """Each figure that tools.plots saves, by its name."""
    figures = {}
    savefig = Figure.savefig

    def keep(figure, path, **options):
        savefig(figure, path, **options | {"dpi": 20})
        figures[path.stem] = figure

    monkeypatch.setattr(Figure, "savefig", keep)
    run("tools/plots.py", **settings)
    return figures


def legend(figure):
    return {text.get_text() for text in figure.legends[0].get_texts()}


def curve(axes, label):
    return next(list(line.get_ydata()) for line in axes.get_lines() if line.get_label() == label)


@pytest.mark.filterwarnings("ignore::FutureWarning")  # from z-lab's calls into transformers
@pytest.mark.parametrize("temperature", [0, 1])
def test_bench_compares_two_drafters_by_category(target, temperature, tmp_path, capsys):
    random_drafter(target, seed=1, selector_rank=4).save_pretrained("second")
    rows = [{"category": category, "turns": [f"Say {category} {n}"]} for category in "abc" for n in range(2)]
    (tmp_path / "set.json").write_text(json.dumps(rows))
    settings = dict(drafter="out,second", data="set.json", categories="a,b", max_new_tokens=12, temperature=temperature)
    settings |= dict(top_k=30, top_p=0.9) if temperature else {}
    results = bench(**settings, turns=3, system="Be brief.", tree_budget=[16, "auto"])
    assert {(row["same text"], row["n"]) for row in results["speed"] if "same text" in row} == {(4, 4)}
    assert {"generate", "generate, prompt lookup", *ddtree.METHODS} <= {row["method"] for row in results["speed"]}
    assert [row["prompts"] for row in results["difference"]] == ["set", "set: a", "set: b", "all prompts"]
    assert [row["turn"] for row in results["turns"]] == [1, 2, 3]
    speed, turns, taus = printed_tables(capsys)
    assert {row["same text"] for row in rows_with(speed, method="all")} == {"4 of 4"} and len(turns) == 3
    assert [row["prompts"] for row in rows_with(taus, drafter="second")] == ["set", "set: a", "set: b"]
    assert taus[-1]["all minus the first drafter's"].startswith(f"{results['difference'][2]['all']:.2f} [")
    for row in results["timings"]:
        assert all(answer["prefill_seconds"] > 0 and answer["decoding_seconds"] > 0 for answer in row["answers"])

    for replayed in results["rounds"]:  # replay gives the rounds that decoding took
        for timed in rows_with(results["timings"], method=replayed["method"]):
            if timed["drafter"] in (replayed["drafter"], None) and timed["budget"] != "auto":
                assert [answer["rounds"] for answer in timed["answers"]] == replayed["rounds"]
    assert bench(**settings, timed=False)["tau"] == results["tau"]


def test_two_tables_are_printed_and_differences_are_from_one_baseline(target, capsys):
    results = bench(prompts=4, max_new_tokens=12, tree_budget=4, methods="plain,ddtree,lookup,all", baselines=False)
    speed, taus = printed_tables(capsys)
    assert [row["method"] for row in speed] == ["plain", "ddtree", "lookup", "all"]
    for stored in rows_with(results["speed"], method="all"):
        assert speed[-1][f"{stored['prompts']} ({stored['n']})"] == f"{stored['tokens/s']:.2f}"
    assert speed[-1]["x lookup"].startswith(f"{stored['x lookup']:.2f} [") and speed[-1]["same text"] == "4 of 4"
    for row, stored in zip(taus, results["tau"], strict=True):
        assert (row["prompts"], row["all"]) == (stored["prompts"], f"{stored['all']:.2f}")
        assert row["all minus lookup"].startswith(f"{stored['all'] - stored['lookup']:.2f}")
    differences = {key for row in results["method difference"] for key in row if key.startswith("minus")}
    assert differences == {"minus lookup", "minus lookup interval"}


class HalfTree(ddtree.DDTree):
    def propose(self, anchor, max_depth):
        return super().propose(anchor, max_depth)[: self.budget // 2]


def test_a_forks_method_is_timed_replayed_compared_and_drawn(target, monkeypatch):
    monkeypatch.setitem(ddtree.METHODS, "half", HalfTree)
    second = "_costs $2 or $_"  # matplotlib hides a label that starts with _, and reads $ as maths
    random_drafter(target, seed=1).save_pretrained(second)
    settings = dict(drafter=f"out,{second}", prompts=4, max_new_tokens=16, baselines=False)
    results = bench(**settings, methods="half,plain,ddtree", tree_budget=[4, 8], tau_budget=[32, 64])
    timed = {(row["method"], row["budget"]) for row in results["speed"]}
    assert timed == {("plain", None), ("ddtree", 4), ("ddtree", 8), ("half", 4), ("half", 8)}
    assert list(dict.fromkeys(row["prompts"] for row in results["speed"])) == ["chat", "code", "maths", "all prompts"]

    def rounds(drafter, method, budget):
        [row] = rows_with(results["rounds"], drafter=drafter, method=method, budget=budget)
        return row["rounds"]

    def tau(*labels):
        return np.concatenate(rounds(*labels)).mean()

    assert rounds("out", "half", 64) == rounds("out", "ddtree", 32) != rounds("out", "ddtree", 64)
    overall = dict(budget=64, prompts="all prompts")
    [row] = rows_with(results["method difference"], drafter="out", method="half", **overall)
    assert row["minus ddtree"] == pytest.approx(tau("out", "half", 64) - tau("out", "ddtree", 64))
    assert row["minus ddtree interval"][0] < row["minus ddtree"] < row["minus ddtree interval"][1]
    [row] = rows_with(results["difference"], drafter=second, minus="out", **overall)
    assert row["half"] == pytest.approx(tau(second, "half", 64) - tau("out", "half", 64))

    figures = plots(monkeypatch)
    drafted = {f"{method}: {drafter}" for method in ("ddtree", "half") for drafter in ("out", second)}
    assert legend(figures["speed"]) == drafted | {"plain"}
    assert legend(figures["tau"]) == drafted | {"plain", f"{SERVED}: out", f"{SERVED}: {second}"}
    assert legend(figures["depth"]) >= {"half: out", "ddtree: out"}
    assert curve(figures["tau"].axes[0], "half: out") == pytest.approx([tau("out", "half", n) for n in (32, 64)])


def test_plots_read_the_json_of_version_0_1_and_several_logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    speed = [("generate", None, None, 9.0), ("tree", "out", 7, 20.0), ("tree", "out", "auto", 30.0)]
    old = {
        "speed": [dict(zip(("method", "drafter", "budget", "tokens/s"), row, strict=True)) for row in speed],
        "tau": [{"drafter": "out", "prompts": "all prompts", "n": 6, "chain": 1.5, "all": 2.5}],
        "depth": [{"drafter": "out", "method": method, "1": 0.5, "2": 0.2} for method in ("chain", "all")],
        "settings": {"tau_budget": 16},
    }
    (tmp_path / "old.json").write_text(json.dumps(old))
    (tmp_path / "new.jsonl").write_text('\ufeff{"step": 0, "tau_tree": 1.1, "tau_interval": [1, 1.2]}\r\n\r\n', "utf-8")
    stored_run = str(ROOT / "tests/stored/v1/run")
    figures = plots(monkeypatch, results="old.json", logs=f"{stored_run},new.jsonl")
    assert legend(figures["speed"]) == {"generate", "all"}
    assert curve(figures["tau"].axes[0], "all") == [2.5]
    assert legend(figures["training"]) == {stored_run, "new.jsonl"}
    assert curve(figures["training"].axes[-1], stored_run) == [1.0, 1.6, 1.6]
    assert list(plots(monkeypatch, logs=stored_run)) == ["training"]
    for wrong in (dict(results="new.jsonl"), dict(logs="old.json"), dict(logs="nowhere"), {}):
        with pytest.raises(SystemExit, match="give"):
            run("tools/plots.py", **wrong)


def chat(*texts):
    """A message's role is in its first letter."""
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    return {"messages": [{"role": roles[text[0]], "content": text} for text in texts]}


@pytest.mark.parametrize(
    "row, asked",
    [
        (chat("s", "u1", "a1", "u2"), ["s u1 a1 u2"]),
        (chat("u1", "a1", "t1"), ["u1 a1 t1"]),
        (chat("u1", "a1", "u2", "u3", "a2", "a3"), ["u1", "u1 a1 u2 u3"]),
        (chat("a0", "u1", "a1"), ["a0 u1"]),
        (chat("u1", "u2"), ["u1 u2"]),
        ({"turns": ["u1", "u2"]}, ["u1"]),
    ],
)
def test_a_row_is_measured_at_what_it_asks(row, asked, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    [conversation] = read_conversations(tmp_path / "rows.jsonl")
    tokenizer = byte_tokenizer()
    expected = [encode_prompt(tokenizer, chat(*texts.split())["messages"]) for texts in asked]
    assert [question.encode(tokenizer) for question in questions_of(conversation)] == expected


def test_bench_measures_named_fields_whole_and_keeps_files_of_one_name_apart(target, tmp_path):
    request = chat("u1", "a1", "u2 is the real question")
    for folder in ("monday", "tuesday"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "log.jsonl").write_text(json.dumps({"sent": request}))
    files = ["monday/log.jsonl", "tuesday/log.jsonl"]
    results = bench(
        data=",".join(files), fields="sent.messages", max_new_tokens=1, methods="plain,all", baselines=False
    )
    length = len(encode_prompt(target.tokenizer, request["messages"]))
    assert [(*row["groups"], row["prompt tokens"]) for row in results["prompts"]] == [(file, length) for file in files]
    with pytest.raises(SystemExit, match="unknown method tree"):
        bench(methods="tree")


def test_bench_replaces_its_own_results_and_no_other_file(target, tmp_path):
    quick = dict(prompts=1, max_new_tokens=2, methods="plain", timed=False)
    assert bench(**quick)["tau"] == bench(**quick)["tau"]
    (tmp_path / "out/bench.json").write_text('[{"prompt": "Mine"}]')
    with pytest.raises(SystemExit, match="not nanodflash's"):
        bench(**quick, data="out/bench.json")
    assert (tmp_path / "out/bench.json").read_text() == '[{"prompt": "Mine"}]'


def test_built_in_prompts_are_drawn_evenly_and_are_not_those_for_tuning():
    drawn = draw_prompts(None, 21, None, seed=0)
    assert [groups for _, groups in drawn] == [["chat"], ["maths"], ["code"]] * 7
    texts = {text for group in BUILT_IN.values() for text in group}
    tuning = {row["messages"][-1]["content"] for row in read_conversations(ROOT / "tools/tuning.jsonl")}
    assert len(texts - tuning) == 30


def test_served_rounds_are_those_of_a_chain_that_reads_only_the_engines_keys(target):
    prompt = random_ids(8)
    answer = greedy(target, prompt, 30)
    drafter = overfit(random_drafter(target, selector_rank=4), prompt, answer, steps=25)
    drafter.config = replace(drafter.config, shortlist=32)
    recording = Recording(drafter, prompt, answer, 30)
    ours = recording.rounds(drafter, "chain", 0)

    drafter.save_pretrained("served")
    with open("served/config.json") as file:
        config = json.load(file)
    del config["nanodflash"]
    with open("served/config.json", "w") as file:
        json.dump(config, file)
    theirs = Drafter.from_pretrained("served", target)
    assert theirs.candidate_selector.top_k < drafter.candidate_selector.top_k
    expected = [len(tokens) for tokens in ddtree.generate(target, theirs, prompt, 30, method="chain")]
    assert served_rounds(drafter, [recording]) == [expected] != [ours]
    assert (drafter.config.shortlist, drafter.candidate_selector.top_k) == (32, 16)
    assert recording.rounds(drafter, "chain", 0) == ours


def test_speeds_are_paired_by_prompt_with_the_prompts_pass_apart():
    def timings(prefill, *decoding):
        return [Timing(11, prefill, seconds) for seconds in decoding]

    measured = {
        Contender("plain", None): timings(1, 2, 4, 8, 16),
        Contender("lookup", None, budget=4): timings(1, 2, 4, 8, 8),
        Contender("lookup", None, budget=8): timings(1, 4, 4, 8, 16),
        Contender("all", None, "out", 4): timings(2, 1, 2, 4, 8),
    }
    tables = speed_tables(measured, [["chat"], ["chat"], ["code", "code: python"], ["code"]])
    [whole] = rows_with(tables["speed"], method="all", prompts="code")
    assert (whole["tokens/s"], whole["x plain"], whole["x lookup"]) == pytest.approx((22 / 16, 26 / 16, 18 / 16))
    assert whole["x plain interval"] == pytest.approx([9 / 6, 17 / 10])  # each prompt drawn twice
    [decoding] = rows_with(tables["decoding"], method="all", prompts="all prompts")
    assert (decoding["prompt's pass, ms"], decoding["tokens/s"]) == pytest.approx((2000, 40 / 15))
    assert decoding["x plain interval"] == pytest.approx([2, 2])  # twice as fast on each prompt, however they differ


def test_a_text_that_differs_is_counted_with_its_logit_gap(target):
    prompt = random_ids(5)
    best, second = target.prefill(prompt)[0][0].topk(2).indices.tolist()
    texts = {"plain": [best, 7], "flipped": [second, 7], "cut": [best]}
    timings = {Contender(name, None): [Timing(len(text), 1, 1, text=text)] for name, text in texts.items()}
    compare_texts(target, [prompt], timings)
    gap = -float(target.prefill(prompt)[0][0].topk(2).values.diff())
    rows = rows_with(speed_tables(timings, [["chat"]])["speed"], prompts="chat")
    assert [(row["same text"], row["logit gap"]) for row in rows] == [(1, None), (0, pytest.approx(gap)), (0, None)]


def test_the_commit_is_marked_once_the_code_is_edited(tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", "-C", tmp_path, *identity, *arguments], text=True).strip()

    (tmp_path / "installed").mkdir()
    (tmp_path / "model.py").write_text("")
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "First")
    (tmp_path / "prompts.jsonl").write_text("")
    assert describe_code(tmp_path) == {"commit": git("rev-parse", "HEAD"), "edited": False, "version": None}
    assert describe_code(tmp_path / "installed")["commit"] is None
    for name in ("mine.py", "model.py"):
        (tmp_path / name).write_text("edited = True")
        assert describe_code(tmp_path)["edited"]
        (tmp_path / name).unlink()


@pytest.mark.parametrize("takes_drafter", [True, False])
def test_bench_times_llama_cpp_on_the_same_lengths(target, takes_drafter, tmp_path, capsys):
    checkout = stand_in_for_llama_cpp(tmp_path / "llama", takes_drafter)
    results = bench(llama_cpp=checkout, prompts=1, max_new_tokens=4, tree_budget=4, baselines=False)
    rows = {row["method"]: row for row in results["speed"]}
    theirs = {name: row["tokens/s"] for name, row in rows.items() if "llama" in name}
    drafted = {"llama.cpp F16, with the drafter": 2.0} if takes_drafter else {}
    assert theirs == {"llama.cpp F16": 2.0, "llama.cpp Q8_0": 4.0} | drafted
    assert rows["ddtree"]["x llama.cpp F16"] == rows["ddtree"]["tokens/s"] / 2
    [decoding] = rows_with(results["decoding"], method="llama.cpp Q8_0", prompts="chat")
    assert (decoding["prompt's pass, ms"], decoding["tokens/s"]) == (500, 3 / 0.5)
    assert ("no such architecture" in capsys.readouterr().err) != takes_drafter
    ids = encode_prompt(target.tokenizer, [{"role": "user", "content": BUILT_IN["chat"][0]}])
    assert (checkout / "calls").read_text().count(f"-pg {len(ids)},3 ") == 2  # one process for each file


def test_a_q8_0_that_crashes_is_named_and_left_out(target, tmp_path, capsys):
    checkout = stand_in_for_llama_cpp(tmp_path / "llama", takes_drafter=True)
    with open(checkout / peers.PLAIN, "a") as program:
        program.write("import signal\nif 'q8_0' in sys.argv[2][-9:]: signal.raise_signal(signal.SIGTERM)\n")
    results = bench(llama_cpp=checkout, prompts=1, max_new_tokens=2, methods="plain", baselines=False)
    assert {row["method"] for row in results["speed"]} == {"plain", "llama.cpp F16"}
    assert "without Q8_0: llama.cpp failed (Terminated" in capsys.readouterr().err


def stand_in_for_llama_cpp(folder, takes_drafter):
    """Programs that note how they were called, and report times in llama.cpp's words."""
    times = "(9e9, 5e8, 2e9 if sys.argv[2].endswith('f16.gguf') else 1e9)"
    reports = {
        peers.CONVERTER: "" if takes_drafter else "if 'draft' in sys.argv[1][-7:]: exit('no such architecture')",
        peers.PLAIN: f"print(json.dumps([dict(avg_ns=each) for each in {times}]))",
        peers.SPECULATIVE: "sys.stderr.write('encoded   9 tokens in  0.500 s, decoded   6 tokens in  2.500 s')",
    }
    for name, report in reports.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        note = f"print(*sys.argv[1:], file=open({str(folder / 'calls')!r}, 'a'))"
        (folder / name).write_text(f"#!{sys.executable}\nimport json, sys\n{note}\n{report}\n")
        (folder / name).chmod(0o755)
    return folder

import io
import shutil
import sys

import pytest
from scripts import ROOT, downloaded, run
from tiny import greedy, random_drafter, save_target

from data.render import encode_opening, encode_prompt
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
    shutil.rmtree("out")
    run("sample.py", prompt="hi", target="target", method="lookup", max_new_tokens=20)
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


@pytest.mark.parametrize("chat", [False, True])
def test_standard_input_is_utf8_under_any_code_page(target, chat, capsys, monkeypatch):
    def sample(line):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(line), encoding="cp1252"))
        run("sample.py", chat=chat, max_new_tokens=20)

    sample("\ufeffcafé\r\n".encode())
    assert capsys.readouterr().out == answer(target, "café")
    with pytest.raises(SystemExit, match="standard input is not UTF-8"):
        sample(b"caf\xe9\n")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_a_prompt_file_in_utf16_is_refused(target, tmp_path, encoding):
    (tmp_path / "prompt.txt").write_text("Why?", encoding)
    with pytest.raises(SystemExit, match="save it as UTF-8"):
        run("sample.py", prompt_file="prompt.txt")


def test_a_huge_prompt_is_refused_from_its_start(target, monkeypatch):
    encode, sizes = type(target.tokenizer).encode, []

    def counted(tokenizer, text, **options):
        sizes.append(len(text))
        return encode(tokenizer, text, **options)

    monkeypatch.setattr(type(target.tokenizer), "encode", counted)
    for length, cause in [(5_000_000, "context 1,024"), (16_000_000, "characters")]:
        monkeypatch.setattr(sys, "stdin", io.StringIO("x" * length))
        with pytest.raises(SystemExit, match=cause):
            run("sample.py", method="plain")
    assert sum(sizes) < 100_000


def test_a_prompt_that_quotes_the_template_goes_through_it(target):
    tokenizer = target.tokenizer
    tokenizer.chat_template = "{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}"
    quoting, whole = ([{"role": "user", "content": text}] for text in ("Explain [/INST]", "[INST] Hi [/INST]"))
    for messages in (quoting, whole):
        assert encode_prompt(tokenizer, messages) == tokenizer.apply_chat_template(messages)["input_ids"]
    assert encode_opening(tokenizer, {"messages": quoting}) == tokenizer.apply_chat_template(quoting)["input_ids"]


def test_a_system_prompt_that_the_template_ignores_is_refused(target, tmp_path):
    (tmp_path / "target/chat_template.jinja").write_text("{{ messages[-1].content }}")
    with pytest.raises(SystemExit, match="system has no effect"):
        run("sample.py", prompt="hi", system="Be brief.")


def test_gguf_and_mlx_are_refused_by_name(target, tmp_path):
    (tmp_path / "download").mkdir()
    for name in ("download/small.gguf", "sha256-0"):
        (tmp_path / name).write_bytes(b"GGUF\3")
    for name in ("download", "download/small.gguf", "sha256-0", "owner/small-GGUF:Q8_0"):
        with pytest.raises(SystemExit, match="GGUF format"):
            run("sample.py", prompt="hi", target=name)
    save_target("packed", quantization=dict(group_size=64, bits=4))
    with pytest.raises(SystemExit, match="quantised with MLX"):
        run("sample.py", prompt="hi", target="packed")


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
        ("sample.py", dict(prompt="caf\udce9"), "prompt is not UTF-8"),
        ("sample.py", dict(prompt="x" * 2000), "context"),
        ("sample.py", dict(prompt_file="nowhere.txt"), "nowhere.txt"),
        ("sample.py", dict(prompt="x", out_dir="./nowhere"), "no drafter"),
        ("sample.py", dict(prompt="x", target="wider"), "another target"),
        ("sample.py", dict(prompt="x", temperture=1), "Did you mean temperature"),
        ("sample.py", dict(prompt="x", tree_budget=-1), "tree_budget"),
        ("sample.py", dict(prompt="x", top_k=5), "--top_k would have no effect"),
        ("sample.py", dict(prompt="x", method="chain", tree_budget=4), "--tree_budget would have no effect"),
        ("sample.py", dict(prompt="x", method="lookup", block_size=4), "--block_size would have no effect"),
        (
            "sample.py",
            dict(prompt="x", method="plain", target="target", drafter="out"),
            "--drafter would have no effect",
        ),
        ("sample.py", dict(prompt="x", drafter="out", out_dir="other"), "--out_dir would have no effect"),
        ("sample.py", dict(prompt="x", prompt_file="a.txt"), "--prompt_file would have no effect"),
        ("sample.py", dict(prompt="x", thinking=True), "thinking has no effect"),
        ("bench.py", dict(timed=False, compile=True), "--compile would have no effect"),
        ("bench.py", dict(top_p=0.5), "--top_p would have no effect"),
        ("bench.py", dict(categories="chat"), "--categories would have no effect"),
        ("bench.py", dict(data=ROOT / "tests/stored/v1/prompts.json", categories="chat"), "the category chat"),
        ("bench.py", dict(system="Be brief."), "--system would have no effect"),
        ("bench.py", dict(timed=False, tree_budget=4), "--tree_budget would have no effect"),
        ("bench.py", dict(methods="plain,chain", tau_budget=4), "--tau_budget would have no effect"),
        ("bench.py", dict(data="nowhere.jsonl"), "nowhere.jsonl"),
        ("bench.py", dict(prompts=0), "nothing to measure"),
        ("bench.py", dict(llama_cpp="nowhere"), "give a checkout of llama.cpp"),
    ],
)
def test_bad_input_gets_one_line(target, script, settings, cause):
    save_target("wider", hidden_size=48)
    with pytest.raises(SystemExit, match=f"^error: [^\n]*{cause}[^\n]*$"):
        run(script, **settings)

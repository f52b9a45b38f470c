import datetime
import gzip
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from common.messages import Refusal
from data import read, read_conversations
from data.layouts import FollowUps

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"
QUESTION, ANSWER = "Wie spät? 几点了\u2028🙂", "NaN"
USER, ASSISTANT = {"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}
SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = {"messages": [USER, ASSISTANT]}
LINE = json.dumps(CHAT, ensure_ascii=False)


def read_file(path, text):
    data = text.encode() if isinstance(text, str) else text
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return list(read_conversations(path))


@pytest.mark.parametrize(
    "row, expected",
    [
        (CHAT | {"id": 1, "tools": None}, CHAT),
        ({"Conversations": [{"from": "Human", "value": QUESTION}, {"from": "GPT", "value": ANSWER}]}, CHAT),
        ({"messages": [USER | {"content": [{"type": "text", "text": part} for part in QUESTION]}, ASSISTANT]}, CHAT),
        ({"instruction": QUESTION, "input": "", "output": ANSWER, "text": "ignored"}, CHAT),
        ({"instruction": "Add", "input": 0}, {"messages": [{"role": "user", "content": "Add\n\n0"}]}),
        (
            {"instruction": QUESTION, "system": "Be brief.", "history": [[QUESTION, ANSWER]]},
            {"messages": [SYSTEM, USER, ASSISTANT, USER]},
        ),
        ({"prompt": QUESTION, "completion": ANSWER}, CHAT),
        ({"prompt": [USER], "completion": [ASSISTANT]}, CHAT),
        ({"question": QUESTION, "answer": 0}, {"messages": [USER, ASSISTANT | {"content": "0"}]}),
        ({"prompt": QUESTION, "thinking": False}, {"messages": [USER], "thinking": False}),
        (CHAT | {"chat_template_kwargs": {"enable_thinking": True}}, CHAT | {"thinking": True}),
        ({"turns": [QUESTION, QUESTION], "category": "qa"}, {"messages": [USER, USER], "category": "qa"}),
        (QUESTION, {"messages": [USER]}),
        ({"text": QUESTION}, {"text": QUESTION}),
    ],
)
def test_layouts(tmp_path, row, expected):
    assert read_file(tmp_path / "a.jsonl", json.dumps(row)) == [expected]


@pytest.mark.parametrize("arguments", ['{"city": "Oslo"}', {"city": "Oslo"}])
@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_tool_calls_and_thinking(tmp_path, arguments, key):
    def conversation(arguments, **answer):
        call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        result = {"role": "tool", "content": "rain", "tool_call_id": "c1", "name": "weather"}
        messages = [USER, {"role": "assistant", "tool_calls": [call], **answer}, result]
        return {"messages": messages, "tools": [{"type": "function", "function": {"name": "weather"}}]}

    logged = conversation(arguments, content=None, **{key: "Look it up."})
    expected = conversation({"city": "Oslo"}, content="", reasoning_content="Look it up.")
    assert read_file(tmp_path / "a.jsonl", json.dumps(logged)) == [expected]


@pytest.mark.parametrize("name", ["a.jsonl", "a.JSON", "a.jsonl.gz"])
def test_files_as_people_save_them(tmp_path, monkeypatch, name):
    monkeypatch.setattr(read, "MAX_ROW", 400)  # the buffer slides many times
    indented = json.dumps(CHAT, indent=2) * 50
    for text in (f"{LINE}\n" * 50, f"\ufeff{LINE}\r\n\r\n" * 50, json.dumps([CHAT] * 50, indent=2), indented):
        assert read_file(tmp_path / name, text) == [CHAT] * 50


def test_text_files_folders_and_globs(tmp_path):
    folder = tmp_path / "logs [1]"
    (folder / "more").mkdir(parents=True)
    (folder / "README.md").write_text("Not data")
    (folder / "._a.jsonl").write_text("Not data")
    prompts = read_file(folder / "more" / "b.txt", f"\ufeff{QUESTION}\r\n\r\n[007]\r\n")
    assert prompts == [{"messages": [USER]}, {"messages": [USER | {"content": "[007]"}]}]
    read_file(folder / "a.jsonl.gz", LINE)
    assert list(read_conversations(folder)) == [CHAT, *prompts]
    assert list(read_conversations(tmp_path / "*" / "*.gz")) == [CHAT]
    with pytest.raises(FileNotFoundError, match="hf:owner/name"):
        read_conversations("owner/name")


@pytest.mark.parametrize(
    "bad, cause, stops",
    [
        (LINE[:-1], "not JSON", True),
        (json.dumps({"prompt": "a" * 90000}), "a row has more than", True),
        (json.dumps({"turns": ["a"] * 9000}), "a row has more than", True),
        ('{"prompt": "a", "tools": ' + "[" * 100 + "]" * 100 + "}", "nested too deeply", True),
        ('{"prompt": ' + "[" * 700 + "]" * 700 + "}", "nested too deeply", True),
        ('{"prompt": ' + "[" * 3000 + "]" * 3000 + "}", "nested too deeply", True),
        ('{"prompt": "a", "tools": "' + "[" * 3000 + '"}', "nested too deeply", True),
        ('{"prompt": ' + "1" * 5000 + "}", "too many digits", True),
        ('{"query": "Hi"}', "keys ['query']", False),
        ('{"conversations": []}', "no conversation", False),
        ('{"messages": [{"role": "narrator", "content": "Hi"}]}', "unknown role 'narrator'", False),
        ('{"messages": [{"role": "user", "contents": "Hi"}]}', "has no text", False),
        ('{"messages": ["Hi"]}', "a message must be a JSON object", False),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "only text", False),
        ('{"messages": [{"role": "bot", "tool_calls": [{"name": "f", "arguments": "{"}]}]}', "arguments must", False),
        ('{"prompt": "\\ud83d"}', "Unicode", False),
        ('{"prompt": "spät"}'.encode("latin-1"), "save it as UTF-8", True),
        (json.dumps({"prompt": "a" * 420}), "a row has more than", False),
        (json.dumps({"prompt": "a" * 5000}), "a row has more than", False),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_is_named_with_its_line(tmp_path, monkeypatch, capsys, bad, cause, stops):
    monkeypatch.setattr(read, "MAX_ROW", 400)
    bad = (bad.encode() if isinstance(bad, str) else bad) + b"\n"
    data, named = f"{LINE}\r\n\r\n".encode() * 10 + bad, rf"a\.jsonl:21: .*{re.escape(cause)}"
    if not stops:
        assert read_file(tmp_path / "a.jsonl", data + LINE.encode()) == [CHAT] * 11
        assert re.search(f"1 refused .*{named}", capsys.readouterr().err)
        data += bad  # two in thirteen are over a tenth
    with pytest.raises(Refusal, match=named):
        read_file(tmp_path / "a.jsonl", data + LINE.encode())


def save_parquet(path, rows):
    pytest.importorskip("datasets").Dataset.from_list(rows).to_parquet(path)
    return list(read_conversations(path))


def asking(text, *before):
    return {"messages": [*before, {"role": "user", "content": text}]}


THINKS = {"messages": [USER, ASSISTANT | {"reasoning_content": "Hm."}]}
TOOL = {"name": "tides", "description": "High water"}
CALLS = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": {"name": "tides"}}]}
CALLS["tool_calls"][0]["function"]["arguments"] = {"at": "Leith"}


@pytest.mark.parametrize("container", ["json", "parquet"])
@pytest.mark.parametrize(
    "row, expected",
    [
        ({"instruction": "When?", "context": "In 1890."}, asking("In 1890.\n\nWhen?")),
        ({"question": "Which?", "passage": "P", "choices": ["x", "y"]}, asking("P\n\nWhich?\n\nx\ny")),
        ({"prompt": "Add", "input": "1 2"}, asking("Add\n\n1 2")),
        ({"instruction": "Add", "question": "1 and 2?"}, asking("Add\n\n1 and 2?")),
        ({"prompt": "Do: add 1 2", "instruction": "add", "input": "1 2"}, asking("Do: add 1 2")),
        ({"instruction": "Add", "input": float("nan")}, asking("Add")),
        ({"prompt": "Hi", "context": [5, 6], "options": {"top_k": 1}, "reasoning": "on"}, asking("Hi")),
        ({"system_prompt": "Be brief.", "question": "Hi"}, asking("Hi", SYSTEM)),
        (asking("Hi", SYSTEM) | {"system": "Be kind."}, asking("Hi", SYSTEM | {"content": "Be kind.\n\nBe brief."})),
        (CHAT | {"functions": [TOOL]}, CHAT | {"tools": [{"type": "function", "function": TOOL}]}),
        (CHAT | {"documents": [{"text": "D"}]}, CHAT | {"chat_template_kwargs": {"documents": [{"text": "D"}]}}),
        (CHAT | {"chat_template_kwargs": {"effort": "low"}}, CHAT | {"chat_template_kwargs": {"effort": "low"}}),
        ({"messages": [USER], "response": ANSWER}, CHAT),
        (
            {"messages": [USER], "response": {"choices": [{"message": ASSISTANT, "finish_reason": "length"}]}},
            CHAT | {"cut_short": [1]},
        ),
        ({"question": QUESTION, "reasoning": "Hm.", "answer": ANSWER}, THINKS),
        ({"messages": [USER, ASSISTANT | {"thinking": "Hm."}]}, THINKS),
        ({"messages": [USER, {"role": "bard", "refusal": ANSWER}]}, CHAT),
        (
            {"prompt": QUESTION, "completion": [{"role": "assistant", "content": [
                {"type": "thinking", "thinking": "Hm."}, {"type": "text", "value": ANSWER}]}]},
            THINKS,
        ),
        ({"messages": [CALLS | {"tool_calls": [{"name": "tides", "args": {"at": "Leith"}}]}]}, {"messages": [CALLS]}),
        (
            {"messages": [CALLS | {"tool_calls": [{"name": "tides", "arguments": json.dumps('{"at": "Leith"}')}]}]},
            {"messages": [CALLS]},
        ),
    ],
)  # fmt: skip
def test_every_part_of_a_prompt_or_an_answer_is_read(tmp_path, container, row, expected):
    if container == "json":
        assert read_file(tmp_path / "a.json", json.dumps(row)) == [expected]
    else:
        assert save_parquet(tmp_path / "a.parquet", [row]) == [expected]


def test_fields_that_are_not_read_are_named(tmp_path, capsys):
    read_file(tmp_path / "a.json", json.dumps({"messages": [USER | {"mood": "calm"}], "id": 1, "hint": "x", "z": ""}))
    assert "not read: ['hint', 'mood']" in capsys.readouterr().err


def test_parquets_nulls_are_not_data(tmp_path):
    other = json.loads(json.dumps(CALLS).replace('"at"', '"on"'))
    rows = [{"messages": [USER, CALLS]}, {"messages": [USER, other]}]
    assert save_parquet(tmp_path / "a.parquet", rows) == rows
    parts = [{"type": "text", "text": "What is this?"}, {"type": "image"}]
    with pytest.raises(Refusal, match="row 1: only text"):
        save_parquet(tmp_path / "a.parquet", [asking(parts)])


@pytest.mark.parametrize("pattern", ["", "**", "**/*.json*", "*"])
def test_a_runs_own_files_are_not_data(tmp_path, monkeypatch, pattern):
    monkeypatch.setenv("HOME", str(tmp_path))
    out = shutil.copytree(Path(__file__).parent / "stored/v1/run", tmp_path / "conversations/out")
    (out / "bench.json").write_text('{"results": []}')
    (out / "log.jsonl").write_text('{"step": 1}\n{"st')
    (out.parent / "log.jsonl").write_text(LINE, encoding="utf-8")  # the user's own
    assert list(read_conversations(f"~/conversations/{pattern}")) == [CHAT]
    (out / "mine.jsonl").write_text(LINE, encoding="utf-8")
    assert list(read_conversations(out / pattern)) == [CHAT]
    for name in ("out/conversations", "*/conversations", "out/conversations/*.jsonl"):
        assert len(list(read_conversations(f"~/conversations/{name}"))) == 14


def test_empty_and_cut_off_files(tmp_path):
    with pytest.raises(ValueError, match="no rows"):
        read_file(tmp_path / "a.jsonl", "\n")
    with pytest.raises(ValueError, match="cut short"):
        read_file(tmp_path / "a.json", f"[{LINE},\n")
    (tmp_path / "a.gz").write_bytes(gzip.compress(LINE.encode())[:-9])
    with pytest.raises(ValueError, match=r"a\.gz: broken gzip"):
        list(read_conversations(tmp_path / "a.gz"))


def test_parquet_and_the_hub(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    rows = [CHAT, {"messages": [USER, ASSISTANT | {"reasoning_content": "Hm."}]}]
    table = datasets.Dataset.from_list(rows)
    table.to_parquet(tmp_path / "a.parquet")
    assert list(read_conversations(tmp_path)) == rows
    hub = {("me/chats", None, "train"): table, ("me/chats", "en", "test"): table.select([0])}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset, split: hub[name, subset, split])
    assert list(read_conversations("hf:me/chats")) == rows
    assert list(read_conversations("hf:me/chats:test:en")) == [CHAT]


def test_a_limit_streams_the_first_rows_of_a_hub_set(monkeypatch, capsys):
    def load_dataset(name, subset, split, streaming):
        turns = [turn | {"toxic": False, "timestamp": datetime.datetime.now()} for turn in (USER, ASSISTANT)]
        yield from [{"conversation": turns, "language": "German"}] * 3
        raise ConnectionError("read too far")

    monkeypatch.setattr(pytest.importorskip("datasets"), "load_dataset", load_dataset)
    assert list(read.Source("hf:me/chats", 3).conversations()) == [CHAT] * 3
    assert "only its first 3 rows" in capsys.readouterr().err
    with pytest.raises(Refusal, match="read too far"):
        list(read.Source("hf:me/chats", 4))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(ValueError, match="pip install datasets"):
        list(read_conversations("hf:me/chats"))


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the public data files")
def test_public_files_read_as_they_are():
    for path in SHARED.glob("*.json*"):
        with path.open(encoding="utf-8") as file:
            rows = json.load(file) if path.suffix == ".json" else [json.loads(line) for line in file]
        for row, conversation in zip(rows, read_conversations(path), strict=True):
            texts = [row[key] for key in ("question", "answer", "prompt") if key in row] + row.get("turns", [])
            texts += [turn["value"] for turn in row.get("conversations", [])]
            assert [message["content"] for message in conversation["messages"]] == texts


REQUEST = {"model": "m", "messages": [USER], "tools": [{"type": "function", "function": TOOL}]}
REPLY = {"choices": [{"message": ASSISTANT, "finish_reason": "length"}]}
LOGGED = CHAT | {"tools": REQUEST["tools"], "cut_short": [1]}


@pytest.mark.parametrize(
    "fields, row, expected",
    [
        ("problem,solution", {"Problem": QUESTION, "solution": ANSWER, "answer": "7", "question": "x"}, CHAT),
        ("input, output", {"input": QUESTION, "output": ANSWER, "system": "Be brief."},
         {"messages": [SYSTEM, USER, ASSISTANT]}),
        ("problem", {"problem": QUESTION, "response": "not asked for"}, {"messages": [USER]}),
        ("q,a", {"q": '{"x":1}', "a": 0}, {"messages": [USER | {"content": '{"x":1}'}, ASSISTANT | {"content": "0"}]}),
        ("request.messages,response", {"request": REQUEST, "response": REPLY}, LOGGED),
        ("request,response", {"request": REQUEST, "response": REPLY}, LOGGED),
        ("request.messages,response", {"request": json.dumps(REQUEST), "response": json.dumps(REPLY)}, LOGGED),
        ("in.prompt,out.choices.0.text", {"in": {"prompt": QUESTION}, "out": {"choices": [{"text": ANSWER}]}}, CHAT),
        ("in.text,out.text", {"in.text": QUESTION, "out.text": ANSWER}, CHAT),
        ("dialogue", {"dialogue": CHAT["messages"]}, CHAT),
    ],
)  # fmt: skip
def test_fields_say_where_the_prompt_and_the_answer_are(tmp_path, fields, row, expected):
    (tmp_path / "a.json").write_text(json.dumps(row))
    assert list(read_conversations(tmp_path / "a.json", fields)) == [expected]


@pytest.mark.parametrize(
    "fields, complaint",
    [
        (None, "keys .'problem', 'solution'.*--fields="),
        ("porblem,solution", "no prompt under porblem"),
        ("problem,solutoin", "no row has an answer under solutoin.*'solution'"),
        ("problem,", "fields is"),
        ("a,b,c", "fields is"),
    ],
)
def test_wrong_fields_are_refused(tmp_path, fields, complaint):
    (tmp_path / "a.json").write_text(json.dumps({"problem": QUESTION, "solution": ANSWER}))
    with pytest.raises(Refusal, match=complaint):
        list(read_conversations(tmp_path / "a.json", fields))


@pytest.mark.parametrize("flag", [{"weight": 0}, {"loss": 0}, {"loss": False}, {"weight": 0.0}])
def test_a_flagged_answer_is_listed_by_its_place(tmp_path, flag):
    row = {"messages": [USER | flag, ASSISTANT | flag, USER, ASSISTANT | {"weight": 1}], "system_prompt": "Be brief."}
    expected = {"messages": [SYSTEM, USER, ASSISTANT, USER, ASSISTANT], "not_learnt": [2]}
    assert read_file(tmp_path / "a.json", json.dumps(row)) == [expected]


def test_prompts_to_ask_in_turn_are_told_from_a_request_with_two_user_messages(tmp_path):
    rows = read_file(tmp_path / "a.json", json.dumps([{"turns": [QUESTION] * 2}, {"messages": [USER] * 2}]))
    assert rows[0] == rows[1] and [isinstance(row, FollowUps) for row in rows] == [True, False]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.txt.gz"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_a_file_in_another_encoding_is_refused(tmp_path, name, encoding):
    text = '"Why?"\r\n' * 3000 + '"Café?"\r\n'
    line = "3001" if encoding == "cp1252" else r"\d+"
    with pytest.raises(Refusal, match=f":{line}: .*UTF-8"):
        read_file(tmp_path / name, text.encode(encoding))


@pytest.mark.parametrize(
    "name, is_test",
    [("test.txt", True), ("Valid/0.txt", True), ("gsm8k_test-001.txt", True), ("held-out.txt", True),
     ("latest.txt", False), ("train/test_cases.txt", False)],
)  # fmt: skip
def test_a_test_split_is_kept_from_training_unless_it_alone_is_named(tmp_path, name, is_test):
    folder = tmp_path / "eval"  # the name of the folder that holds them all marks none
    (folder / name).parent.mkdir(parents=True)
    (folder / name).write_text("Exam\n")
    (folder / "a.json").write_text(json.dumps([{"prompt": "Quiz", "split": "validation"}, {"prompt": "Lesson"}]))
    source = read.Source(folder, for_training=True)
    exam = [asking("Exam")]
    assert list(source.conversations()) == [asking("Lesson")] + exam * (not is_test)
    assert source.tests == exam * is_test + [asking("Quiz")]
    assert list(read.Source(folder / name, for_training=True).conversations()) == exam
    assert len(list(read_conversations(folder))) == 3

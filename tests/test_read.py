import gzip
import json
import re
import sys
from pathlib import Path

import pytest

from data import read, read_conversations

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
    for text in (f"{LINE}\n" * 50, f"\ufeff{LINE}\r\n\r\n" * 50, json.dumps([CHAT] * 50, indent=2)):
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
    "bad, cause",
    [
        (LINE[:-1], "not JSON"),
        ('{"query": "Hi"}', "keys ['query']"),
        ('{"messages": [{"role": "narrator", "content": "Hi"}]}', "unknown role 'narrator'"),
        ('{"messages": [{"role": "user", "contents": "Hi"}]}', "has no text"),
        ('{"messages": ["Hi"]}', "a message must be a JSON object"),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "only text"),
        ('{"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}]}', "arguments must"),
        ('{"prompt": "\\ud83d"}', "Unicode"),
        ('{"prompt": "spät"}'.encode("latin-1"), "UTF-8"),
        (json.dumps({"prompt": "a" * 420}), "a row has more than"),
        (json.dumps({"prompt": "a" * 9000}), "a row has more than"),
        (json.dumps({"turns": ["a"] * 9000}), "a row has more than"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_is_named_with_its_line(tmp_path, monkeypatch, bad, cause):
    monkeypatch.setattr(read, "MAX_ROW", 400)
    data = f"{LINE}\r\n\r\n".encode() * 10 + (bad.encode() if isinstance(bad, str) else bad) + f"\n{LINE}\n".encode()
    with pytest.raises(ValueError, match=rf"a\.jsonl:21: .*{re.escape(cause)}"):
        read_file(tmp_path / "a.jsonl", data)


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


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(ValueError, match="pip install datasets"):
        read_conversations("hf:me/chats")


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the public data files")
def test_public_files_read_as_they_are():
    for path in SHARED.glob("*.json*"):
        with path.open(encoding="utf-8") as file:
            rows = json.load(file) if path.suffix == ".json" else [json.loads(line) for line in file]
        for row, conversation in zip(rows, read_conversations(path), strict=True):
            texts = [row[key] for key in ("question", "answer", "prompt") if key in row] + row.get("turns", [])
            texts += [turn["value"] for turn in row.get("conversations", [])]
            assert [message["content"] for message in conversation["messages"]] == texts

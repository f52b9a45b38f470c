"""The target writes conversations: its own answers, each row once, whatever happens on the way."""

import json
import random
from importlib.metadata import distribution

import pytest
from tiny import greedy, save_target

from data.invent import fingerprint, invent
from data.read import read_conversations
from data.write import _Folder, _Local, needs_answers, write_conversations
from target import Target

SETTINGS = dict(
    data=None, count=6, regenerate=False, max_new_tokens=8, max_length=512, temperature=0.0, thinking=0.0,
    batch_size=4, seed=0,
)  # fmt: skip


@pytest.fixture
def target(tmp_path):
    return Target.from_pretrained(str(save_target(tmp_path / "target", max_position_embeddings=256)), device="cpu")


def write(target, folder, **changes):
    write_conversations(target, folder, **SETTINGS | changes)
    rows = [json.loads(line) for file in folder.glob("*.jsonl") for line in file.read_bytes().splitlines()]
    return sorted(rows, key=lambda row: row["id"])


def save(tmp_path, rows):
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(tmp_path / "data.jsonl")


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def answered(target, messages):
    prompt = target.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    tokens = [token for token in greedy(target, prompt, 8) if token not in target.stop_ids]
    return [*messages, assistant(target.tokenizer.decode(tokens))]


@pytest.mark.parametrize("regenerate", [False, True])
def test_answers_are_those_of_generate(target, tmp_path, capsys, regenerate):
    logged = [user("Hi"), assistant("old")]
    long = [user("x" * 300)]
    rows = [{"turns": ["One", "Two"]}, {"messages": logged}, {"messages": [*logged, user("And?")]}, {"messages": long}]
    data = save(tmp_path, [*rows, {"text": "Plain"}])
    written = write(target, tmp_path / "written", data=data, regenerate=regenerate, batch_size=2)

    start = answered(target, logged[:1]) if regenerate else logged
    two_turns = answered(target, [*answered(target, [user("One")]), user("Two")])
    expected = [two_turns, start, answered(target, [*start, user("And?")]), long, None]
    assert [row.get("messages") for row in written] == expected
    assert written[-1]["text"] == "Plain"
    assert "256 tokens of max_length: 1" in capsys.readouterr().err


def test_needs_answers_reads_to_the_end(tmp_path):
    assert not needs_answers(save(tmp_path, [{"prompt": "a", "completion": "b"}, {"text": "c"}]))
    assert needs_answers(save(tmp_path, [{"prompt": "a", "completion": "b"}, {"prompt": "c"}]))
    with pytest.raises(ValueError, match="data.jsonl:2"):
        needs_answers(save(tmp_path, [{"prompt": "a"}, {"unknown": "b"}]))


def test_a_restart_on_other_ranks_loses_and_repeats_nothing(target, tmp_path, monkeypatch):
    settings = dict(data=save(tmp_path, [{"prompt": f"Row {row}"} for row in range(9)]), temperature=1.0, thinking=0.5)
    whole = write(target, tmp_path / "whole", **settings)
    assert {row["thinking"] for row in whole} == {False, True}

    folder = tmp_path / "killed"
    for rank in (0, 2):
        write(target, folder, rank=rank, world_size=3, **settings)
    for file in folder.glob("*.jsonl"):
        file.write_bytes(file.read_bytes()[:-20])
    for rank in (1, 0):
        write_conversations(target, folder, rank=rank, world_size=2, **SETTINGS | settings)
    monkeypatch.delattr(_Local, "add")  # a finished folder needs no target
    assert write(target, folder, **settings) == whole
    assert len(list(read_conversations(folder))) == 9


def test_a_gibberish_target_invents_and_a_larger_count_extends(target, tmp_path):
    first = write(target, tmp_path / "written", count=3)
    rows = write(target, tmp_path / "written", count=6)
    assert rows[:3] == first and [row["id"] for row in rows] == list(range(6))
    assert len({row["messages"][0]["content"] for row in rows}) == 6
    assert all(row["messages"] == answered(target, row["messages"][:1]) for row in rows)


def test_a_base_model_writes_text(target, tmp_path):
    target.tokenizer.chat_template = None
    assert [sorted(row) for row in write(target, tmp_path / "written", count=2)] == [["category", "id", "text"]] * 2


def test_a_prompt_ends_cleanly_and_is_not_repeated(target):
    def prompt(seen):
        job = invent(target.tokenizer, random.Random(9), seen, 256)
        with pytest.raises(StopIteration) as end:
            request = next(job)
            while True:
                assert request.prompt.startswith("<|im_start|>user\n")
                request = job.send(assistant(" then what happens? And it runs on"))
        return end.value.value["messages"][0]["content"]

    first = prompt(set())
    assert first.endswith("happens?")
    assert prompt(set()) == first != prompt({fingerprint(first.upper())})


def test_prompts_are_shared_across_ranks_and_restarts(tmp_path):
    first, second = (_Folder(tmp_path, {"data": None}, rank, 2) for rank in range(2))
    first.append({"id": 0, "messages": [user("a")]})
    second.append({"id": 1, "messages": [user("b")]})
    assert second.prompts == _Folder(tmp_path, {"data": None}, 0, 1).prompts == {"a", "b"}


def test_a_folder_of_other_settings_is_neither_reused_nor_deleted(target, tmp_path):
    folder, data = tmp_path / "written", save(tmp_path, [{"prompt": "a"}])
    rows = write(target, folder, data=data)
    with pytest.raises(ValueError, match="max_new_tokens=8"):
        write(target, folder, data=data, max_new_tokens=9)
    with pytest.raises(ValueError, match="data="):
        write(target, folder, data=save(tmp_path, [{"prompt": "b"}]))
    with pytest.raises(ValueError, match="other settings"):
        write(target, tmp_path)
    assert write(target, folder, data=save(tmp_path, [{"prompt": "a"}])) == rows


@pytest.mark.parametrize(
    ("template", "thinking", "text", "reasoning", "content"),
    [
        ("qwen3", 1.0, "<think>\nHm\n</think>\n\nYes", "Hm", "Yes"),
        ("qwen3_6", 1.0, "Hm\n</think>\n\nYes", "Hm", "Yes"),
        ("qwen3_6", 1.0, "Hm, cut sh", "Hm, cut sh", ""),
        ("qwen3_6", 0.0, "The tag is </think>", None, "The tag is </think>"),
    ],
)
def test_thinking_is_stored_apart(target, tmp_path, monkeypatch, template, thinking, text, reasoning, content):
    target.tokenizer.chat_template = distribution("trl").locate_file(f"trl/chat_templates/{template}.jinja").read_text()
    monkeypatch.setattr(_Local, "_message", lambda *_: assistant(text))
    [row] = write(target, tmp_path / "written", data=save(tmp_path, [{"prompt": "Well?"}]), thinking=thinking)
    assert row["thinking"] == bool(thinking)
    assert (row["messages"][1].get("reasoning_content"), row["messages"][1]["content"]) == (reasoning, content)

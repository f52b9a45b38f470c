"""The target writes conversations: its own answers, each row once, whatever happens on the way."""

import errno
import json
import os
import random
import shutil
from importlib.metadata import distribution
from pathlib import Path

import pytest
from tiny import greedy, save_target

import data.write
from common.messages import Refusal
from data.invent import invent, is_capable
from data.jobs import Local
from data.openers import CATEGORIES, fill
from data.pack import Corpus, tokenize
from data.read import read_conversations
from data.write import needs_answers, write_conversations
from target import Target
from target.info import read_info
from target.kept import KeptStates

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
    assert "256 tokens of row_length: 1" in capsys.readouterr().err


def test_needs_answers_reads_to_the_end(tmp_path):
    assert not needs_answers(save(tmp_path, [{"prompt": "a", "completion": "b"}, {"text": "c"}]))
    assert needs_answers(save(tmp_path, [{"prompt": "a", "completion": "b"}, {"prompt": "c"}]))
    with pytest.raises(ValueError, match="data.jsonl:2"):
        needs_answers(save(tmp_path, [{"prompt": "a"}, {"unknown": "b"}]))


def test_a_restart_on_other_ranks_loses_and_repeats_nothing(target, tmp_path, monkeypatch):
    target.tokenizer.chat_template += "{{ '<think>' if enable_thinking }}"
    monkeypatch.setattr(data.write, "BATCHES_IN_A_GROUP", 1)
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
    monkeypatch.delattr(Local, "add")  # a finished folder needs no target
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
    keys = ["category", "cut_short", "id", "kept_tokens", "text"]
    assert [sorted(row) for row in write(target, tmp_path / "written", count=2)] == [keys] * 2


def test_topics_come_from_the_vocabulary_too_and_every_blank_is_filled():
    class Tokenizer:
        def get_vocab(self):
            return {"Ġlighthouse": 0, "▁Portugal": 1, "Ġthe": 2, "ational": 3}

    tokenizer, rng = Tokenizer(), random.Random(0)
    topics = {fill("{topic}", tokenizer, rng) for _ in range(200)}
    assert {"lighthouse", "Portugal"} < topics and not {"the", "ational"} & topics and len(topics) > 40
    for category in CATEGORIES.values():
        assert not any("{" in fill(opener, tokenizer, rng) for opener in category.openers)


def test_a_prompt_ends_cleanly(target):
    job = invent(target.tokenizer, random.Random(9), 256)
    with pytest.raises(StopIteration) as end:
        request = next(job)
        while True:
            assert request.prompt.startswith("<|im_start|>user\n")
            request = job.send(assistant(" then what happens? And it runs on"))
    assert end.value.value["messages"][0]["content"].endswith("happens?")


@pytest.mark.parametrize("invents", [False, True])
def test_the_tokens_do_not_depend_on_stops_or_ranks_even_in_bf16(tmp_path, monkeypatch, invents):
    def checksum(folder):
        tokenize(str(folder), target.tokenizer, target.stop_ids, folder / ".tokens", 512)
        return Corpus(folder / ".tokens").checksum

    monkeypatch.setattr(data.write, "BATCHES_IN_A_GROUP", 2)
    target = Target.from_pretrained(save_target(tmp_path / "target"), "cpu", "bfloat16")
    given = None if invents else save(tmp_path, [{"prompt": f"Row {row}" + "?" * 5 * row} for row in range(12)])
    settings = dict(data=given, count=12, max_new_tokens=48)
    write(target, tmp_path / "unbroken", **settings)
    file = shutil.copytree(tmp_path / "unbroken", tmp_path / "stopped") / "rank0.jsonl"
    file.write_bytes(b"".join(reversed(file.read_bytes().splitlines(keepends=True)[:3])))
    for rank in (1, 0):
        write(target, file.parent, rank=rank, world_size=2, **settings)
    assert checksum(file.parent) == checksum(tmp_path / "unbroken")


def test_thinking_changes_nothing_where_the_template_has_no_switch(target, tmp_path):
    rows = write(target, tmp_path / "without", count=4)
    assert write(target, tmp_path / "with", count=4, thinking=0.5) == rows
    assert write(target, tmp_path / "without", count=4, thinking=0.5) == rows


def test_a_given_answer_is_not_learnt_as_if_it_had_thought(target, tmp_path):
    target.tokenizer.chat_template = distribution("trl").locate_file("trl/chat_templates/qwen3_6.jinja").read_text()
    logs = [[user(f"Row {row}"), assistant("old"), user("And?")] for row in range(2)]
    write(target, tmp_path / "written", data=save(tmp_path, [{"messages": log} for log in logs]), thinking=1.0)
    served = {
        tuple(target.tokenizer.apply_chat_template(asked, add_generation_prompt=True, enable_thinking=on)["input_ids"])
        for log in logs
        for asked, on in [(log[:1], False), (log, True)]
    }
    documents = documents_of(target, tmp_path / "written", tmp_path / "tokens")
    assert {tuple(ids[: mask.index(True)]) for ids, mask in documents} == served


def test_a_row_that_was_added_by_hand_is_not_taken_for_damage(target, tmp_path):
    write(target, tmp_path / "written", count=2)
    file = tmp_path / "written" / "rank0.jsonl"
    edited = file.read_bytes() + b'{"prompt": "Mine", "completion": "Yes"}\n'
    file.write_bytes(edited)
    with pytest.raises(Refusal, match="rank0.jsonl:3 is a row that no run wrote"):
        write(target, tmp_path / "written", count=2)
    assert file.read_bytes() == edited and len(list(read_conversations(file.parent))) == 3


def test_a_folder_of_other_settings_is_neither_reused_nor_deleted(target, tmp_path):
    folder, data = tmp_path / "written", save(tmp_path, [{"prompt": "a"}])
    rows = write(target, folder, data=data)
    with pytest.raises(ValueError, match="max_new_tokens=8"):
        write(target, folder, data=data, max_new_tokens=9)
    with pytest.raises(ValueError, match="row_length=256"):
        write(target, folder, data=data, max_length=200)
    with pytest.raises(ValueError, match="data="):
        write(target, folder, data=save(tmp_path, [{"prompt": "b"}]))
    with pytest.raises(ValueError, match="no run wrote"):
        write(target, tmp_path)
    assert write(target, folder, data=save(tmp_path, [{"prompt": "a"}])) == rows


@pytest.mark.parametrize(
    ("template", "thinking", "text", "reasoning", "content"),
    [
        ("qwen3", 1.0, "<think>\nHm\n</think>\n\nYes", "Hm", "Yes"),
        ("qwen3_6", 1.0, "Hm\n</think>\n\nYes", "Hm", "Yes"),
        ("qwen3_6", 1.0, "Hm, cut sh", "Hm, cut sh", ""),
        ("qwen3_6", 1.0, "Hm</think>Yes", None, "Hm</think>Yes"),
        ("qwen3_6", 0.0, "The tag is </think>", None, "The tag is </think>"),
    ],
)
def test_thinking_is_stored_apart(target, tmp_path, monkeypatch, template, thinking, text, reasoning, content):
    target.tokenizer.chat_template = distribution("trl").locate_file(f"trl/chat_templates/{template}.jinja").read_text()
    monkeypatch.setattr(Local, "_message", lambda *_: assistant(text))
    [row] = write(target, tmp_path / "written", data=save(tmp_path, [{"prompt": "Well?"}]), thinking=thinking)
    assert row["thinking"] == bool(thinking)
    assert (row["messages"][1].get("reasoning_content"), row["messages"][1]["content"]) == (reasoning, content)


def prompts(count):
    return [{"prompt": f"Row {row}"} for row in range(count)]


def test_answers_that_hit_the_limit_are_those_that_generate_does_not_end(target, tmp_path):
    def tokens(row):
        asked = target.tokenizer.apply_chat_template([user(row["prompt"])], add_generation_prompt=True)
        return greedy(target, asked["input_ids"], 8)

    answers = [tokens(row) for row in prompts(6)]
    target.stop_ids = [*target.stop_ids, max(set(answers[0]), key=lambda token: sum(token not in a for a in answers))]
    expected = [not set(answer) & set(target.stop_ids) for answer in answers]
    rows = write(target, tmp_path / "written", data=save(tmp_path, prompts(6)))
    assert ["cut_short" in row for row in rows] == expected and 0 < sum(expected) < 6
    tokenize(str(tmp_path / "written"), target.tokenizer, target.stop_ids, tmp_path / "tokens", 256)
    assert f"; {sum(expected)} answers hit the length limit" in Corpus(tmp_path / "tokens").report


@pytest.mark.parametrize("odd", [{"messages": [assistant("So."), user("Hi")]}, {"prompt": "<picture>"}])
def test_a_row_that_the_target_cannot_take_is_skipped_and_named(target, tmp_path, capsys, odd):
    strict = "{{ raise_exception('No') if messages[0].role != 'user' }}"
    target.tokenizer.chat_template = strict + target.tokenizer.chat_template
    target.tokenizer.add_tokens(["<picture>"] if "prompt" in odd else [])
    with pytest.raises(Refusal, match="over a tenth.*data.jsonl:2"):
        write(target, tmp_path / "written", data=save(tmp_path, [*prompts(1), odd]))
    assert not (tmp_path / "written").exists()
    rows = write(target, tmp_path / "written", data=save(tmp_path, [*prompts(9), odd, *prompts(5)]), limit=11)
    assert [row["id"] for row in rows] == [*range(9), 10]
    assert "data.jsonl:10: " in capsys.readouterr().err


def test_damaged_rows_are_written_again_and_the_run_resumes(target, tmp_path):
    def prepare(resumes=None):
        rows = write(target, folder, data=save(tmp_path, prompts(6)))
        tokenize(str(folder), target.tokenizer, target.stop_ids, tmp_path / "tokens", 256, resumes=resumes)
        return rows, Corpus(tmp_path / "tokens").checksum

    folder = tmp_path / "written"
    before, whole = prepare(), (folder / "rank0.jsonl").read_bytes()
    for damaged in (whole[:100] + bytes(200) + whole[300:], bytes(len(whole))):
        (folder / "rank0.jsonl").write_bytes(damaged)
        assert prepare(before[1]) == before
    (folder / ".settings").write_bytes(bytes(50))
    assert prepare(before[1]) == before


def test_a_full_disk_loses_nothing(target, tmp_path, monkeypatch):
    def full(descriptor):
        if os.fstat(descriptor).st_size > 500:
            os.ftruncate(descriptor, 500)
            raise OSError(errno.ENOSPC, "No space left on device")

    data = save(tmp_path, prompts(6))
    with monkeypatch.context() as patch, pytest.raises(Refusal, match="No space left"):
        patch.setattr(os, "fsync", full)
        write(target, tmp_path / "written", data=data)
    assert write(target, tmp_path / "written", data=data) == write(target, tmp_path / "whole", data=data)


def test_a_target_is_known_by_what_it_is(target, tmp_path):
    rows = write(target, tmp_path / "written", count=2)
    moved = Target.from_pretrained(shutil.move(tmp_path / "target", tmp_path / "moved"), "cpu")
    assert write(moved, tmp_path / "written", count=2) == rows
    other = save_target(tmp_path / "target", max_position_embeddings=256, initializer_range=0.1)
    with pytest.raises(Refusal, match="another target"):
        write(Target.from_pretrained(other, "cpu"), tmp_path / "written", count=2)


def test_the_first_releases_folder_is_taken_up_after_a_move(tmp_path):
    stored = shutil.copytree(Path(__file__).parent / "stored/v1", tmp_path / "v1")
    target, folder = Target.from_pretrained(stored / "target", "cpu"), stored / "run/conversations"
    rows, before = json.loads((stored / "prompts.json").read_text()), (folder / "rank0.jsonl").read_bytes()
    write(target, folder, data=save(tmp_path, rows), max_new_tokens=12, max_length=96, thinking=0.5)
    with pytest.raises(Refusal, match="data=.*To train on it as it is"):
        write(target, folder, data=save(tmp_path, rows[1:]), max_new_tokens=12, max_length=96)
    assert (folder / "rank0.jsonl").read_bytes() == before


@pytest.mark.parametrize("layers, width, capable", [(30, 576, False), (32, 960, False), (24, 2048, True)])
def test_which_targets_are_capable(tmp_path, layers, width, capable):
    info = read_info(save_target(tmp_path))
    info.config.num_hidden_layers, info.config.hidden_size = layers, width  # SmolLM2's three sizes
    assert is_capable(info) == capable


def test_a_gibberish_target_finishes_from_an_open_turn_too(target, tmp_path, monkeypatch):
    monkeypatch.setattr(data.write, "is_capable", lambda _: True)
    for row in write(target, tmp_path / "written", count=2, max_length=120):
        assert row["messages"] == answered(target, row["messages"][:-1])


def documents_of(target, folder, tokens):
    tokenize(str(folder), target.tokenizer, target.stop_ids, tokens, 256)
    corpus = Corpus(tokens)
    rows = corpus.held_out(99) + corpus.trained_on(99)
    return [(row.input_ids[0].tolist(), row.loss_mask[0].tolist()) for row in rows]


@pytest.mark.parametrize("template", ["smollm2", "qwen3_6", None])
def test_a_document_is_the_tokens_that_were_served_and_finds_its_states(target, tmp_path, template):
    """A random target writes stray bytes, which no text gives back."""
    file = distribution("trl").locate_file(f"trl/chat_templates/{template}.jinja")
    target.tokenizer.chat_template = template and file.read_text("utf-8")
    target.kept = KeptStates(tmp_path / "states", target, [0], 1.0)
    data = save(tmp_path, [{"turns": [f"Row {row}", "And?"]} for row in range(4)]) if template else None
    write(target, tmp_path / "written", data=data, thinking=0.5)
    for ids, mask in documents_of(target, tmp_path / "written", tmp_path / "tokens"):
        assert target.kept.get(ids) is not None
        if template:
            start = len(mask) - mask[::-1].index(False)
            assert ids[start:] == greedy(target, ids[:start], 8)
    assert not any("kept_tokens" in row for row in read_conversations(tmp_path / "written"))


@pytest.mark.parametrize("change", ["answer", "prompt", "tokens", "template", "vocabulary"])
def test_kept_tokens_give_way_to_the_text_when_anything_changes(target, tmp_path, capsys, change):
    rows = write(target, tmp_path / "written", data=save(tmp_path, prompts(4)))
    for row in rows:
        if change in ("prompt", "answer"):
            row["messages"][change == "answer"]["content"] += " edited"
        elif change == "tokens":
            row["kept_tokens"]["answers"][0]["answer"][0] = "damaged"
    if change == "template":
        target.tokenizer.chat_template = "New " + target.tokenizer.chat_template
    elif change == "vocabulary":
        target.tokenizer.add_tokens(["never used"])
    with_tokens = documents_of(target, save(tmp_path, rows), tmp_path / "a")
    assert "4 rows are learnt from their text" in capsys.readouterr().err
    text_alone = [{key: row[key] for key in row if key != "kept_tokens"} for row in rows]
    assert with_tokens == documents_of(target, save(tmp_path, text_alone), tmp_path / "b")


def test_written_rows_keep_their_tokens_when_they_are_data_for_more_writing(target, tmp_path):
    first = write(target, tmp_path / "first", data=save(tmp_path, prompts(2)))
    second = write(target, tmp_path / "second", data=save(tmp_path, [*first, {"prompt": "New"}]))
    assert second[:2] == first


def test_regenerate_leaves_a_flagged_answer_as_context(target, tmp_path):
    messages = [user("Hi"), assistant("old") | {"weight": 0}, user("And?"), assistant("old")]
    [row] = write(target, tmp_path / "written", data=save(tmp_path, [{"messages": messages}]), regenerate=True)
    assert row["messages"] == answered(target, [user("Hi"), assistant("old"), user("And?")])
    assert row["not_learnt"] == [1]


def test_rows_take_turns_at_a_list_of_temperatures(target, tmp_path):
    data = save(tmp_path, prompts(4))
    cold, warm = (write(target, tmp_path / f"at{each}", data=data, temperature=each) for each in (0.0, 2.0))
    assert write(target, tmp_path / "both", data=data, temperature=[0.0, 2.0]) == [cold[0], warm[1], cold[2], warm[3]]
    assert cold[1] != warm[1]


def test_a_sampled_answer_keeps_to_the_checkpoints_top_k(target, tmp_path):
    target.generation_config.top_k = 1
    for row in write(target, tmp_path / "written", data=save(tmp_path, prompts(2)), temperature=2.0):
        assert row["messages"] == answered(target, row["messages"][:1])

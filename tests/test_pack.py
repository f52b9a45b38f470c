import errno
import json
import os
import random
import re

import pytest
import torch
from test_render import build, chat

from common.messages import Refusal
from data import pack
from data.pack import Corpus, show_masks, tokenize
from data.render import encode_prompt
from data.write import write_filler

TEMPLATE = (
    "{% for message in messages %}{{ raise_exception('No!') if message.role == 'tool' }}"
    "{{ message.role[0] }}:{{ message.content }}<|im_end|>{% endfor %}{{ 'a:' if add_generation_prompt }}"
)


@pytest.fixture
def tokenizer():
    """Digits take one token each, so chat("12", "345") has 2+2+1+2 prompt tokens and 3+1 in the loss mask."""
    tokenizer, _ = build("smollm2", template=False)
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def corpus_of(folder, tokenizer, chats, row_length=128, name="chats.jsonl", **options):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    tokenize(str(folder / name), tokenizer, [0], folder / "corpus", row_length, **options)
    return Corpus(folder / "corpus")


def numbered(count, digit="7"):
    lengths = random.Random(0)
    return [chat(str(number), digit * lengths.randint(1, 90)) for number in range(count)]


def documents(rows, tokenizer):
    """Each document as (the text outside the loss mask, the text inside)."""
    for row in rows:
        sizes = row.lengths.tolist()
        for ids, mask in zip(row.input_ids[0].split(sizes), row.loss_mask[0].split(sizes), strict=True):
            yield tokenizer.decode(ids[~mask]), tokenizer.decode(ids[mask])


def test_an_epoch_holds_every_training_document_once_in_full_rows(tmp_path, tokenizer):
    chats = numbered(1000)
    corpus = corpus_of(tmp_path, tokenizer, chats)
    rows, held_out = corpus.rows(0, 0), corpus.held_out(1000)
    expected = [(f"u:{user['content']}<|im_end|>a:", f"{answer['content']}<|im_end|>") for user, answer in chats]
    assert sorted(documents([*rows, *held_out], tokenizer)) == sorted(expected)
    assert 10 <= len(held_out) <= 35 and {len(row.lengths) for row in held_out} == {1}
    assert [tensor.dtype for tensor in rows[0]] == [torch.long, torch.bool, torch.long]
    sizes = [row.input_ids.shape[1] for row in rows]
    assert max(sizes) <= 128 and sum(sizes) > 0.94 * 128 * len(rows)

    def order(seed, epoch):
        return list(documents(Corpus(tmp_path / "corpus").rows(seed, epoch)[:5], tokenizer))

    assert order(0, 0) == list(documents([rows[index] for index in range(5)], tokenizer))
    assert order(0, 1) != order(0, 0) != order(1, 0) != order(0, 1)


def test_the_split_ignores_answers_order_duplicates_and_new_data(tmp_path, tokenizer):
    def prompts(rows):
        return {prompt for prompt, _ in documents(rows, tokenizer)}

    before = prompts(corpus_of(tmp_path / "a", tokenizer, numbered(500)).held_out(500))
    corpus = corpus_of(tmp_path / "b", tokenizer, numbered(700, "8")[::-1] + numbered(500, "9"))
    after = prompts(corpus.held_out(1200))
    assert before == {prompt for prompt in after if int(re.search(r"\d+", prompt)[0]) < 500}
    assert not after & prompts(corpus.rows(0, 0))


@pytest.mark.parametrize("count", [2, 8])
def test_a_small_file_has_both_parts(tmp_path, tokenizer, count):
    corpus = corpus_of(tmp_path, tokenizer, numbered(count))
    assert len(corpus.held_out(9)) == 1 and sum(len(row.lengths) for row in corpus.rows(0, 0)) == count - 1


def test_losses_are_counted(tmp_path, tokenizer):
    refused = chat("4", "4", {"role": "tool", "content": "4"}, "4")
    chats = [chat("1", "1" * 9), chat("2", "2" * 25), chat("3" * 30, "3" * 10), refused, *[chat("5")] * 6]
    corpus = corpus_of(tmp_path, tokenizer, chats, row_length=20)
    report = corpus.report
    assert f"1 cut and 1 dropped at row_length=20, {(10 + 14) / (10 + 26 + 10):.1%} of assistant tokens" in report
    assert re.search(r"6 have no answer; 1 refused \(first at .*chats.jsonl:4: .*No!", report)
    answers = {answer for _, answer in documents([*corpus.rows(0, 0), *corpus.held_out(1)], tokenizer)}
    assert answers == {"1" * 9 + "<|im_end|>", "2" * 14}


@pytest.mark.parametrize(
    "chats, cause",
    [([chat("1"), chat("2")], "have no answer"), ([chat("1" * 200, "1")], "raise row_length"), (numbered(1), "held")],
)
def test_too_little_data_is_refused(tmp_path, tokenizer, chats, cause):
    with pytest.raises(ValueError, match=cause):
        corpus_of(tmp_path, tokenizer, chats)
    assert not (tmp_path / "corpus").exists()


def test_the_files_are_rebuilt_just_when_something_changed(tmp_path, tokenizer, monkeypatch):
    write, writes = pack._write, []
    monkeypatch.setattr(pack, "_write", lambda *arguments: writes.append(1) or write(*arguments))

    def rebuilt(*arguments, **options):
        writes.clear()
        corpus_of(tmp_path, tokenizer, *arguments, **options)
        return bool(writes)

    first = corpus_of(tmp_path, tokenizer, numbered(8)).checksum
    tokenizer(["1", "22"], truncation=True, max_length=1)
    assert not rebuilt(numbered(8), name="moved.jsonl")
    assert rebuilt(numbered(8, "8")) and Corpus(tmp_path / "corpus").checksum != first
    assert rebuilt(numbered(8)) and Corpus(tmp_path / "corpus").checksum == first
    tokenizer.chat_template = "!" + TEMPLATE
    assert rebuilt(numbered(8))
    tokenizer.add_tokens(["77"])
    assert rebuilt(numbered(8))
    (tmp_path / "corpus" / "tokens.bin").write_bytes(b"")
    assert rebuilt(numbered(8))
    monkeypatch.setattr(pack, "VERSION", 2)
    with pytest.raises(ValueError, match="format 2"):
        Corpus(tmp_path / "corpus")
    assert rebuilt(numbered(8))
    assert rebuilt(numbered(8), row_length=64)


def test_a_failed_rebuild_leaves_the_old_corpus(tmp_path, tokenizer):
    before = list(documents(corpus_of(tmp_path, tokenizer, numbered(8)).rows(0, 0), tokenizer))
    with pytest.raises(ValueError, match="held out"):
        corpus_of(tmp_path, tokenizer, numbered(1))
    assert list(documents(Corpus(tmp_path / "corpus").rows(0, 0), tokenizer)) == before


def test_show_masks_colours_the_answers(tmp_path, tokenizer, capsys):
    show_masks(corpus_of(tmp_path, tokenizer, numbered(8)), tokenizer, count=2)
    assert len(re.findall(r"a:\x1b\[30;42m7+<\|im_end\|>\x1b\[0m\n", capsys.readouterr().out)) == 2


def contents(folder):
    return {file: file.read_bytes() for file in folder.iterdir()}


def test_show_masks_escapes_control_bytes(tmp_path, tokenizer, capsys):
    show_masks(corpus_of(tmp_path, tokenizer, numbered(8, "\x1b]0;\x07\x9b\r")), tokenizer, count=1)
    shown = capsys.readouterr().out.replace("\x1b[30;42m", "").replace("\x1b[0m", "")
    assert r"\x1b]0;\x07\x9b\r" in shown and shown.replace("\n", "").isprintable()


def test_a_token_past_the_embedding_skips_its_row(tmp_path, tokenizer):
    size, _ = len(tokenizer), tokenizer.add_tokens(["<picture>"])
    corpus = corpus_of(tmp_path, tokenizer, [*numbered(9), chat("<picture>", "1")], vocab_size=size)
    assert re.search(r"1 refused \(first at .*chats.jsonl:10: .*no embedding", corpus.report)
    assert max(row.input_ids.max() for row in [*corpus.rows(0, 0), *corpus.held_out(9)]) < size
    with pytest.raises(Refusal, match="over a tenth"):
        corpus_of(tmp_path, tokenizer, [*numbered(8), chat("<picture>", "1")], vocab_size=size)


def test_the_report_counts_cut_answers_and_ignored_tools(tmp_path, tokenizer, capsys):
    rows = [{"prompt": str(n), "completion": "7", "finish_reason": "length" if n < 3 else "stop"} for n in range(9)]
    rows[4]["tools"] = [{"name": "tides"}]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    tokenize(str(tmp_path / "a.json"), tokenizer, [0], tmp_path / "corpus", 64, limit=6)
    report = Corpus(tmp_path / "corpus").report
    assert re.search("^6 conversations.*; 3 answers hit the length limit.*; 1 have a system prompt, tools", report)
    assert "only its first 6 rows" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["tokens.bin", "documents.bin", "meta.json"])
@pytest.mark.parametrize("damage", [lambda old: bytes(len(old)), lambda old: old[:-9] + b"\xff" + old[-8:]])
def test_damage_at_full_size_is_noticed_and_mended(tmp_path, tokenizer, name, damage):
    checksum, folder = corpus_of(tmp_path, tokenizer, numbered(8)).checksum, tmp_path / "corpus"
    whole = contents(folder)
    (folder / name).write_bytes(damage(whole[folder / name]))
    with pytest.raises(Refusal, match="no whole corpus"):
        Corpus(folder)
    corpus_of(tmp_path, tokenizer, numbered(8), resumes=checksum)
    assert contents(folder) == whole


def test_a_resumed_run_takes_no_other_data(tmp_path, tokenizer):
    checksum = corpus_of(tmp_path, tokenizer, numbered(8)).checksum
    before = contents(tmp_path / "corpus")
    for other in (numbered(8, "8"), numbered(9), numbered(1)):
        with pytest.raises(Refusal, match="the data has changed"):
            corpus_of(tmp_path, tokenizer, other, resumes=checksum)
        assert contents(tmp_path / "corpus") == before
    assert corpus_of(tmp_path, tokenizer, [*numbered(8), chat("?")], resumes=checksum).checksum == checksum


def test_a_full_disk_loses_nothing(tmp_path, tokenizer, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    corpus_of(tmp_path, tokenizer, numbered(8))
    before = contents(tmp_path / "corpus")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(Refusal, match="No space left.*out_dir"):
        corpus_of(tmp_path, tokenizer, numbered(9))
    assert contents(tmp_path / "corpus") == before


def test_filler_fills_a_row_in_a_folder_under_home(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    tokenize(write_filler("~/trial", 300), tokenizer, [0], "~/trial/tokens", 300)
    assert Corpus("~/trial/tokens").rows(0, 0)[0].input_ids.shape == (1, 300)
    assert 2e6 < os.path.getsize(write_filler(tmp_path, 10**6)) / 2 < 4e6


def test_an_earlier_releases_tokens_resume_and_a_new_run_makes_its_own(tmp_path, tokenizer, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(pack, "RENDERING", 2)
        earlier.setattr(pack, "chat_keys", lambda rows: range(len(rows)))
        checksum = corpus_of(tmp_path, tokenizer, numbered(8)).checksum
    assert corpus_of(tmp_path, tokenizer, numbered(8), resumes=checksum).checksum == checksum
    with pytest.raises(Refusal, match="the data has changed"):
        corpus_of(tmp_path, tokenizer, numbered(8)[1:], resumes=checksum)
    assert corpus_of(tmp_path, tokenizer, numbered(8)).checksum != checksum


def test_another_programs_files_are_not_replaced(tmp_path, tokenizer):
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus" / "meta.json").write_text("mine")
    with pytest.raises(Refusal, match="no corpus of ours"):
        corpus_of(tmp_path, tokenizer, numbered(8))
    assert list(contents(tmp_path / "corpus").values()) == [b"mine"]


def request(number, turn):
    """A chat's messages up to the answer of this turn."""
    return chat(*(text for each in range(turn) for text in (f"#{number}# {each}?", f"{each}")))


LOGS = {
    "growing": request,
    "last two turns": lambda *place: request(*place)[-4:],
    "one system prompt": lambda *place: [{"role": "system", "content": "Be brief."}, *request(*place)],
    "a clock in the system prompt": lambda *place: [{"role": "system", "content": str(place)}, *request(*place)],
    "one greeting": lambda *place: chat("Hi", "Hello") + request(*place),
    "one follow-up": lambda *place: request(*place) + chat("More", "No"),
    "templated": lambda *place: chat(
        "".join(f"{each['role'][0]}:{each['content']}<|im_end|>" for each in request(*place)[:-1]) + "a:", "0"
    ),
}


@pytest.mark.parametrize("log", LOGS)
def test_all_rows_of_a_chat_lie_on_one_side(tmp_path, tokenizer, log):
    def chats_in(rows):
        return {number for prompt, _ in documents(rows, tokenizer) for number in re.findall(r"#(\d+)#", prompt)}

    corpus = corpus_of(tmp_path, tokenizer, [LOGS[log](number, turn) for turn in range(1, 6) for number in range(40)])
    held_out, trained_on = chats_in(corpus.held_out(200)), chats_in(corpus.rows(0, 0))
    assert not held_out & trained_on and len(held_out) == 4 and len(trained_on) == 36


def test_rows_that_differ_in_their_system_prompt_alone_are_different_chats(tmp_path, tokenizer):
    chats = [[{"role": "system", "content": str(number)}, *chat("Sum up", "1")] for number in range(8)]
    assert len(corpus_of(tmp_path, tokenizer, chats).held_out(8)) == 1


SENTENCE = "Porque es importante."
OPENED = f"Bien: {SENTENCE}"


@pytest.mark.parametrize(
    "answer, finish_reason, learnt",
    [
        (OPENED + f" {SENTENCE}" * 5, "stop", OPENED),
        ("So: " + "on and " * 20 + "on", "length", "So: on and"),
        ("Why:\n" + "".join(f"{n}. {SENTENCE}\n" for n in range(1, 12)) + "12", "length", f"Why:\n1. {SENTENCE}"),
        ("A song.\n" + "The wind is up, the sail is set, and off we go.\n" * 2, "stop", None),
        ("| name | age |\n" + "| Tbd. | n/a |\n" * 9, "stop", None),
        ("".join(f"| {n} | {n * n} |\n" for n in range(20)), "length", None),
        ("grid = [\n" + "    [0, 0, 0, 0],\n" * 9 + "]", "stop", None),
        ("turtle.forward(10)\nturtle.left(90)\n" * 4, "stop", None),
    ],
)
def test_a_loop_is_learnt_once_and_real_repetition_whole(tmp_path, tokenizer, answer, finish_reason, learnt):
    rows = [{"prompt": prompt, "completion": answer, "finish_reason": finish_reason} for prompt in "12"]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    tokenize(str(tmp_path / "a.json"), tokenizer, [0], tmp_path / "corpus", 512)
    corpus = Corpus(tmp_path / "corpus")
    [(_, in_the_loss)] = documents(corpus.held_out(1), tokenizer)
    assert in_the_loss.removesuffix("<|im_end|>") == (learnt or answer)
    assert ("2 answers loop" in corpus.report) == bool(learnt)


def test_the_tokens_do_not_depend_on_the_day(tmp_path, tokenizer):
    tokenizer.chat_template = "{{ strftime_now('%Y-%m-%d') }}" + TEMPLATE
    [(prompt, _)] = documents(corpus_of(tmp_path, tokenizer, numbered(2)).held_out(1), tokenizer)
    assert prompt.startswith("2026-01-15")
    live = tokenizer.apply_chat_template(chat("Hi"), add_generation_prompt=True)["input_ids"]
    assert encode_prompt(tokenizer, chat("Hi")) == live

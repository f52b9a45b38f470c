import errno
import hashlib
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


def test_the_first_releases_tokens_resume_though_more_is_read_today(tmp_path, tokenizer, capsys):
    """That release left out the context, knew one stop token, and recorded this hash."""
    chats, folder = numbered(8), tmp_path / "corpus"
    checksum = corpus_of(tmp_path, tokenizer, chats).checksum
    recorded = json.dumps([pack._describe(tokenizer), [0], 128]) + "".join(json.dumps({"messages": m}) for m in chats)
    meta = json.loads((folder / "meta.json").read_text()) | {"source": hashlib.sha256(recorded.encode()).hexdigest()}
    del meta["rendering"]
    (folder / "meta.json").write_text(json.dumps(meta))

    def prepare(chats, resumes):
        rows = [{"instruction": ask["content"], "context": "More", "response": got["content"]} for ask, got in chats]
        (tmp_path / "a.json").write_text(json.dumps(rows))
        tokenize(str(tmp_path / "a.json"), tokenizer, [2, 0], folder, 128, resumes=resumes)
        return Corpus(folder).checksum

    assert prepare(chats, checksum) == checksum and "earlier release" in capsys.readouterr().err
    with pytest.raises(Refusal, match="the data has changed"):
        prepare([*chats[:7], chat("7", "other")], checksum)
    assert prepare(chats, None) != checksum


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


def test_the_last_releases_tokens_resume_and_a_new_run_makes_its_own(tmp_path, tokenizer):
    """That release learnt flagged answers, had a stop token more, and recorded this hash."""
    chats, folder = [chat(str(number), "1", "2", "3") for number in range(8)], tmp_path / "corpus"
    checksum = corpus_of(tmp_path, tokenizer, chats).checksum
    rules = json.dumps([pack._describe(tokenizer), [0, 2], 128, 2**31]).encode()
    rows = b"".join(hashlib.sha256(json.dumps({"messages": messages}).encode()).digest() for messages in chats)
    meta = json.loads((folder / "meta.json").read_text()) | {"source": hashlib.sha256(rules + rows).hexdigest()}
    del meta["rendering"]
    (folder / "meta.json").write_text(json.dumps(meta))

    for messages in chats:
        messages[1]["weight"] = 0
    assert corpus_of(tmp_path, tokenizer, chats, resumes=checksum).checksum == checksum
    with pytest.raises(Refusal, match="the data has changed"):
        corpus_of(tmp_path, tokenizer, chats[1:], resumes=checksum)
    assert {learnt for _, learnt in documents(corpus_of(tmp_path, tokenizer, chats).rows(0, 0), tokenizer)} == {
        "3<|im_end|>"
    }

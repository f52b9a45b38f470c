"""Streamed text and stop strings, against the tokenizer's own `decode`."""

import random
from types import SimpleNamespace

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models
from transformers.convert_slow_tokenizer import bytes_to_unicode

from target import stream_text
from target.text import StopStrings

CHARACTERS = "a b\né€潮😀\ufffd▁"
FALLBACK = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
DECODERS = {
    "byte-level": decoders.ByteLevel(),
    "byte fallback": decoders.Sequence(FALLBACK),  # Gemma's
    "byte fallback, stripped": decoders.Sequence([*FALLBACK, decoders.Strip(" ", 1)]),  # Llama 2's
    "metaspace": decoders.Metaspace(),
    "wordpiece": decoders.WordPiece(),
    "suffix": decoders.BPEDecoder(),
}
WORDS = ["▁", "▁▁", "▁tide", "table", "##s", "end</w>", "é", "\ufffd", "▁\ufffd\ufffd"]


def target_with(kind):
    """A byte-level vocabulary has tokens that begin and end inside characters."""
    if kind == "byte-level":
        letters = "".join(bytes_to_unicode()[byte] for byte in (CHARACTERS * 2).encode())
        names = [*bytes_to_unicode().values(), *(letters[i : i + n] for i in range(len(letters)) for n in (2, 3, 5))]
    else:
        names = [*(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]
    backend = Tokenizer(models.BPE({name: i for i, name in enumerate(dict.fromkeys(names))}, []))
    backend.decoder = DECODERS[kind]
    backend.add_special_tokens(["<｜end▁of text｜>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, clean_up_tokenization_spaces=False)
    return SimpleNamespace(name=kind, tokenizer=tokenizer, stop_ids=[])


def spell(target, data):
    """A token for each byte."""
    names = [bytes_to_unicode()[byte] if target.name == "byte-level" else f"<0x{byte:02X}>" for byte in data]
    return target.tokenizer.convert_tokens_to_ids(names)


def random_text(target, rng):
    """Whole characters, cut ones, stray bytes, any token, and ids that the tokenizer lacks."""
    ids = []
    for _ in range(12):
        word = rng.randrange(256, len(target.tokenizer))
        character = rng.choice(CHARACTERS).encode()
        broken = rng.choice([character[:-1], character[1:], bytes([rng.randrange(128, 256)]), b"\xed\xa0\x80"])
        fence = [] if target.name == "byte-level" else [word]  # or `decode` would replace the bytes' neighbours too
        choices = [[word], spell(target, character), fence + spell(target, broken) + fence, [len(target.tokenizer)]]
        ids += rng.choice(choices)
    return ids


@pytest.mark.parametrize("kind", DECODERS)
def test_streamed_text_is_the_decoded_text_and_lags_by_no_whole_character(kind):
    target, rng = target_with(kind), random.Random(0)
    for _ in range(200):
        ids = random_text(target, rng)
        pieces = list(stream_text(target, [[token] for token in ids]))
        assert "".join(pieces) == target.tokenizer.decode(ids)
        for count in range(1, len(ids) + 1):
            assert "".join(pieces[:count]).startswith(target.tokenizer.decode(ids[:count]).rstrip("\ufffd"))


@pytest.mark.parametrize("kind", ["byte-level", "byte fallback"])
def test_a_stray_byte_takes_no_whole_character_with_it(kind):
    target = target_with(kind)
    rounds = [spell(target, data) for data in ("潮".encode(), b"\xe9", "é!".encode(), b"\xf0")]
    assert list(stream_text(target, rounds)) == ["潮", "", "\ufffdé!", "", "\ufffd"]


@pytest.mark.parametrize("kind", ["byte-level", "byte fallback"])
@pytest.mark.parametrize("data", ["\ufffd".encode(), b"\x80", "😀".encode()])
def test_a_long_run_of_odd_bytes_comes_at_once_and_is_not_read_again(kind, data, monkeypatch):
    target, lengths = target_with(kind), []
    join = target.tokenizer.convert_tokens_to_string
    monkeypatch.setattr(
        target.tokenizer, "convert_tokens_to_string", lambda names: lengths.append(len(names)) or join(names)
    )
    assert list(stream_text(target, [spell(target, data)] * 100)) == [data.decode(errors="replace")] * 100
    assert max(lengths) <= 2


@pytest.mark.parametrize("kind", ["byte-level", "byte fallback", "byte fallback, stripped"])
def test_a_stop_string_is_completed_by_the_first_token_whose_text_holds_it(kind):
    target, rng = target_with(kind), random.Random(1)
    tried = 0
    for _ in range(300):
        ids = random_text(target, rng)
        whole = target.tokenizer.decode(ids)
        start = rng.randrange(len(whole))
        stop = whole[start : start + rng.randint(1, 3)].rstrip("\ufffd")
        if not stop:
            continue
        expected = next(n for n in range(len(ids)) if stop in target.tokenizer.decode(ids[: n + 1]))
        prompt_length = rng.randint(0, expected)
        stops = StopStrings(target, ["never", stop], ids[:prompt_length])
        assert next(n for n in range(prompt_length, len(ids)) if stops.completed_by(ids[n])) == expected
        tried += 1
    assert tried > 150

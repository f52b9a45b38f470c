"""Tokens as text while they arrive. One character can span several tokens, and so several rounds."""

import codecs
import re
from collections.abc import Iterable, Iterator, Sequence

from transformers.convert_slow_tokenizer import bytes_to_unicode

from common.messages import Refusal
from target.info import TargetInfo

REPLACEMENT = "\ufffd"  # stands for bytes that are not UTF-8
MAX_BYTES_PER_CHARACTER = 4
# The two ways in which a vocabulary names raw bytes
BYTE_FALLBACK_NAME = re.compile("<0x([0-9A-Fa-f]{2})>")  # Llama 2, Mistral, Gemma: a token for each byte
BYTE_LEVEL_ALPHABET = {letter: byte for byte, letter in bytes_to_unicode().items()}  # GPT-2, Qwen: a letter for each


def stream_text(target: TargetInfo, rounds: Iterable[list[int]]) -> Iterator[str]:
    """The text that each round of `generate` completes, without the stop token. It takes linear time."""
    detokenizer = Detokenizer(target)
    for tokens in rounds:
        stop_ids = target.stop_ids
        yield "".join(detokenizer.add(token) for token in tokens if token not in stop_ids)
    unfinished_character = detokenizer.finish()
    if unfinished_character:
        yield unfinished_character


class StopStrings:
    """As in transformers, a text ends with the token that completes one of these, which may begin in the prompt."""

    def __init__(self, target: TargetInfo, strings: str | Sequence[str] | None, prompt: list[int]) -> None:
        self.strings = [strings] if isinstance(strings, str) else list(strings or ())
        if not all(isinstance(string, str) and string for string in self.strings):
            raise Refusal(f"stop_strings is {strings!r}: give a text or a list of texts, none of them empty")
        if self.strings:
            self.detokenizer = Detokenizer(target)
            self.longest = max(map(len, self.strings))
            end_of_prompt = prompt[-MAX_BYTES_PER_CHARACTER * self.longest :]
            self.recent_text = "".join(map(self.detokenizer.add, end_of_prompt))

    def completed_by(self, token: int) -> bool:
        """Add the token to the text, and tell whether a stop string ends in the part that is new."""
        if not self.strings:
            return False
        old_text = self.recent_text[-self.longest :]
        self.recent_text = old_text + self.detokenizer.add(token)
        for string in self.strings:
            earliest_start = max(0, len(old_text) - len(string) + 1)
            if string in self.recent_text[earliest_start:]:
                return True
        return False


class Detokenizer:
    """Turns each token into bytes, and the bytes into characters as soon as those are whole.

    The pieces add up to `tokenizer.decode`, with one exception. Under byte fallback, one stray byte makes `decode`
    replace the whole characters next to it as well. Here they stay, since they may have been shown already.
    `tokenizers.decoders.DecodeStream` raises an error on such a text.
    """

    def __init__(self, target: TargetInfo) -> None:
        if not hasattr(target.tokenizer, "backend_tokenizer"):
            raise Refusal(f"{target.name} has no tokenizer.json to spell tokens with: add one to its folder")
        self.name_of = target.tokenizer.backend_tokenizer.id_to_token
        self.join = target.tokenizer.convert_tokens_to_string
        self.previous: list[str] = []  # the last token's name, since the spacing of the next token depends on it
        # Byte fallback replaces each stray byte, where byte-level BPE replaces each broken character.
        has_byte_fallback = self.join(["<0xFF>"]) == REPLACEMENT
        self.utf8 = codecs.getincrementaldecoder("utf-8")("surrogateescape" if has_byte_fallback else "replace")

    def add(self, token: int) -> str:
        """The characters that this token completes."""
        return _replace_escaped_bytes(self.utf8.decode(self._next_bytes(token)))

    def finish(self) -> str:
        """What is left if the text has ended inside a character."""
        return _replace_escaped_bytes(self.utf8.decode(b"", final=True))

    def _next_bytes(self, token: int) -> bytes:
        name = self.name_of(token)
        if name is None:  # a model's head can have more rows than its tokenizer has tokens
            return b""
        is_part_of_a_character = REPLACEMENT in self.join([name]) and REPLACEMENT not in name
        if is_part_of_a_character:
            self.previous = [REPLACEMENT]
            return _raw_bytes(name)
        old_text = self.join(self.previous)
        new_text = self.join([*self.previous, name])
        self.previous = [name]
        return new_text[len(old_text) :].encode()


def _raw_bytes(name: str) -> bytes:
    match = BYTE_FALLBACK_NAME.fullmatch(name)
    if match:
        return bytes.fromhex(match[1])
    return bytes(BYTE_LEVEL_ALPHABET[letter] for letter in name)


def _replace_escaped_bytes(text: str) -> str:
    """Python's "surrogateescape" has turned each stray byte into a character of this range."""
    return re.sub("[\udc80-\udcff]", REPLACEMENT, text)

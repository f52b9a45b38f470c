"""Tokens as text while they arrive. One character can span several tokens, and so several rounds."""

from collections.abc import Iterable, Iterator, Sequence

from tokenizers.decoders import DecodeStream

from common.messages import Refusal
from target.target import Target


def stream_text(target: Target, rounds: Iterable[list[int]]) -> Iterator[str]:
    """The text that each round of `generate` completes, without the stop token. It takes linear time."""
    speller = _Speller(target)
    for tokens in rounds:
        yield "".join(speller.add(token) for token in tokens if token not in target.stop_ids)
    if speller.waiting:  # the text ended inside a character
        yield target.tokenizer.decode(speller.waiting)


class StopStrings:
    """As in transformers, a text ends with the token that completes one of these, which may begin in the prompt."""

    def __init__(self, target: Target, strings: str | Sequence[str] | None, prompt: list[int]) -> None:
        self.strings = [strings] if isinstance(strings, str) else list(strings or ())
        if not all(isinstance(string, str) and string for string in self.strings):
            raise Refusal(f"stop_strings is {strings!r}: give a text or a list of texts, none of them empty")
        if self.strings:
            self.speller, self.longest = _Speller(target), max(map(len, self.strings))
            self.tail = "".join(map(self.speller.add, prompt[-4 * self.longest :]))  # 4 bytes a character at most

    def completed_by(self, token: int) -> bool:
        if not self.strings:
            return False
        before = self.tail[-self.longest :]
        self.tail = before + self.speller.add(token)
        return any(string in self.tail[max(0, len(before) - len(string) + 1) :] for string in self.strings)


class _Speller:
    def __init__(self, target: Target) -> None:
        if not hasattr(target.tokenizer, "backend_tokenizer"):
            raise Refusal(f"{target.name} has no tokenizer.json to spell tokens with: add one to its folder")
        self.backend, self.stream = target.tokenizer.backend_tokenizer, DecodeStream(skip_special_tokens=False)
        self.waiting: list[int] = []  # tokens whose text is not whole yet

    def add(self, token: int) -> str:
        text = self.stream.step(self.backend, token)
        self.waiting = [*self.waiting, token] if text is None else []
        return text or ""

"""sample.py's two ends: where the user's turns come from, and how an answer is shown."""

import re
import sys
from collections.abc import Iterable, Iterator
from itertools import cycle

from target.messages import Refusal, refusing

EXAMPLE = "A baker makes 12 trays of 8 rolls and sells 70 of the rolls. How many rolls are left?"
COLOURS = (36, 33, 35, 32)  # cyan, yellow, magenta, green
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # which a terminal would obey


def first_turn(prompt: str | None, prompt_file: str | None, chat: bool) -> str | None:
    """From the setting, the file or standard input. If none of them has one, an example."""
    if prompt is not None and prompt_file is not None:
        raise Refusal("prompt and prompt_file are both set: give one of them")
    text = prompt
    if text is None and (prompt_file or not chat):
        try:
            with (
                refusing("check prompt_file"),
                open(prompt_file or sys.stdin.fileno(), encoding="utf-8-sig", closefd=bool(prompt_file)) as file,
            ):
                text = "" if file.isatty() else file.read()
        except UnicodeError as error:
            raise Refusal(f"{prompt_file or 'standard input'} is not UTF-8 ({error}): save it as UTF-8") from None
        text = (text if text or prompt_file else EXAMPLE).rstrip("\n")
    if text is not None and not text.strip():
        raise Refusal("the prompt is empty: give some text with --prompt, --prompt_file or standard input")
    return text


def turns(first: str | None, chat: bool) -> Iterator[str]:
    if first:
        yield first
    while chat:
        print("> " * sys.stdin.isatty(), end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line := line.lstrip("\ufeff").strip():
            yield line


def show(pieces: Iterable[str]) -> str:
    """Print each piece as it comes, on a terminal in the next colour. Returns the whole text."""
    text = ""
    for piece, colour in zip(pieces, cycle(COLOURS)):
        text += piece
        if sys.stdout.isatty():
            piece = f"\033[{colour}m{CONTROL.sub(lambda control: ascii(control[0])[1:-1], piece)}\033[0m"
        print(piece, end="", flush=True)
    print(flush=True)
    return text

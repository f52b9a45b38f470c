"""Find where an answer starts to go round in a loop. The repeats teach a drafter nothing, and flatter its tau.

Code and tables repeat themselves too, but their rows differ, or something else follows them. A loop is one stretch
of text, again and again, up to the answer's very end.
"""

import bisect
import os
import re
from collections.abc import Collection

from transformers import PreTrainedTokenizerBase as Tokenizer

from data.render import decode

_TWICE = re.compile(r"(.{40,}?)\1", re.DOTALL)  # 40 characters or more, and then the same again
_LIST_NUMBER = re.compile(r"^[ *#]*\d+([.)](?= |$)|\Z)", re.MULTILINE)
_SENTENCE_END = re.compile(r"[^\W\d][.!?。！？]")
_CODE_OR_TABLE = re.compile(r"[|=(){}\[\]<>;_\t]")
_SENTENCE_COPIES = 4  # in a row, to make a loop of an answer that came to its end


def loop_start(tokenizer: Tokenizer, answer: list[int], stop_ids: Collection[int]) -> int:
    """How many of the answer's tokens come before its repeats: all of them, unless it loops."""
    has_ended = bool(answer) and answer[-1] in stop_ids
    backwards = _text(tokenizer, answer[:-1] if has_ended else answer)[::-1]
    twice = _TWICE.match(backwards)
    if not twice:
        return len(answer)

    stretch = twice[1]
    period = (stretch + stretch).index(stretch, 1)  # the stretch may itself be copies of a shorter one
    repeats = len(os.path.commonprefix([backwards, backwards[period:]]))  # in characters
    copies = 1 + round(repeats / period)
    is_prose = _SENTENCE_END.search(twice[0][::-1]) and not _CODE_OR_TABLE.search(stretch)
    if has_ended and not (is_prose and copies >= _SENTENCE_COPIES):  # a refrain, or a table's empty rows
        return len(answer)

    kept = len(backwards) - repeats
    return bisect.bisect_left(range(len(answer)), kept, key=lambda count: len(_text(tokenizer, answer[:count])))


def _text(tokenizer: Tokenizer, ids: list[int]) -> str:
    """Without a list's numbers, which count on while its items repeat, and without a character that is cut in two."""
    return _LIST_NUMBER.sub("", decode(tokenizer, ids)).rstrip(" \n\ufffd")

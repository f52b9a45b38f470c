"""What is measured on is never trained on. For that, rows are sorted into chats, and a chat lies on one side.

A log has a row for each request, so one chat is many rows. A row is tied to every row that opens with one of its
prompts, which covers a history that grows and one that is cut to its last turns:

    [A]  [A B]  [A B C]  [B C D]      one chat
    [Hi E]  [Hi F]  [Hi G] ...        many: a prompt that many chats have ties none of them
"""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase as Tokenizer

from data.layouts import Conversation
from data.template import style_of

KEYS = 1 << 56  # the keys of chats lie below this
_COMMON = 16  # a prompt that more chats than this have is a greeting, a worked example or the like
_TEST_WORDS = {"test", "testing", "eval", "evaluation", "val", "valid", "validation", "dev", "heldout", "holdout"}


class Asked(NamedTuple):
    """What a row asks, as hashes. Answers are left out, so that new ones do not move a row."""

    system: int
    prompts: tuple[int, ...]


def asked_in(conversation: Conversation, tokenizer: Tokenizer) -> Asked:
    """Case and spacing do not count. Text that has been through the template is taken turn by turn."""
    messages = conversation.get("messages") or [{"role": "user", "content": conversation["text"]}]
    system = [message["content"] for message in messages if message["role"] == "system"]
    prompts = [message["content"] for message in messages if message["role"] == "user"]
    if turn_end := style_of(tokenizer).text_end:
        prompts = [turn for prompt in prompts for turn in prompt.split(turn_end)]
    return Asked(_hash(system), tuple(_hash(prompt.casefold().split()) for prompt in prompts))


def chat_keys(rows: Sequence[Asked]) -> list[int]:
    """For each row, a hash that all rows of its chat share. The order of the rows makes no difference."""
    continued = {Asked(row.system, row.prompts[:length]) for row in rows for length in range(len(row.prompts))}
    last_rows = set(rows) - continued
    chats_with = Counter(prompt for row in last_rows for prompt in set(row.prompts))
    most = min(_COMMON, max(len(last_rows) // 2, 1))
    own_prompts = [[prompt for prompt in row.prompts if chats_with[prompt] <= most] for row in rows]

    # A union-find over the prompts that open a row.
    parent = {prompts[0]: prompts[0] for prompts in own_prompts if prompts}

    def root(prompt: int) -> int:
        while parent[prompt] != prompt:
            parent[prompt] = parent[parent[prompt]]
            prompt = parent[prompt]
        return prompt

    for prompts in own_prompts:
        roots = {root(prompt) for prompt in prompts if prompt in parent}
        parent |= dict.fromkeys(roots, min(roots, default=0))
    return [_hash(root(prompts[0]) if prompts else row) for row, prompts in zip(rows, own_prompts, strict=True)]


def tested_rows(rows: Sequence[Asked], tests: Sequence[Asked]) -> list[int]:
    """The numbers of the rows that belong to the chat of one of the tests."""
    if not tests:
        return []
    keys = chat_keys([*rows, *tests])
    test_keys = set(keys[len(rows) :])
    return [number for number, key in enumerate(keys[: len(rows)]) if key in test_keys]


def names_a_test_split(name: str) -> bool:
    """As test.jsonl, valid/0.json and data/test-00000-of-00001.parquet do, by the hub's convention."""
    words = set(re.findall("[a-z]+", re.sub("(held|hold)[-_ ]out", "heldout", name.lower())))
    return bool(words & _TEST_WORDS) and not words & {"train", "training"}


def _hash(value: Any) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7])

"""The tokens that the target was given and wrote, stored in a row beside their text.

Text does not give them back: a template rewrites what it is shown, and one text has many spellings in tokens.

    "kept_tokens": {"answers": [{"index": 1, "prompt": [...], "answer": [...]}], "checksum": "..."}

`index` is the answer's place in `messages`, or 0 for plain text. `answer` ends on its stop token, unless it was cut.
The checksum covers the tokens, the rest of the row and the tokenizer. If any of them changes, the text is used.
"""

import hashlib
import json
from typing import Any

from transformers import PreTrainedTokenizerBase

KEPT_TOKENS = "kept_tokens"


def tokenizer_checksum(tokenizer: PreTrainedTokenizerBase) -> str:
    """Of the vocabulary, the template and the special tokens. It does not depend on how a library saves them."""
    sample = tokenizer.encode("A sample: it's 1234 café\n\n")  # shows an added BOS token or leading space
    return _checksum([tokenizer.get_vocab(), tokenizer.chat_template, tokenizer.bos_token, tokenizer.eos_token, sample])


def seal(row: dict[str, Any], tokenizer_hash: str) -> dict[str, Any]:
    """The row as it is stored: its list of kept answers gains the checksum."""
    text = {key: value for key, value in row.items() if key != KEPT_TOKENS}
    answers = row.get(KEPT_TOKENS)
    if not answers:
        return text
    return text | {KEPT_TOKENS: {"answers": answers, "checksum": _row_checksum(row, answers, tokenizer_hash)}}


def unseal(row: dict[str, Any], tokenizer_hash: str) -> list[dict[str, Any]] | None:
    """A stored row's kept answers, or None if they no longer belong to its text or to this tokenizer."""
    match row.get(KEPT_TOKENS):
        case {"answers": answers, "checksum": checksum} if checksum == _row_checksum(row, answers, tokenizer_hash):
            return answers
    return None


def _row_checksum(row: dict[str, Any], answers: Any, tokenizer_hash: str) -> str:
    text = {key: value for key, value in row.items() if key not in (KEPT_TOKENS, "id", "category")}
    return _checksum([text, answers, tokenizer_hash])


def _checksum(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]

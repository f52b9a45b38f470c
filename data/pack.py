"""Tokenise once into files that every rank maps, and pack their documents into rows.

tokens.bin     one uint32 a token: its id, with the loss mask in the top bit
documents.bin  three int64 a document: its start, its length, and a hash of its conversation's prompts
meta.json      the format's version, what the files were made from, and a fingerprint of their contents
"""

import array
import bisect
import contextlib
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from common.files import FULL_DISK, write_synced
from common.messages import Refusal, escape_controls, refusing, say
from data.layouts import Conversation
from data.read import SETTINGS, Source
from data.render import encode_documents, is_shown_whole

VERSION = 1
HELD_OUT_SHARE = 0.02
_MASK_BIT = 1 << 31
_KEYS = 1 << 56  # hashes of prompts lie below this
_OPEN_ROWS = 256  # rows that the packer fills at once


class Row(NamedTuple):
    input_ids: torch.Tensor  # [1, T]
    loss_mask: torch.Tensor  # [1, T]
    lengths: torch.Tensor  # [documents]


def tokenize(
    data: str,
    tokenizer: Any,
    stop_ids: Collection[int],
    folder: str | Path,
    row_length: int,
    *,
    vocab_size: int | None = None,
    limit: int | None = None,
    resumes: str | None = None,
) -> None:
    """Write the corpus into folder, unless it is already there. Call this on one rank.

    `resumes` is the fingerprint of the corpus that a run has been training on. No other one is then written.
    """
    folder, source, vocab_size = Path(folder).expanduser(), Source(data, limit), vocab_size or _MASK_BIT
    # A quick pass, which also finds a broken line before the slow one. Written rows come in no fixed order.
    digests = [hashlib.sha256(json.dumps(conversation, default=str).encode()).digest() for _, conversation in source]
    if source.files and (source.files[0].parent / SETTINGS).exists():
        digests.sort()
    rules = json.dumps([_describe(tokenizer), sorted(stop_ids), row_length, vocab_size]).encode()
    digest, meta = hashlib.sha256(rules + b"".join(digests)).hexdigest(), _read_meta(folder)
    source.tell()
    if meta and resumes in (None, meta["fingerprint"]):
        if meta["source"] == digest:
            return
        if resumes and meta["source"] in _first_release_digests(data, limit, tokenizer, stop_ids, row_length):
            return say(f"{folder} was made from this data by an earlier release: the run keeps those tokens")

    drafts = {name: folder / f"{name}.tmp" for name in ("tokens.bin", "documents.bin", "meta.json")}
    new_folders = [each for each in (folder, *folder.parents) if not each.exists()]
    with refusing(FULL_DISK), contextlib.ExitStack() as undo:
        for each in reversed(new_folders):
            each.mkdir(exist_ok=True)
            undo.callback(each.rmdir)
        for draft in drafts.values():
            undo.callback(draft.unlink, missing_ok=True)
        try:
            report = _write(source, tokenizer, stop_ids, row_length, vocab_size, drafts)
        except Refusal as error:
            raise Refusal(f"the data has changed since the run began: {error}") if resumes else error from None
        fingerprint = _fingerprint(drafts["tokens.bin"], drafts["documents.bin"], row_length)
        if resumes not in (None, fingerprint):
            raise Refusal(
                "the data has changed since the run began, or the tokenizer or row_length has: restore it, "
                "or start a new run in another out_dir, with this one as init_from"
            )
        meta = dict(fingerprint=fingerprint, report=report, version=VERSION, source=digest, row_length=row_length)
        meta["held_out"] = min(len(set(np.fromfile(drafts["documents.bin"], "<i8")[2::3])) // 20, 8)  # at the least
        meta["bytes"] = {name: drafts[name].stat().st_size for name in ("tokens.bin", "documents.bin")}
        write_synced(drafts["meta.json"], [json.dumps(meta, indent=2).encode()])
        for name, draft in drafts.items():  # if this is cut off, the files do not match their fingerprint
            draft.replace(folder / name)
        undo.pop_all()


def _first_release_digests(
    data: str, limit: int | None, tokenizer: Any, stop_ids: Collection[int], row_length: int
) -> list[str]:
    """What release 0.1 would have recorded of this data. It may have known only some of the stop tokens."""
    choices = [some for size in range(len(stop_ids) + 1) for some in itertools.combinations(sorted(stop_ids), size)]
    described = json.dumps(_describe(tokenizer))
    digests = [hashlib.sha256(f"[{described}, {list(some)}, {row_length}]".encode()) for some in choices]
    for _, conversation in Source(data, limit, first_release=True):
        text = json.dumps(conversation, default=str).encode()
        for digest in digests:
            digest.update(text)
    return [digest.hexdigest() for digest in digests]


def _describe(tokenizer: Any) -> list[Any]:
    """All that decides a tokenizer's output. Padding and truncation are left out: every call sets them anew."""
    rules = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else tokenizer.get_vocab()
    return [rules | {"padding": None, "truncation": None}, tokenizer.chat_template, tokenizer.special_tokens_map]


def _read_meta(folder: Path) -> dict[str, Any]:
    """The corpus's meta.json, or nothing if the corpus is missing, damaged or in another format."""
    with contextlib.suppress(OSError, KeyError, TypeError, ValueError):
        meta = json.loads((folder / "meta.json").read_bytes())
        fingerprint = _fingerprint(folder / "tokens.bin", folder / "documents.bin", meta["row_length"])
        if (meta["version"], meta["fingerprint"]) == (VERSION, fingerprint) and meta["source"] and meta["report"]:
            return meta
    return {}


def _fingerprint(tokens_file: Path, documents_file: Path, row_length: int) -> str:
    """A hash of each document's entry and its tokens, and so of every byte in both files."""
    digest = hashlib.sha256(str(row_length).encode())
    with tokens_file.open("rb") as tokens, documents_file.open("rb") as documents:
        while entry := documents.read(24):
            digest.update(entry + tokens.read(4 * min(int.from_bytes(entry[8:16], "little"), row_length)))
        digest.update(tokens.read(1))  # there should be no more
    return digest.hexdigest()


def _write(
    source: Source, tokenizer: Any, stop_ids: Collection[int], row_length: int, vocab_size: int, drafts: dict[str, Path]
) -> str:
    """Fill the drafts of both files, and return the report."""
    counts: Counter[str] = Counter()
    entries = array.array("q")

    def documents() -> Iterator[bytes]:
        for place, conversation in tqdm(source, "tokenising", source.rows, leave=False, disable=None):
            try:
                encoded = encode_documents(tokenizer, conversation, stop_ids, max_length=row_length)
                kept = [_stored(ids[:row_length], mask[:row_length], vocab_size) for ids, mask in encoded]
            except Refusal as error:
                source.skip(place, error)
                continue
            for tokens in filter(len, kept):
                entries.extend([counts["tokens"], len(tokens), _split_key(conversation)])
                counts["tokens"] += len(tokens)
                yield tokens.tobytes()
            written, learned = (
                sum(sum(mask) for _, mask in encoded),
                sum(int((each >= _MASK_BIT).sum()) for each in kept),
            )
            outcome = (
                "unanswered" if not written else "dropped" if not learned else "cut" if learned < written else "whole"
            )
            counts.update({outcome: 1, "written": written, "kept": learned})
            counts["cut_short"] += len(conversation.get("cut_short", []))
            counts["unshown"] += not is_shown_whole(tokenizer, conversation)

    write_synced(drafts["tokens.bin"], documents())
    write_synced(drafts["documents.bin"], [np.array(entries, dtype="<i8").tobytes()])
    report = (
        f"{source.rows:,} conversations, {counts['tokens']:,} tokens; {counts['cut']:,} cut and {counts['dropped']:,} "
        f"dropped at row_length={row_length}, {counts['kept'] / max(counts['written'], 1):.1%} of assistant tokens kept"
    )
    notes = {
        "cut_short": "answers hit the length limit (max_new_tokens or row_length)",
        "unshown": "have a system prompt, tools or documents that the template ignores",
        "unanswered": "have no answer",
    }
    report += "".join(f"; {counts[name]:,} {note}" for name, note in notes.items() if counts[name])
    report += f"; {source.refused()}" if source.skipped else ""
    if not counts["kept"]:
        fix = "raise row_length" if counts["dropped"] else "give it answers that the target's template accepts"
        raise Refusal(f"{source.path}: no assistant token is left to train on, so {fix}: {report}")
    if len(set(entries[2::3])) < 2:
        raise Refusal(f"{source.path}: one prompt cannot be both trained on and held out; add other conversations")
    return report


def _stored(ids: list[int], mask: list[bool], vocab_size: int) -> np.ndarray:
    """A document as it lies in tokens.bin, up to the last token that is learned."""
    learned = np.flatnonzero(mask)
    tokens = np.array(ids[: learned.max(initial=-1) + 1], dtype="<u4")
    if tokens.max(initial=0) >= vocab_size:
        raise Refusal(f"it has token {tokens.max()}, which the target has no embedding for")
    tokens[learned] |= _MASK_BIT
    return tokens


def _split_key(conversation: Conversation) -> int:
    """A hash of the prompts alone, so that duplicates and new answers stay on one side of the split."""
    prompts = [turn["content"] for turn in conversation.get("messages", []) if turn["role"] in ("system", "user")]
    return int.from_bytes(hashlib.sha256(json.dumps(prompts or conversation.get("text")).encode()).digest()[:7])


class Corpus:
    """The documents that tokenize wrote. The ranks share its tokens through the page cache."""

    def __init__(self, folder: str | Path) -> None:
        folder = Path(folder).expanduser()
        if not (meta := _read_meta(folder)):
            raise Refusal(
                f"{folder}: no whole corpus of format {VERSION} is there; run again to tokenise the data anew"
            )
        self.fingerprint: str = meta["fingerprint"]
        self.report: str = meta["report"]  # what was kept, cut and dropped
        self.row_length: int = meta["row_length"]
        self._tokens = np.memmap(folder / "tokens.bin", dtype="<u4", mode="r")
        self._starts, self._lengths, keys = np.memmap(folder / "documents.bin", dtype="<i8", mode="r").reshape(-1, 3).T

        # The lowest keys are held out. In a small file the line moves, to leave a few prompts on either side.
        distinct = np.unique(keys)
        least = max(meta.get("held_out", 0), min(len(distinct) // 8, 4), 1)
        count = max(int(np.searchsorted(distinct, int(HELD_OUT_SHARE * _KEYS))), least)
        held = keys < distinct[min(count, len(distinct) - 1)]
        self._training = np.flatnonzero(~held)
        self._held_out = np.flatnonzero(held)[np.argsort(keys[held], kind="stable")]

    def rows(self, seed: int, epoch: int, length: int | None = None) -> Sequence[Row]:
        """The training documents, shuffled and packed. The number of rows can differ a little between epochs.

        `length` makes the rows shorter than `row_length`. A document that is longer has one to itself.
        """
        random = np.random.default_rng([seed % 2**64, epoch])
        documents = random.permutation(self._training)
        row_of = _best_fit(self._lengths[documents].tolist(), min(length or self.row_length, self.row_length))
        row_of = random.permutation(row_of.max() + 1)[row_of]  # the last rows to be opened are the emptiest
        return _Rows(self, documents[np.argsort(row_of, kind="stable")], np.cumsum([0, *np.bincount(row_of)]))

    def held_out(self, count: int) -> list[Row]:
        """Up to count held-out documents, each a row of its own, and the same ones every time."""
        return [self._row([document]) for document in self._held_out[:count]]

    def trained_on(self, count: int) -> list[Row]:
        """The same for training documents, from all over the data."""
        return [self._row([document]) for document in np.random.default_rng(0).permutation(self._training)[:count]]

    def training_tokens(self) -> tuple[int, int]:
        """How many an epoch has, and how many of them are in the loss mask."""
        starts, lengths = self._starts[self._training], self._lengths[self._training]
        documents = (self._tokens[start : start + length] for start, length in zip(starts, lengths, strict=True))
        return int(lengths.sum()), sum(int((tokens >= _MASK_BIT).sum()) for tokens in documents)

    def _row(self, documents: Any) -> Row:
        starts, lengths = self._starts[documents], self._lengths[documents]
        pieces = [self._tokens[start:end] for start, end in zip(starts, starts + lengths, strict=True)]
        tokens = torch.from_numpy(np.concatenate(pieces).astype(np.int64))[None]
        return Row(tokens % _MASK_BIT, tokens >= _MASK_BIT, torch.tensor(lengths.tolist()))


class _Rows(Sequence[Row]):
    """Row i holds documents[bounds[i] : bounds[i + 1]], and is read only when it is asked for."""

    def __init__(self, corpus: Corpus, documents: np.ndarray, bounds: np.ndarray) -> None:
        self.corpus, self.documents, self.bounds = corpus, documents, bounds

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        row = range(len(self))[index]
        if isinstance(row, range):
            return [self[each] for each in row]
        return self.corpus._row(self.documents[self.bounds[row] : self.bounds[row + 1]])


def _best_fit(lengths: list[int], row_length: int) -> np.ndarray:
    """Each document's row: the open one that it leaves the least space in, or else a new one."""
    open_rows: list[tuple[int, int]] = []  # (space, row), fullest first
    new_rows = itertools.count()
    row_of = np.empty(len(lengths), dtype=np.int64)
    for document, length in enumerate(lengths):
        fit = bisect.bisect_left(open_rows, (length, 0))
        space, row = open_rows.pop(fit) if fit < len(open_rows) else (row_length, next(new_rows))
        row_of[document] = row
        bisect.insort(open_rows, (space - length, row))
        del open_rows[:-_OPEN_ROWS]
    return row_of


def show_masks(corpus: Corpus, tokenizer: Any, count: int = 3) -> None:
    """Print the first training documents, with the tokens inside the loss mask on green."""
    for document in corpus._training[:count]:
        row = corpus._row([document])
        print(f"--- document {document}: {row.loss_mask.sum()} of {row.lengths[0]} tokens are in the loss mask (green)")
        tokens = zip(row.input_ids[0].tolist(), row.loss_mask[0].tolist(), strict=True)
        for learned, run in itertools.groupby(tokens, key=lambda token: token[1]):
            text = escape_controls(tokenizer.decode([token for token, _ in run]))
            print(f"\033[30;42m{text}\033[0m" if learned else text, end="")
        print()

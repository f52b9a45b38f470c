"""Tokenise once into files that every rank maps, and pack their documents into rows.

tokens.bin     one uint32 a token: its id, with the loss mask in the top bit
documents.bin  three int64 a document: its start, its length, and its chat's key, which decides its side (split.py)
meta.json      the format's version, what the files were made from, and a checksum of their contents ("fingerprint")
"""

import array
import bisect
import contextlib
import hashlib
import itertools
import json
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase as Tokenizer

from common.files import DRAFT, FULL_DISK, replacing
from common.messages import Refusal, escape_controls, refusing
from data.kept import tokenizer_checksum
from data.loops import loop_start
from data.read import Source
from data.render import Document, decode, encode_documents
from data.split import KEYS, Asked, asked_in, chat_keys, tested_rows
from data.template import is_shown_whole, on_a_fixed_day

VERSION = 1  # of the files' format
RENDERING = 3  # raise it when the same data gives other tokens: new runs then tokenise anew, and resumed ones do not
HELD_OUT_SHARE = 0.02
ALL_TESTED = "all its chats are in eval_data or in a test split; leave eval_data out, and some are held out instead"
_MASK_BIT = 1 << 31
_OPEN_ROWS = 256  # rows that the packer fills at once


class Row(NamedTuple):
    input_ids: torch.Tensor  # [1, T]
    loss_mask: torch.Tensor  # [1, T]
    lengths: torch.Tensor  # [documents]


@on_a_fixed_day()
def tokenize(
    data: str,
    tokenizer: Tokenizer,
    stop_ids: Collection[int],
    folder: str | Path,
    row_length: int,
    *,
    vocab_size: int | None = None,
    limit: int | None = None,
    fields: str | None = None,
    tests: Sequence[Asked] = (),
    resumes: str | None = None,
) -> None:
    """Write the corpus into folder, unless it is already there. Call this on one rank.

    The chats of `tests` are left out, and so are those of the data's own test split.
    `resumes` is the checksum of the corpus that a run has been training on. No other corpus is then written.
    """
    folder = Path(folder).expanduser()
    _check_is_ours(folder)
    vocab_size = vocab_size or _MASK_BIT
    source = Source(data, limit, fields, tokenizer_checksum(tokenizer), for_training=True)

    # A quick pass tells whether the corpus is there already, and finds a broken line before the slow pass.
    digest = hashlib.sha256(json.dumps([_describe(tokenizer), sorted(stop_ids), row_length, vocab_size]).encode())
    asked = []
    for _, conversation in source:
        digest.update(hashlib.sha256(json.dumps(conversation, default=str).encode()).digest())
        asked.append(asked_in(conversation, tokenizer))
    source.report()
    left_out = tested_rows(asked, [*tests, *(asked_in(test, tokenizer) for test in source.tests)])
    made_from = {"rendering": RENDERING, "source": digest.hexdigest(), "left_out": left_out}
    meta = _read_meta(folder)
    if resumes is None and made_from.items() <= meta.items():
        return
    if meta and resumes == meta["fingerprint"] and meta["source"] == made_from["source"]:
        return

    keys: dict[int, int] = dict(enumerate(chat_keys(asked)))  # by row
    for row in left_out:
        del keys[row]
    with refusing(FULL_DISK), _made(folder), replacing(folder) as draft:
        try:
            report = _write(source, keys, tokenizer, stop_ids, row_length, vocab_size, draft)
        except Refusal as error:
            if resumes:
                raise Refusal(f"the data has changed since the run began: {error}") from None
            raise
        checksum = _checksum(draft / "tokens.bin", draft / "documents.bin", row_length)
        if resumes not in (None, checksum):
            raise Refusal(
                "the data has changed since the run began, or the tokenizer has, or an earlier release tokenised it: "
                "resume without --data, restore the data, or start anew in another out_dir with this one as init_from"
            )
        split_keys = np.fromfile(draft / "documents.bin", "<i8")[2::3]
        meta = {
            "fingerprint": checksum,
            "report": report,
            "version": VERSION,
            "row_length": row_length,
            "held_out": min(len(set(split_keys)) // 20, 8),  # chats, at the least
            "bytes": {name: (draft / name).stat().st_size for name in ("tokens.bin", "documents.bin")},
            **made_from,
        }
        (draft / "meta.json").write_text(json.dumps(meta, indent=2), encoding="utf-8")


@contextlib.contextmanager
def _made(folder: Path) -> Iterator[None]:
    """Make the folder, or clear it of what a killed run was writing. After an error, a new folder goes again."""
    for leftover in folder.glob(f"{DRAFT}*"):
        shutil.rmtree(leftover)
    new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
    with contextlib.ExitStack() as undo:
        for path in reversed(new_folders):
            path.mkdir(exist_ok=True)
            undo.callback(path.rmdir)
        yield
        undo.pop_all()


def _check_is_ours(folder: Path) -> None:
    """Other programs have a tokens.bin or a meta.json too. Ours come with a documents.bin, which is put there first."""
    is_taken = (folder / "tokens.bin").exists() or (folder / "meta.json").exists()
    if is_taken and not (folder / "documents.bin").exists():
        raise Refusal(f"{folder} holds files that are no corpus of ours: move it, or change out_dir")


def _describe(tokenizer: Tokenizer) -> list[Any]:
    """All that decides a tokenizer's output. Padding and truncation are left out: every call sets them anew."""
    rules = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else tokenizer.get_vocab()
    return [rules | {"padding": None, "truncation": None}, tokenizer.chat_template, tokenizer.special_tokens_map]


def _read_meta(folder: Path) -> dict[str, Any]:
    """The corpus's meta.json, or nothing if the corpus is missing, damaged or in another format."""
    with contextlib.suppress(OSError, KeyError, TypeError, ValueError):
        meta = json.loads((folder / "meta.json").read_bytes())
        checksum = _checksum(folder / "tokens.bin", folder / "documents.bin", meta["row_length"])
        if meta["version"] == VERSION and meta["fingerprint"] == checksum and meta["source"] and meta["report"]:
            return meta
    return {}


def _checksum(tokens_file: Path, documents_file: Path, row_length: int) -> str:
    """A hash of each document's entry and its tokens, and so of every byte in both files."""
    digest = hashlib.sha256(str(row_length).encode())
    with tokens_file.open("rb") as tokens, documents_file.open("rb") as documents:
        while entry := documents.read(3 * 8):
            length = int.from_bytes(entry[8:16], "little")
            digest.update(entry + tokens.read(4 * min(length, row_length)))  # a damaged length can be huge
        digest.update(tokens.read(1))  # there should be no more
    return digest.hexdigest()


def _write(
    source: Source,
    keys: dict[int, int],
    tokenizer: Tokenizer,
    stop_ids: Collection[int],
    row_length: int,
    vocab_size: int,
    draft: Path,
) -> str:
    """Write tokens.bin and documents.bin into `draft`, and return the report. A row that has no key is left out."""
    counts: Counter[str] = Counter()
    entries = array.array("q")

    def token_bytes() -> Iterator[bytes]:
        rows = tqdm(source, "tokenising", source.rows, leave=False, disable=None)
        for row, (location, conversation) in enumerate(rows):
            if row not in keys:
                counts["tested"] += 1
                continue
            try:
                documents = encode_documents(tokenizer, conversation, stop_ids, max_length=row_length)
                for document in documents:
                    counts.update(_unmask_loops(document, tokenizer, stop_ids, row_length))
                stored = [_as_stored(ids[:row_length], mask[:row_length], vocab_size) for ids, mask in documents]
            except Refusal as error:
                source.skipped.add(location, error)
                continue
            for tokens in stored:
                if len(tokens):
                    entries.extend([counts["tokens"], len(tokens), keys[row]])
                    counts["tokens"] += len(tokens)
                    yield tokens.tobytes()
            _count(counts, documents, row_length)
            counts["cut_short"] += len(conversation.get("cut_short", []))
            if not is_shown_whole(tokenizer, conversation):
                counts["unshown"] += 1

    with (draft / "tokens.bin").open("wb") as file:
        file.writelines(token_bytes())
    (draft / "documents.bin").write_bytes(np.array(entries, dtype="<i8").tobytes())
    report = _report(source, counts, row_length)
    if not keys:
        raise Refusal(f"{source.path}: {ALL_TESTED}")
    if not counts["learnt_tokens"]:
        fix = "raise row_length" if counts["dropped"] else "give it answers that the target's template accepts"
        raise Refusal(f"{source.path}: no assistant token is left to train on, so {fix}: {report}")
    if len(set(entries[2::3])) < 2:
        raise Refusal(f"{source.path}: one chat cannot be both trained on and held out; add other conversations")
    return report


def answer_spans(loss_mask: Sequence[bool]) -> list[list[int]]:
    """The start and the end of each stretch that is learnt."""
    edges = np.flatnonzero(np.diff([False, *loss_mask, False]))
    return edges.reshape(-1, 2).tolist()


def _unmask_loops(document: Document, tokenizer: Tokenizer, stop_ids: Collection[int], row_length: int) -> Counter[str]:
    """Take the repeats of each answer that loops out of the loss mask, in place, and count them."""
    ids, mask = document
    counts: Counter[str] = Counter()
    for start, end in answer_spans(mask):
        answer = ids[start : min(end, row_length)]
        if end > row_length and ids[end - 1] in stop_ids:  # the row cuts it, but it did come to an end
            answer.append(ids[end - 1])
        kept = loop_start(tokenizer, answer, stop_ids)
        if kept < len(answer):
            mask[start + kept : end] = [False] * (end - start - kept)
            counts.update(looping=1, repeated_tokens=end - start - kept)
    return counts


def _count(counts: Counter[str], documents: list[Document], row_length: int) -> None:
    """Add what row_length leaves of one conversation's answers."""
    answer_tokens = sum(sum(mask) for _, mask in documents)
    learnt_tokens = sum(sum(mask[:row_length]) for _, mask in documents)
    counts["answer_tokens"] += answer_tokens
    counts["learnt_tokens"] += learnt_tokens
    if not answer_tokens:
        counts["unanswered"] += 1
    elif not learnt_tokens:
        counts["dropped"] += 1
    elif learnt_tokens < answer_tokens:
        counts["cut"] += 1


def _report(source: Source, counts: Counter[str], row_length: int) -> str:
    share = counts["learnt_tokens"] / max(counts["answer_tokens"], 1)
    parts = [
        f"{source.rows:,} conversations, {counts['tokens']:,} tokens",
        f"{counts['cut']:,} cut and {counts['dropped']:,} dropped at row_length={row_length}, "
        f"{share:.1%} of assistant tokens kept",
    ]
    notes = {
        "cut_short": "answers hit the length limit (max_new_tokens or row_length)",
        "looping": f"answers loop, and their repeats ({counts['repeated_tokens']:,} tokens) are not learnt",
        "tested": "are left out, as their chats are in eval_data or in a test split",
        "unshown": "have a system prompt, tools or documents that the template ignores",
        "unanswered": "have no answer",
    }
    parts += [f"{counts[name]:,} {note}" for name, note in notes.items() if counts[name]]
    if source.skipped.count:
        parts.append(str(source.skipped))
    return "; ".join(parts)


def _as_stored(ids: list[int], mask: list[bool], vocab_size: int) -> np.ndarray:
    """A document as it lies in tokens.bin, up to the last token that is learnt."""
    learnt = np.flatnonzero(mask)
    tokens = np.array(ids[: learnt.max(initial=-1) + 1], dtype="<u4")
    if tokens.max(initial=0) >= vocab_size:
        raise Refusal(f"it has token {tokens.max()}, which the target has no embedding for")
    tokens[learnt] |= _MASK_BIT
    return tokens


class Corpus:
    """The documents that tokenize wrote. The ranks share its tokens through the page cache."""

    def __init__(self, folder: str | Path) -> None:
        folder = Path(folder).expanduser()
        meta = _read_meta(folder)
        if not meta:
            raise Refusal(
                f"{folder}: no whole corpus of format {VERSION} is there; run again to tokenise the data anew"
            )
        self.checksum: str = meta["fingerprint"]
        self.is_from_earlier_release = meta.get("rendering") != RENDERING
        self.report: str = meta["report"]  # what was kept, cut and dropped
        self.row_length: int = meta["row_length"]
        self._tokens = np.memmap(folder / "tokens.bin", dtype="<u4", mode="r")
        entries = np.memmap(folder / "documents.bin", dtype="<i8", mode="r").reshape(-1, 3)
        self._starts, self._lengths, keys = entries.T

        # The lowest keys are held out. In a small file the line moves, to leave a few chats on either side.
        distinct = np.unique(keys)
        below_the_line = int(np.searchsorted(distinct, int(HELD_OUT_SHARE * KEYS)))
        fewest = max(meta.get("held_out", 0), min(len(distinct) // 8, 4), 1)
        count = min(max(below_the_line, fewest), len(distinct) - 1)
        held = keys < distinct[count]
        self._training = np.flatnonzero(~held)
        self._held_out = np.flatnonzero(held)[np.argsort(keys[held], kind="stable")]

    def rows(self, seed: int, epoch: int, length: int | None = None) -> Sequence[Row]:
        """The training documents, shuffled and packed. The number of rows can differ a little between epochs.

        `length` makes the rows shorter than `row_length`. A document that is longer has one to itself.
        """
        rng = np.random.default_rng([seed % 2**64, epoch])
        documents = rng.permutation(self._training)
        row_of = _best_fit(self._lengths[documents].tolist(), min(length or self.row_length, self.row_length))
        row_of = rng.permutation(row_of.max() + 1)[row_of]  # the last rows to be opened are the emptiest
        by_row = documents[np.argsort(row_of, kind="stable")]
        bounds = np.cumsum([0, *np.bincount(row_of)])
        return _Rows(self, by_row, bounds)

    def held_out(self, count: int) -> list[Row]:
        """Up to count held-out documents, each a row of its own, and the same ones every time."""
        return [self._row([document]) for document in self._held_out[:count]]

    def trained_on(self, count: int) -> list[Row]:
        """Up to count training documents from all over the data, each a row of its own."""
        shuffled = np.random.default_rng(0).permutation(self._training)
        return [self._row([document]) for document in shuffled[:count]]

    def trains_on(self, prompt: list[int]) -> bool:
        """Whether a training document starts with these tokens."""
        starts = self._starts[self._training][self._lengths[self._training] >= len(prompt)]
        for place, token in enumerate(prompt):
            starts = starts[self._tokens[starts + place] % _MASK_BIT == token]
        return len(starts) > 0

    def training_tokens(self) -> tuple[int, int]:
        """How many an epoch has, and how many of them are in the loss mask."""
        learnt = sum(int((self._document(document) >= _MASK_BIT).sum()) for document in self._training.tolist())
        return int(self._lengths[self._training].sum()), learnt

    def _document(self, document: int) -> np.ndarray:
        start = self._starts[document]
        return self._tokens[start : start + self._lengths[document]]

    def _row(self, documents: Iterable[int]) -> Row:
        pieces = [self._document(document) for document in documents]
        tokens = torch.from_numpy(np.concatenate(pieces).astype(np.int64))[None]
        lengths = torch.tensor([len(piece) for piece in pieces])
        return Row(input_ids=tokens % _MASK_BIT, loss_mask=tokens >= _MASK_BIT, lengths=lengths)


class _Rows(Sequence[Row]):
    """Row i holds documents[bounds[i] : bounds[i + 1]], and is read only when it is asked for."""

    def __init__(self, corpus: Corpus, documents: np.ndarray, bounds: np.ndarray) -> None:
        self.corpus = corpus
        self.documents = documents
        self.bounds = bounds

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        row = range(len(self))[index]  # takes negative indices and slices as a list does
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
        if fit < len(open_rows):
            space, row = open_rows.pop(fit)
        else:
            space = row_length
            row = next(new_rows)
        row_of[document] = row
        bisect.insort(open_rows, (space - length, row))
        del open_rows[:-_OPEN_ROWS]  # close the fullest
    return row_of


def show_masks(corpus: Corpus, tokenizer: Tokenizer, count: int = 3) -> None:
    """Print the first training documents, with the tokens inside the loss mask on green."""
    for document in corpus._training[:count]:
        row = corpus._row([document])
        print(f"--- document {document}: {row.loss_mask.sum()} of {row.lengths[0]} tokens are in the loss mask (green)")
        tokens = zip(row.input_ids[0].tolist(), row.loss_mask[0].tolist(), strict=True)
        for learnt, run in itertools.groupby(tokens, key=lambda token: token[1]):
            text = escape_controls(decode(tokenizer, [token for token, _ in run]))
            print(f"\033[30;42m{text}\033[0m" if learnt else text, end="")
        print()

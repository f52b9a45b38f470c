"""Stream conversations from the data that people already have. An odd row is skipped, and named by file and line."""

import glob
import itertools
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from common.messages import NotFound, Refusal, say
from data.files import HUB_COPY, SUFFIXES, TOO_DEEP, file_rows, hub_rows, is_table, rows_by_id, suffix
from data.kept import KEPT_TOKENS, unseal
from data.layouts import Conversation, NamedFields, to_conversation, to_json
from data.split import names_a_test_split

MAX_ROW = 4_000_000  # characters, about a million tokens
MAX_DEPTH = 64  # levels of JSON
SETTINGS = ".settings"  # marks a folder of conversations that a target wrote
RANK_FILES = "rank[0-9]*.jsonl"  # in such a folder
_SPLIT_FIELDS = ("split", "set", "partition")
_RUN_FILES = ("config.json", "log.jsonl", "bench.json", "*.safetensors", "tokens/*", "state/*", "state/*/*")


def read_conversations(path: str | Path, fields: str | None = None) -> Iterator[Conversation]:
    """Yield {"messages": [...]}, or {"text": ...} for plain text, from a file, a folder, a glob or hf:owner/name.

    `fields` names those that hold the prompt and the answer, such as "problem,solution", where they are not known.
    """
    return Source(path, fields=fields).conversations()


class Skipped:
    """How many rows were skipped, and where and why for the first three."""

    def __init__(self) -> None:
        self.count = 0
        self.causes: list[str] = []

    def add(self, location: str, cause: object) -> None:
        self.count += 1
        if len(self.causes) < 3:
            self.causes.append(f"{location}: {cause}")

    def __str__(self) -> str:
        return f"{self.count:,} refused (first at {' | '.join(self.causes)})"


class Source:
    """Yields (location, conversation), and keeps count of what the last pass left out.

    Whoever reads may add the row that it was just given to `skipped`. With `tokenizer_hash`, a conversation that the
    target wrote comes with its kept tokens, if they still hold. With `for_training`, the rows that the data itself
    marks as a test split go to `tests` instead.
    """

    def __init__(
        self,
        path: str | Path,
        limit: int | None = None,
        fields: str | None = None,
        tokenizer_hash: str | None = None,
        for_training: bool = False,
    ) -> None:
        if limit is not None and limit < 1:
            raise Refusal(f"conversations is {limit}: give 1 or more")
        self.path = str(path)
        self.limit = limit
        self.fields = NamedFields(fields) if fields else None
        self.tokenizer_hash = tokenizer_hash
        self.for_training = for_training
        self.files, self.run_files = ([], []) if self.path.startswith("hf:") else _find_files(self.path)
        self.test_files = _test_files(self.files) if for_training else []
        self.files = [file for file in self.files if file not in self.test_files]
        self.is_written = bool(self.files) and all(map(_is_written, self.files))  # by a target

    def __iter__(self) -> Iterator[tuple[str, Conversation]]:
        self.rows = 0
        self.skipped = Skipped()
        self.unread: set[str] = set()
        self.stale = 0  # rows whose kept tokens no longer hold
        self.tests: list[Conversation] = []
        for location, row, in_table in itertools.islice(self._rows_without_tests(), self.limit):
            self.rows += 1
            try:
                conversation = self._convert(row, in_table)
            except RecursionError:
                raise Refusal(f"{location}: {TOO_DEEP}, over {MAX_DEPTH} levels; remove it") from None
            except UnicodeError:
                self.skipped.add(location, "the text is not valid Unicode")
            except Refusal as error:
                self.skipped.add(location, error)
            else:
                yield location, conversation

        if self.tests and not self.rows:
            raise Refusal(f"{self.path}: all its rows are marked as a test split; give data that is for training")
        if not self.rows:
            raise Refusal(f"{self.path}: there are no rows in it; write one conversation a line")
        if self.skipped.count > self.rows / 10:
            raise Refusal(f"{self.path}: over a tenth of its {self.rows:,} rows cannot be used: {self.skipped}")
        if self.fields and self.fields.answer and not self.fields.found_an_answer:
            raise Refusal(
                f"{self.path}: no row has an answer under {self.fields.answer}; check fields, "
                f"or name the prompt's alone. The rows also have {sorted(self.unread)!s:.200}"
            )

    def conversations(self) -> Iterator[Conversation]:
        """A pass without the locations, and then its report."""
        for _, conversation in self:
            yield conversation
        self.report()

    def report(self) -> None:
        """Say what the last pass left out."""
        if self.rows == self.limit and not self.is_written:
            say(f"{self.path}: only its first {self.limit:,} rows are taken, as conversations is {self.limit}")
        if self.skipped.count:
            say(f"{self.path}: rows were skipped, of {self.rows:,}: {self.skipped}")
        if self.unread:
            say(f"{self.path}: these fields are not read: {sorted(self.unread)!s:.400}")
        if self.stale:
            say(f"{self.path}: {self.stale:,} rows are learnt from their text, as it or the tokenizer has changed")
        if self.test_files or self.tests:
            where = f", such as those of {self.test_files[0]}" if self.test_files else ""
            say(f"{self.path}: {len(self.tests):,} rows are marked as a test split{where}, and are not trained on")
        if self.run_files:
            say(f"{self.path}: a run's own files are not read ({len(self.run_files)}, such as {self.run_files[0]})")

    def _rows_without_tests(self) -> Iterator[tuple[str, Any, bool]]:
        """Each row after its location, and with whether it comes from a table."""
        for _, row, in_table in _rows_of(self.test_files):
            self._add_test(row, in_table)
        if self.files:
            rows = _rows_of(self.files)
        else:
            rows = ((location, row, True) for location, row in hub_rows(self.path, self.limit))
        for location, row, in_table in rows:
            if self.for_training and _is_a_test_row(row):
                self._add_test(row, in_table)
            else:
                yield location, row, in_table

    def _add_test(self, row: Any, in_table: bool) -> None:
        with suppress(Refusal, UnicodeError, RecursionError):  # an odd row can be neither trained nor measured on
            self.tests.append(self._convert(row, in_table))

    def _convert(self, stored: Any, in_table: bool) -> Conversation:
        row = _without_gaps(stored, in_table)
        conversation, unread = self.fields.to_conversation(row) if self.fields else to_conversation(row)
        _check_depth(conversation, MAX_DEPTH)
        text = to_json(conversation)
        text.encode()  # raises for half a surrogate pair, which JSON can spell
        if len(text) > MAX_ROW:
            raise Refusal(f"a row has more than {MAX_ROW:,} characters; split or remove it")
        if len(self.unread) < 20:
            self.unread |= unread - {KEPT_TOKENS, *_SPLIT_FIELDS}

        if self.tokenizer_hash and KEPT_TOKENS in unread and not self.fields:
            answers = unseal(stored, self.tokenizer_hash)
            if answers:
                conversation[KEPT_TOKENS] = answers
            else:
                self.stale += 1
        return conversation


def _rows_of(files: list[Path]) -> Iterator[tuple[str, Any, bool]]:
    """A target's rows lie in the order in which they were finished. They are read in that of their numbers."""
    for written_in, neighbours in itertools.groupby(files, key=lambda file: _is_written(file) and file.parent):
        if written_in:
            for location, row in rows_by_id(list(neighbours)):
                yield location, row, False
            continue
        for file in neighbours:
            in_table = is_table(file)
            for location, row in file_rows(file, 16 * MAX_ROW):
                yield location, row, in_table


def _is_written(file: Path) -> bool:
    return file.match(RANK_FILES) and (file.parent / SETTINGS).exists()


def _test_files(files: list[Path]) -> list[Path]:
    """Those whose names mark them as a test split beside the others. A user who names only such files means them."""
    if not files:
        return []
    shared_folder = os.path.commonpath(files)
    tests = [file for file in files if names_a_test_split(os.path.relpath(file, shared_folder))]
    return tests if len(tests) < len(files) else []


def _is_a_test_row(row: Any) -> bool:
    if not isinstance(row, dict):
        return False
    return any(names_a_test_split(str(row[key])) for key in row if key.strip().lower() in _SPLIT_FIELDS)


def _without_gaps(value: Any, in_table: bool) -> Any:
    """pandas writes NaN in a row's empty cells. A table gives each nested object the keys of all others, as nulls."""
    if isinstance(value, list) and in_table:
        return [_without_gaps(item, in_table) for item in value]
    if not isinstance(value, dict):
        return value
    filled = {key: field for key, field in value.items() if not _is_gap(field)}
    if not in_table:
        return filled
    return {key: _without_gaps(field, in_table) for key, field in filled.items()}


def _is_gap(field: Any) -> bool:
    return field is None or (isinstance(field, float) and math.isnan(field))


def _check_depth(value: Any, levels: int) -> None:
    if not isinstance(value, dict | list):
        return
    if not levels:
        raise RecursionError
    for item in value.values() if isinstance(value, dict) else value:
        _check_depth(item, levels - 1)


def _find_files(path: str) -> tuple[list[Path], list[Path]]:
    """The data files that a file name, folder or glob stands for, and the files that a run left among them."""
    pattern = Path(os.path.expanduser(path))
    if path and pattern.exists() and not pattern.is_dir():
        return [pattern], []
    if pattern.is_dir():
        pattern = Path(glob.escape(str(pattern)))
    found: list[Path] = []
    for match in sorted(glob.glob(str(pattern), recursive=True)) if path else []:
        found += _readable_files(match) if os.path.isdir(match) else [Path(match)]
    found = list(dict.fromkeys(found))  # ** matches both a folder and the files in it

    # The path names its last part that has no *: in */conversations/*.jsonl, the conversations folders.
    last_named = next(part for part in (pattern, *pattern.parents) if "*" not in part.name)
    named = set(map(Path, glob.glob(str(last_named), recursive=True)))
    run_files = {file for file in found if _is_of_a_run(file, named)}
    if len(run_files) == len(found):
        raise NotFound(
            f"{path}: no data file there; name a {', '.join(SUFFIXES)} or .gz file, a folder or glob of them, "
            "or a hub data set as hf:owner/name[:split]"
        )
    return [file for file in found if file not in run_files], sorted(run_files)


def _readable_files(folder: str) -> list[Path]:
    """At any depth, but for hidden ones."""
    names = sorted(glob.glob(os.path.join(glob.escape(folder), "**", "*.*"), recursive=True))
    return [file for file in map(Path, names) if file.is_file() and suffix(file) in SUFFIXES]


def _is_of_a_run(file: Path, named: set[Path]) -> bool:
    """A run's conversations are data only where the path names them. A user's log.jsonl is told by what it holds."""
    if file.name.endswith(HUB_COPY):
        return True
    if _is_written(file):
        return file not in named and file.parent not in named
    return any(file.match(pattern) for pattern in _RUN_FILES) and not _has_a_conversation(file)


def _has_a_conversation(file: Path) -> bool:
    with suppress(Refusal):
        for _, row in file_rows(file, MAX_ROW):
            with suppress(Refusal, RecursionError):
                to_conversation(row)
                return True
    return False

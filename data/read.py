"""Stream conversations from the data that people already have. An odd row is skipped, and named by file and line."""

import contextlib
import glob
import gzip
import importlib
import itertools
import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from common.messages import NotFound, Refusal, refusing, say
from data.layouts import Conversation, to_conversation, to_json

MAX_ROW = 4_000_000  # characters, about a million tokens
MAX_DEPTH = 64  # levels of JSON
SETTINGS = ".settings"  # marks a folder of conversations that a target wrote
_RUN_FILES = ("config.json", "log.jsonl", "bench.json", "*.safetensors", "tokens/*", "state/*", "state/*/*")


def read_conversations(path: str | Path, fields: str | None = None) -> Iterator[Conversation]:
    """Yield {"messages": [...]}, or {"text": ...} for plain text, from a file, a folder, a glob or hf:owner/name."""
    return Source(path, fields=fields).aloud()


class Source:
    """Yields each conversation after its place, such as "chats.jsonl:12", and keeps count of what a pass left out."""

    def __init__(
        self, path: str | Path, limit: int | None = None, first_release: bool = False, fields: str | None = None
    ) -> None:
        self.fields = fields
        if limit is not None and limit < 1:
            raise Refusal(f"conversations is {limit}: give 1 or more")
        self.path, self.limit, self.first_release = str(path), limit, first_release
        self.files, self.left_out = ([], []) if self.path.startswith("hf:") else _find_files(self.path)

    def __iter__(self) -> Iterator[tuple[str, Conversation]]:
        self.rows, self.skipped = 0, 0
        self.causes: list[str] = []
        self.unread: set[str] = set()
        rows = itertools.chain.from_iterable(file_rows(file, 16 * MAX_ROW) for file in self.files)
        for place, row in itertools.islice(rows if self.files else hub_rows(self.path, self.limit), self.limit):
            self.rows += 1
            try:
                conversation = self._convert(row, in_table=", row " in place)
            except RecursionError:
                raise Refusal(f"{place}: {TOO_DEEP}, over {MAX_DEPTH} levels; remove it") from None
            except UnicodeError:
                self.skip(place, "the text is not valid Unicode; save the file as UTF-8")
            except Refusal as error:
                self.skip(place, error)
            else:
                yield place, conversation
        if not self.rows:
            raise Refusal(f"{self.path}: there are no rows in it; write one conversation a line")
        if self.skipped > self.rows / 10:
            raise Refusal(f"{self.path}: over a tenth of its {self.rows:,} rows cannot be used: {self.refused()}")

    def _convert(self, row: Any, in_table: bool) -> Conversation:
        row = row if self.first_release else _without_gaps(row, in_table)
        conversation, unread = to_conversation(row, self.first_release, self.fields)
        _check_depth(conversation, MAX_DEPTH)
        if len(to_json(conversation).encode().decode()) > MAX_ROW:
            raise Refusal(f"a row has more than {MAX_ROW:,} characters; split or remove it")
        self.unread |= unread if len(self.unread) < 20 else set()
        return conversation

    def skip(self, place: str, cause: object) -> None:
        """Whoever reads may skip the row that it was just given, too."""
        self.skipped += 1
        self.causes += [f"{place}: {cause}"] if self.skipped <= 3 else []

    def refused(self) -> str:
        return f"{self.skipped:,} refused (first at {' | '.join(self.causes)})"

    def tell(self) -> None:
        """Say what the last pass left out."""
        if self.rows == self.limit:
            say(f"{self.path}: only its first {self.limit:,} rows are taken, as conversations is {self.limit}")
        if self.skipped:
            say(f"{self.path}: rows were skipped, of {self.rows:,}: {self.refused()}")
        if self.unread:
            say(f"{self.path}: these fields are not read: {sorted(self.unread)!s:.400}")
        if self.left_out:
            say(f"{self.path}: a run's own files are not read ({len(self.left_out)}, such as {self.left_out[0]})")

    def aloud(self) -> Iterator[Conversation]:
        yield from (conversation for _, conversation in self)
        self.tell()


def _without_gaps(value: Any, in_table: bool) -> Any:
    """pandas writes NaN in an empty cell. Parquet gives each object the keys of all the others, with nulls."""
    if isinstance(value, list) and in_table:
        return [_without_gaps(item, in_table) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {key: field for key, field in value.items() if field is not None and field == field}
    return {key: _without_gaps(field, in_table) for key, field in kept.items()} if in_table else kept


def _check_depth(value: Any, levels: int) -> None:
    if isinstance(value, dict | list):
        if not levels:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, levels - 1)


def _find_files(path: str) -> tuple[list[Path], list[Path]]:
    """The data files, and the files that a run left among them."""
    pattern = Path(os.path.expanduser(path))
    if path and pattern.exists() and not pattern.is_dir():
        return [pattern], []
    pattern = Path(glob.escape(str(pattern))) if pattern.is_dir() else pattern
    found: list[Path] = []
    for match in sorted(glob.glob(str(pattern), recursive=True)) if path else []:
        inside = map(Path, sorted(glob.glob(os.path.join(glob.escape(match), "**", "*.*"), recursive=True)))
        readable = [file for file in inside if file.is_file() and suffix(file) in SUFFIXES]
        found += readable if os.path.isdir(match) else [Path(match)]
    found = list(dict.fromkeys(found))  # ** matches both a folder and the files in it

    last_named = next(each for each in (pattern, *pattern.parents) if "*" not in each.name)
    named = set(map(Path, glob.glob(str(last_named), recursive=True)))
    own = {file for file in found if _is_of_a_run(file, named)}
    if len(own) == len(found):
        raise NotFound(
            f"{path}: no data file there; name a {', '.join(SUFFIXES)} or .gz file, a folder or glob of them, "
            "or a hub data set as hf:owner/name[:split]"
        )
    return [file for file in found if file not in own], sorted(own)


def _is_of_a_run(file: Path, named: set[Path]) -> bool:
    """Its conversations are data only where the path names them. The user's own log.jsonl is told by what it holds."""
    if (file.parent / SETTINGS).exists() and file.match("rank*.jsonl"):
        return not {file, file.parent} & named
    if not any(map(file.match, _RUN_FILES)):
        return False
    with contextlib.suppress(Refusal):
        for _, row in file_rows(file, MAX_ROW):
            with contextlib.suppress(Refusal, RecursionError):
                return not to_conversation(row)
    return True


# ---------------------------------------------------------------------------------------------------------------------
# Files: the rows of one or of a hub data set, each after its place, and writing one so that it lasts.

Rows = Iterator[tuple[str, Any]]

SUFFIXES = (".jsonl", ".ndjson", ".json", ".txt", ".parquet")  # what is read from a folder, gzipped or not
TOO_DEEP = "the row is nested too deeply"
_GAP = re.compile(r"[\s,\ufeff]*")  # between rows; files joined with cat leave byte-order marks there


def suffix(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def file_rows(file: Path, longest: int) -> Rows:
    """A row that has not ended after `longest` characters is an error."""
    if suffix(file) == ".parquet":
        yield from _parquet_rows(file)
        return
    opener: Any = gzip.open if file.suffix.lower() == ".gz" else open
    # Bad bytes are let through here, to be named with the line that they are on.
    with refusing("check data"), opener(file, "rt", encoding="utf-8-sig", errors="surrogateescape") as stream:
        try:
            yield from (_text_rows if suffix(file) == ".txt" else _json_rows)(stream, file, longest)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise Refusal(f"{file}: broken gzip file ({error}); copy or compress it again") from None


def _text_rows(stream: TextIO, file: Path, longest: int) -> Rows:
    for number, line in enumerate(iter(lambda: stream.readline(longest), ""), 1):
        if len(line) == longest:
            raise Refusal(f"{file}:{number}: a row has more than {longest:,} characters; split or remove it")
        if line.strip():
            yield f"{file}:{number}", line.strip()


def _json_rows(stream: TextIO, file: Path, longest: int) -> Rows:
    """JSON Lines, an array and indented objects are all values with gaps between them, which json takes one by one."""
    decode = json.JSONDecoder().raw_decode
    text, start, line, in_array = "", 0, 1, False
    while True:
        try:
            if (gap := _GAP.match(text, start)) and gap.group():
                end = gap.end()
            elif text.startswith("]" if in_array else "[", start):
                end, in_array = start + 1, not in_array
            else:
                row, end = decode(text, start)
                yield f"{file}:{line}", row
        except json.JSONDecodeError as error:  # the row may only go on past what has been read
            if len(text) - start < longest and (more := stream.read(longest // 64 + len(text) - start)):
                text, start = text[start:] + more, 0
                continue
            if start == len(text):
                break
            fault = f"line {line + error.lineno - text.count(chr(10), 0, start) - 1}: {error.msg.removesuffix(' at')}"
            fault += f", or a row has more than {longest:,} characters" if len(text) - start >= longest else ""
            raise Refusal(f"{file}:{line}: not JSON in UTF-8 ({fault}); fix or remove the row") from None
        except (RecursionError, ValueError) as error:
            cause = TOO_DEEP if isinstance(error, RecursionError) else "the row has a number with too many digits"
            raise Refusal(f"{file}:{line}: {cause}; remove it") from None
        line += text.count("\n", start, end)
        start = end
    if in_array:
        raise Refusal(f"{file}:{line}: the JSON array has no closing ]; the file may be cut short, so copy it again")


def _parquet_rows(file: Path) -> Rows:
    parquet = _import_extra("pyarrow.parquet", file)
    try:
        rows = (row for batch in parquet.ParquetFile(file).iter_batches(256) for row in batch.to_pylist())
        yield from ((f"{file}, row {number}", row) for number, row in enumerate(rows, 1))
    except (OSError, ValueError) as error:
        raise Refusal(f"{file}: broken Parquet file ({str(error)!r:.200}); copy or write it again") from None


def hub_rows(source: str, limit: int | None) -> Rows:
    """The source is hf:owner/name[:split[:subset]]. With a limit it is streamed, so the rest is never downloaded."""
    _, name, split, subset, *_ = *source.split(":"), None, None
    datasets = _import_extra("datasets", source)
    try:
        rows = datasets.load_dataset(name, subset, split=split or "train", **{"streaming": True} if limit else {})
        yield from ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))
    except Exception as error:  # datasets, its HTTP client and pyarrow have no class of error in common
        raise Refusal(f"{source} cannot be loaded ({str(error)!r:.300}); check its name, split and subset") from None


def _import_extra(module: str, source: str | Path) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Refusal(f"{source}: reading this needs an optional package; run pip install datasets") from None

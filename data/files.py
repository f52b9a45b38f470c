"""Yield (location, row) from JSON, text, Parquet or a hub data set. A location is such as "chats.jsonl:12"."""

import gzip
import hashlib
import importlib
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, TextIO

from filelock import FileLock

from common.files import FULL_DISK, replacing
from common.messages import Refusal, refusing, say

Rows = Iterator[tuple[str, Any]]

SUFFIXES = (".jsonl", ".ndjson", ".json", ".txt", ".parquet")  # what is read from a folder, gzipped or not
HUB_COPY = ".hub.jsonl"  # ends the name of a file of rows from the hub
TOO_DEEP = "the row is nested too deeply"
NOT_UTF8 = "is not UTF-8: save it as UTF-8 (Notepad: Save As, Encoding; PowerShell: Set-Content -Encoding utf8)"
_GAP = re.compile(r"[\s,\ufeff]+")  # between rows; files joined with cat leave byte-order marks there


def suffix(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def is_table(file: Path) -> bool:
    """Whether all its rows have the same keys, with nulls for those that a row lacks."""
    return suffix(file) == ".parquet" or file.name.endswith(HUB_COPY)


def file_rows(file: Path, longest: int) -> Rows:
    """A row that has not ended after `longest` characters is an error."""
    if suffix(file) == ".parquet":
        yield from _parquet_rows(file)
        return
    open_file: Any = gzip.open if file.suffix.lower() == ".gz" else open
    read_rows = _text_rows if suffix(file) == ".txt" else _json_rows
    with refusing("check data"), open_file(file, "rt", encoding="utf-8-sig") as stream:
        try:
            yield from read_rows(stream, file, longest)
        except UnicodeDecodeError as error:
            line = _line_of(error, stream.buffer)
            raise Refusal(f"{file}:{line}: the file {NOT_UTF8}") from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise Refusal(f"{file}: broken gzip file ({error}); copy or compress it again") from None


def rows_by_id(files: list[Path]) -> Rows:
    """The rows of JSON Lines files, sorted by their `id`. Only their places are held in memory."""
    places = []  # id, file, line, offset
    with refusing("check data"):
        for file in files:
            offset = 0
            with file.open("rb") as stream:
                for number, line in enumerate(stream, start=1):
                    if line.strip():
                        places.append((_id_of(line, f"{file}:{number}"), file, number, offset))
                    offset += len(line)
        for _, file, number, offset in sorted(places):
            with file.open("rb") as stream:
                stream.seek(offset)
                yield f"{file}:{number}", json.loads(stream.readline())


def _id_of(line: bytes, location: str) -> float:
    """A row that was added by hand has none, and comes last."""
    try:
        return float(json.loads(line).get("id", "inf"))
    except (ValueError, AttributeError, TypeError, RecursionError):
        raise Refusal(f"{location}: not a whole row of JSON in UTF-8; fix or remove it") from None


def hub_rows(source: str, limit: int | None) -> Rows:
    """The source is hf:owner/name[:split[:subset]]. With a limit it is streamed, so the rest is never downloaded."""
    name, _, rest = source.removeprefix("hf:").partition(":")
    split, _, subset = rest.partition(":")
    datasets = _import_extra("datasets", source)
    options = {"streaming": True} if limit else {}
    try:
        rows = datasets.load_dataset(name, subset or None, split=split or "train", **options)
        for number, row in enumerate(itertools.islice(rows, limit), start=1):
            yield f"{source}, row {number}", row
    except Exception as error:  # datasets, its HTTP client and pyarrow have no class of error in common
        raise Refusal(
            f"{source} cannot be loaded ({str(error)!r:.300}); check its name, split and subset, and the connection"
        ) from None


def hub_copy(source: str, limit: int | None, folder: Path) -> Path:
    """A file in folder with the source's first rows, one a line. The first process to ask fetches; others wait."""
    readable_name = re.sub(r"[^\w.]+", "-", source.removeprefix("hf:"))[-100:].strip(".-")
    request_hash = hashlib.sha256(f"{source} {limit}".encode()).hexdigest()[:8]
    file = folder / f"{readable_name}-{request_hash}{HUB_COPY}"
    if file.exists():
        return file
    lock = folder / f".{file.name}.lock"
    with refusing(FULL_DISK):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(lock):
                if not file.exists():
                    say(f"Fetching {source} into {file}")
                    with replacing(file) as draft, draft.open("wb") as stream:
                        stream.writelines(_json_line(row) for _, row in hub_rows(source, limit))
        finally:
            lock.unlink(missing_ok=True)
            with suppress(OSError):
                folder.rmdir()  # only if a failed fetch has left it empty
    return file


def _json_line(row: Any) -> bytes:
    """Bytes become the text that the reader would make of them, and so do dates and images."""

    def as_text(value: object) -> str:
        return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)

    return f"{json.dumps(row, default=as_text)}\n".encode()


def _line_of(error: UnicodeDecodeError, stream: BinaryIO) -> int | str:
    """The line of the bad byte. The error holds the last bytes that were read from the stream."""
    if not stream.seekable():  # a pipe
        return "?"
    place = stream.tell() - len(error.object) + error.start
    stream.seek(0)
    line_ends = itertools.accumulate(map(len, stream))
    return next(number for number, end in enumerate(line_ends, start=1) if end > place)


def _text_rows(stream: TextIO, file: Path, longest: int) -> Rows:
    lines = iter(lambda: stream.readline(longest), "")
    for number, line in enumerate(lines, start=1):
        if len(line) == longest:
            raise Refusal(f"{file}:{number}: a row has more than {longest:,} characters; split or remove it")
        if "\0" in line:  # UTF-16 with no byte-order mark decodes to this
            raise Refusal(f"{file}:{number}: it has a NUL character, so the file is damaged or {NOT_UTF8}")
        if prompt := line.lstrip("\ufeff").strip():
            yield f"{file}:{number}", prompt


def _json_rows(stream: TextIO, file: Path, longest: int) -> Rows:
    """JSON Lines, an array and indented objects are all values with gaps between them, which json takes one by one.

    `json.load` would hold a whole array in memory on every rank, and a ShareGPT file is one array of any size.
    """
    decoder = json.JSONDecoder()
    buffer = ""
    start = 0  # of what is still to be parsed in the buffer
    line = 1  # of the file, at `start`
    in_array = False
    while True:
        try:
            if gap := _GAP.match(buffer, start):
                end = gap.end()
            elif buffer.startswith("]" if in_array else "[", start):
                end = start + 1
                in_array = not in_array
            else:
                row, end = decoder.raw_decode(buffer, start)
                yield f"{file}:{line}", row
        except json.JSONDecodeError as error:  # the row may only go on past the buffer's end
            unparsed = len(buffer) - start
            more = stream.read(longest // 64 + unparsed) if unparsed < longest else ""  # doubling keeps time linear
            if more:
                buffer = buffer[start:] + more
                start = 0
                continue
            if not unparsed:
                break
            faulty_line = line + buffer.count("\n", start, error.pos)
            fault = f"line {faulty_line}: {error.msg.removesuffix(' at')}"
            if unparsed >= longest:
                fault += f", or a row has more than {longest:,} characters"
            raise Refusal(f"{file}:{line}: not JSON in UTF-8 ({fault}); fix or remove the row") from None
        except RecursionError:
            raise Refusal(f"{file}:{line}: {TOO_DEEP}; remove it") from None
        except ValueError:
            raise Refusal(f"{file}:{line}: the row has a number with too many digits; remove it") from None
        line += buffer.count("\n", start, end)
        start = end
    if in_array:
        raise Refusal(f"{file}:{line}: the JSON array has no closing ]; the file may be cut short, so copy it again")


def _parquet_rows(file: Path) -> Rows:
    parquet = _import_extra("pyarrow.parquet", file)
    try:
        rows = (row for batch in parquet.ParquetFile(file).iter_batches(256) for row in batch.to_pylist())
        for number, row in enumerate(rows, start=1):
            yield f"{file}, row {number}", row
    except (OSError, ValueError) as error:
        raise Refusal(f"{file}: broken Parquet file ({str(error)!r:.200}); copy or write it again") from None


def _import_extra(module: str, source: str | Path) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Refusal(f"{source}: reading this needs an optional package; run pip install datasets") from None

"""What the user is told. A script shows a Refusal as one line, and any other error with its traceback."""

import errno
import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from textwrap import shorten

import torch
from tqdm import tqdm

LEADER = os.environ.get("RANK", "0") == "0"  # the one rank that reports
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# The exit codes that a shell gives to a program which these signals end
EXIT_SIGINT = 130
EXIT_SIGPIPE = 141


class Refusal(ValueError):
    """Bad input. The message names the cause and the fix."""


class NotFound(Refusal, FileNotFoundError):
    """A refusal of a missing file, which callers can also catch as Python's own error."""


def say(text: str, on_any_rank: bool = False) -> None:
    """A notice on stderr that leaves progress bars whole. Unless it may differ between ranks, the leader gives it."""
    if LEADER:
        tqdm.write(text, sys.stderr)
    elif on_any_rank:
        tqdm.write(f"Rank {os.environ['RANK']}: {text}", sys.stderr)


def escape_controls(text: str) -> str:
    """Spell out the control characters that a terminal would obey. Tabs and newlines stay."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda control: control[0].encode("unicode_escape").decode(), text)


@contextmanager
def refusing(advice: str) -> Iterator[None]:
    """Turn an OSError into a Refusal with this advice. For work on a path that the user gave."""
    try:
        yield
    except (Refusal, BrokenPipeError):
        raise
    except OSError as error:
        raise Refusal(f"{error}: {advice}") from None


@contextmanager
def refusing_errors(message: str) -> Iterator[None]:
    """Turn any error into a Refusal that quotes it. For other libraries' work on a checkpoint."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        if _is_out_of_memory(error):
            raise
        if isinstance(error, ImportError):  # quoted at length, since such an error often ends with its fix
            raise Refusal(f"{message}. A package is missing or too old, so install it: {error}") from error
        raise Refusal(f"{message} ({type(error).__name__}: {shorten(str(error), 200)})") from error


@contextmanager
def as_a_command(spare: str) -> Iterator[None]:
    """Run a whole script, and end it with one line if the user can fix its error.

    `spare` names the settings to lower when memory runs out.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a legacy code page would lose characters
    try:
        yield
    except BrokenPipeError:  # as under `| head`
        os._exit(EXIT_SIGPIPE)
    except KeyboardInterrupt:
        sys.exit(EXIT_SIGINT)
    except (Refusal, OSError, MemoryError, RuntimeError) as error:
        if sys.flags.dev_mode:  # python -X dev shows where a refusal came from
            raise
        if _is_out_of_memory(error):
            message = f"out of memory: lower {spare}"
        elif getattr(error, "errno", None) in DISK_FULL:
            message = f"{error}: make room on that disk, and run the command again"
        elif isinstance(error, Refusal):
            message = str(error)
        else:
            raise
        one_line = " ".join(message.split())
        sys.exit(f"error: {one_line}")


def _is_out_of_memory(error: Exception) -> bool:
    is_cpu_allocator = "DefaultCPUAllocator" in str(error)  # it raises a bare RuntimeError
    return is_cpu_allocator or isinstance(error, MemoryError | torch.OutOfMemoryError)

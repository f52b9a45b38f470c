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
from torch import OutOfMemoryError
from tqdm import tqdm

LEADER = os.environ.get("RANK", "0") == "0"  # the one rank that reports


class Refusal(ValueError):
    """Bad input. The message names the cause and the fix."""


class NotFound(Refusal, FileNotFoundError):
    pass


@contextmanager
def refusing(advice: str) -> Iterator[None]:
    """Around work on a path that the user gave, where the system's error is the cause."""
    try:
        yield
    except OSError as error:
        raise error if isinstance(error, Refusal | BrokenPipeError) else Refusal(f"{error}: {advice}") from None


@contextmanager
def as_a_command(spare: str) -> Iterator[None]:
    """Around a whole script. `spare` is what to lower when memory runs out."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a legacy code page would lose characters
    try:
        yield
    except BrokenPipeError:  # as under `| head`, and with the code that the shell gives to that
        os._exit(141)
    except KeyboardInterrupt:
        sys.exit(130)
    except (Refusal, OSError, MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            error = Refusal(f"out of memory: lower {spare}")
        elif getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            error = Refusal(f"{error}: make room on that disk, and run the command again")
        if sys.flags.dev_mode or not isinstance(error, Refusal):  # python -X dev shows where a refusal came from
            raise
        sys.exit("error: " + " ".join(str(error).split()))


def escape_controls(text: str) -> str:
    """Spell out the control characters that a terminal would obey. Tabs and newlines stay."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda control: ascii(control[0])[1:-1], text)


def say(text: str) -> None:
    if LEADER:
        tqdm.write(text, sys.stderr)


@contextmanager
def refusing_errors(message: str) -> Iterator[None]:
    """Around other libraries' work on a checkpoint, which can fail in any way."""
    try:
        yield
    except (Refusal, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Refusal(f"{message} ({type(error).__name__}: {shorten(str(error), 200)})") from error

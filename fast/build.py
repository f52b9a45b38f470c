"""Compiles kernel.c for this CPU on first use, in a few seconds, and keeps the result in ~/.cache/nanodflash."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
from pathlib import Path

from common.files import replacing

SOURCE = Path(__file__).with_name("kernel.c")
FLAGS = ["-std=gnu11", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fPIC", "-pthread"]
INSTALL = "Install GCC or clang (apt install gcc, or xcode-select --install on a Mac), or name one in CC"


class NoKernel(Exception):
    """The message says why, and what to do about it."""


def build() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(_library_file()))
    except OSError as error:
        raise NoKernel(f"{error}. Check that folder, or name another in XDG_CACHE_HOME") from error


def _library_file() -> Path:
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), *FLAGS]
    if platform.machine() not in ("arm64", "aarch64"):  # all of which have NEON
        compiler.append("-march=native")

    # The macros that a compiler defines name its version, and each feature of the CPU.
    macros = _run([*compiler, "-E", "-dM", "-x", "c", os.devnull])
    key = hashlib.sha256(repr([compiler, sorted(macros.splitlines()), SOURCE.read_bytes()]).encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nanodflash")
    library = folder / f"kernel-{key[:16]}.so"

    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(library) as draft:  # another process may be building it too
            _run([*compiler, "-shared", str(SOURCE), "-o", str(draft), "-lm"])
    return library


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise NoKernel(f"the C compiler {command[0]} does not run ({error.strerror}). {INSTALL}") from error
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        first_error = next((line for line in lines if "error" in line), lines[0])
        raise NoKernel(f"{command[0]} cannot build {SOURCE.name} ({first_error}). {INSTALL}")
    return done.stdout

"""out_dir: which files in it are ours, and who may read them.

drafter/      config.json and model.safetensors: what is served and shared. It has no chat and no path.
.target       the target's path, if the target is a local folder, for the scripts to find it by
.gitignore    keeps the folder out of git, and marks it as ours
the rest      the data, the state and the logs, which only their owner can read

Earlier releases kept the drafter's two files at the top, and wrote no .gitignore.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from common.files import write_private
from common.messages import Refusal, refusing

DRAFTER = "drafter"
DRAFTER_FILES = ("model.safetensors", "config.json")
TARGET_PATH = ".target"
IGNORE_ALL = "# nanodflash keeps chats and paths in this folder.\n*\n"
PRIVATE_FOLDERS = ("conversations", "hub", "tokens", "kept", "state", ".trial")

# Each file that we write under a name that others might use too, and bytes in it that show it is ours.
SIGNS = {
    ".gitignore": IGNORE_ALL.encode(),
    "state/progress.json": b'"init_from"',
    "tokens/meta.json": b'"fingerprint"',
    "conversations/.settings": b'"max_new_tokens"',
    "log.jsonl": b'"tau_tree"',
    "bench.json": b'"tau_budget"',
    "config.json": b'"nanodflash"',
    "drafter/config.json": b'"nanodflash"',
    "mnn/config.json": b'"nanodflash_target"',
}
PROOFS = (".gitignore", "state/progress.json", "tokens/meta.json", "conversations/.settings")  # of a whole folder


def holds(file: Path, sign: bytes) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return sign in stream.read(2**24)  # a user's file may be of any size


def we_wrote(out: Path, name: str) -> bool:
    return holds(out / name, SIGNS[name])


def is_ours(out: Path) -> bool:
    """Whether a run has had this folder, or it has nothing but what our other commands wrote. So an empty one is."""
    if any(we_wrote(out, name) for name in PROOFS):
        return True
    ours = {Path(name).parts[0] for name in SIGNS if we_wrote(out, name)}
    if "config.json" in ours:
        ours.add("model.safetensors")
    return all(path.name in ours for path in out.glob("*"))


def has_run(out: Path) -> bool:
    """Whether train.py has begun to work in this folder."""
    return any((out / name).exists() for name in PRIVATE_FOLDERS)


def refuse_to_replace(out: Path, name: str) -> None:
    """Unless we wrote that file."""
    if (out / name).exists() and not we_wrote(out, name):
        raise Refusal(f"{out / name} is not nanodflash's, and would be replaced: move it, or give another --out_dir")


def mark(out: Path) -> None:
    """Make the folder, and if it is ours, keep it out of git."""
    with refusing("give an out_dir that you can write to"):
        out.mkdir(parents=True, exist_ok=True)
        if is_ours(out) and not (out / ".gitignore").exists():
            write_private(out / ".gitignore", IGNORE_ALL)


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Take a folder that is empty or ours. A command that writes nothing in it leaves nothing behind."""
    with refusing("give an out_dir that you can write to"):
        if not is_ours(out):
            raise Refusal(f"{out} holds files that are not nanodflash's: give a new or empty folder as --out_dir")
        new_folders = [folder for folder in (out, *out.parents) if not folder.exists()]
        was_marked = (out / ".gitignore").exists()
        mark(out)
    try:
        yield
    finally:
        with suppress(OSError):
            if not (was_marked or has_run(out)):
                (out / ".gitignore").unlink()
            for folder in new_folders:
                folder.rmdir()


@contextmanager
def kept_private(out: Path, folders: tuple[str, ...] = PRIVATE_FOLDERS) -> Iterator[None]:
    """Make the folders that a run writes to, for their owner alone. Those that stay empty go again.

    out_dir itself keeps its mode, so that a server under another account can reach the drafter.
    """
    with refusing("give an out_dir of your own"):
        for name in folders:
            (out / name).mkdir(exist_ok=True)
            (out / name).chmod(0o700)
        for name in ("log.jsonl", "bench.json"):
            if we_wrote(out, name):
                (out / name).chmod(0o600)  # an earlier release left it open to all
    try:
        yield
    finally:
        for name in folders:
            with suppress(OSError):
                (out / name).rmdir()


def drafter_folder(folder: Path) -> Path:
    """A run's folder stands for its drafter's."""
    return folder / DRAFTER if (folder / DRAFTER / "config.json").is_file() else folder


def local_target(folder: Path) -> str | None:
    """For the drafter of a run, in this folder: the path of its target, if it has one and we may read it."""
    folder = folder.resolve()
    with suppress(OSError):
        if folder.name == DRAFTER:
            return (folder.parent / TARGET_PATH).read_text(encoding="utf-8")
    return None

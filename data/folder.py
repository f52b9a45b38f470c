"""Where written conversations are kept.

rank0.jsonl ...  each rank appends a conversation a line, with its row number as `id`: all that a restart needs
.settings        what wrote them, so that two sets of settings never mix
.refused0 ...    the numbers of the rows that a server refused, which are not asked for again
"""

import filecmp
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from common.files import FULL_DISK, replacing, write_synced
from common.messages import Refusal, refusing, say
from data.layouts import Conversation, to_json
from data.read import RANK_FILES, SETTINGS

_REFUSED = ".refused"
_WRITER = ("identity", "server_model")  # the settings that say who wrote; each is None where it is not known


class Folder:
    """One rank's view of the folder. `rows` and `refused` cover the files of all ranks."""

    def __init__(self, path: Path, settings: dict[str, Any], rank: int, world_size: int) -> None:
        self.path = path
        self.settings = settings
        self.rank = rank
        self.world_size = world_size
        self.rows: set[int] = set()
        self.refused: set[int] = set()
        self._read_to: dict[Path, int] = {}  # by file, the end of its last whole line
        self._has_stored_settings = False

    def open(self, moot: Collection[str] = ()) -> None:
        """Take up what is there, or refuse it untouched if other settings wrote it. Those in `moot` may differ."""
        with refusing("check out_dir"):
            if not any(self.path.glob("*.jsonl")):
                return
            if not (self.path / SETTINGS).is_file():
                raise Refusal(f"{self.path} holds files that no run wrote: move it, or change out_dir")
            self._check_settings(moot)
            for file in self.path.glob(RANK_FILES):
                damaged = self._read_lines(file)
                if damaged and int(file.stem.removeprefix("rank")) % self.world_size == self.rank:
                    self._blank_out(file, damaged)
            for file in self.path.glob(f"{_REFUSED}*"):
                self.refused |= {int(word) for word in file.read_bytes().split() if word.isdigit()}

    def append(self, conversation: Conversation) -> None:
        with refusing(FULL_DISK):
            if not self._has_stored_settings:
                self._store_settings()
            line = f"{to_json(conversation)}\n".encode(errors="replace")
            write_synced(self.path / f"rank{self.rank}.jsonl", [line], "ab")

    def record_refused(self, rows: set[int]) -> Path:
        file = self.path / f"{_REFUSED}{self.rank}"
        with refusing(FULL_DISK):
            self.path.mkdir(parents=True, exist_ok=True)
            write_synced(file, [f"{row}\n".encode() for row in sorted(rows)], "ab")
        return file

    def _store_settings(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with replacing(self.path / SETTINGS) as draft:  # other ranks may be reading it
            draft.write_text(json.dumps(self.settings), encoding="utf-8")
        self._has_stored_settings = True

    def _check_settings(self, moot: Collection[str]) -> None:
        now = self.settings
        file = self.path / SETTINGS
        try:
            stored = dict(json.loads(file.read_bytes()))
        except (ValueError, TypeError):
            say(f"{file} is damaged: its conversations are taken to be those of these settings")
            return
        if "identity" not in stored:  # the first release had both names in one
            stored["target"], _, stored["server_model"] = str(stored.get("target", "?")).partition(" served as ")

        # A target is known by its weights. A server's is not, and then its name is all that there is to go by.
        unknown = {key for key in _WRITER if not (stored.get(key) and now[key])}
        compared = [key for key in now if key not in {"target", *unknown, *moot}]
        changed = [key for key in compared if stored.get(key, "?") != now[key]]
        is_renamed = "identity" in unknown and stored["target"] != now["target"]
        if "identity" in changed or (is_renamed and _plainly_differ(stored["target"], now["target"])):
            raise Refusal(f"{self.path} was written by another target ({stored['target']}): move it, or change out_dir")
        if changed:
            was = ", ".join(f"{key.replace('max_length', 'row_length')}={stored.get(key, '?')}" for key in changed)
            raise Refusal(
                f"{self.path} was written with other settings ({was}): give those, or change out_dir. "
                f"To train on it as it is, give --data={self.path} without regenerate and fields"
            )
        if is_renamed:
            say(f"{self.path} was written by {stored['target']}, which is taken to be {now['target']}")
        self.settings = now | {key: stored.get(key) for key in _WRITER if not now[key]}

    def _read_lines(self, file: Path) -> list[tuple[int, int]]:
        """Note the file's rows. Returns the start and size of each line that is damaged or cut off."""
        damaged = []
        start = 0
        with file.open("rb") as lines:
            for number, line in enumerate(lines, start=1):
                try:
                    conversation = json.loads(line)
                except ValueError:
                    conversation = None
                if isinstance(conversation, dict) and "id" not in conversation:
                    raise Refusal(f"{file}:{number} is a row that no run wrote: move it to a file of its own")
                if isinstance(conversation, dict) and line.endswith(b"\n"):
                    self.rows.add(conversation["id"])
                    self._read_to[file] = start + len(line)
                else:
                    damaged.append((start, len(line)))
                start += len(line)
        return damaged

    def _blank_out(self, file: Path, damaged: list[tuple[int, int]]) -> None:
        """In place, as other ranks may be reading the file."""
        say(f"{file} has lines that are damaged or cut off ({len(damaged)}): their rows are written again")
        with file.open("r+b") as lines:
            for start, size in damaged:
                os.pwrite(lines.fileno(), b" " * size, start)
            lines.truncate(self._read_to.get(file, 0))


def _plainly_differ(stored_target: str, target: str) -> bool:
    """Two hub names do. Two folders do if their configs or their last files of weights are there and differ."""
    if not (os.path.isabs(stored_target) or os.path.isabs(target)):
        return True
    weight_files = sorted(file.name for file in Path(target).glob("*.safetensors"))
    _, mismatches, _ = filecmp.cmpfiles(stored_target, target, ["config.json", *weight_files[-1:]])
    return bool(mismatches)

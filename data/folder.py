"""Where written conversations are kept: one JSON Lines file a rank, and a record of what wrote them.

Each conversation is appended under its row number, which is all that a restart needs.
"""

import filecmp
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common.files import FULL_DISK, write_synced
from common.messages import Refusal, refusing, say
from data.invent import fingerprint
from data.layouts import Conversation, to_json
from data.read import SETTINGS

_WRITER = ("identity", "server_model")  # each is None where it is not known


class Folder:
    """`rows` and `prompts` cover the files of all ranks."""

    def __init__(self, path: Path, settings: dict[str, Any], rank: int, world_size: int) -> None:
        self.path, self.settings, self.rank, self.world_size = path, settings, rank, world_size
        self.rows: set[int] = set()
        self.prompts: set[str] = set()
        self._read_to: dict[Path, int] = {}
        self._recorded = False

    def open(self, first_release_digest: Callable[[], str | None]) -> None:
        """Take up what is there, or refuse it untouched if other settings wrote it."""
        with refusing("check out_dir"):
            if any(self.path.glob("*.jsonl")):
                self._check(first_release_digest)
            self._catch_up(mend=True)

    def append(self, conversation: Conversation) -> None:
        with refusing(FULL_DISK):
            if not self._recorded:
                self.path.mkdir(parents=True, exist_ok=True)
                draft = self.path / f"{SETTINGS}{self.rank}"
                write_synced(draft, [json.dumps(self.settings).encode()])
                draft.replace(self.path / SETTINGS)  # in one piece, as other ranks may be reading it
                self._recorded = True
            line = f"{to_json(conversation)}\n".encode(errors="replace")
            write_synced(self.path / f"rank{self.rank}.jsonl", [line], "ab")
        if self.settings["data"] is None:
            self._catch_up()

    def _check(self, first_release_digest: Callable[[], str | None]) -> None:
        now, record = self.settings, self.path / SETTINGS
        try:
            before = dict(json.loads(record.read_bytes())) if record.exists() else {}
        except (ValueError, TypeError):
            return say(f"{record} is damaged: its conversations are taken to be those of these settings")
        if "identity" not in before:  # release 0.1 had both names in one, and read fewer columns
            before["target"], _, before["server_model"] = str(before.get("target", "?")).partition(" served as ")
            if before.get("data") != now["data"] and before.get("data") == first_release_digest():
                before["data"] = now["data"]
        unknown = {"target"} | {key for key in _WRITER if not (before.get(key) and now[key])}
        changed = [key for key in now if key not in unknown and before.get(key, "?") != now[key]]
        renamed = "identity" in unknown and before["target"] != now["target"]
        if "identity" in changed or (renamed and _are_others(before["target"], now["target"])):
            raise Refusal(f"{self.path} was written by another target ({before['target']}): move it, or change out_dir")
        if changed:
            was = ", ".join(f"{key.replace('max_length', 'row_length')}={before.get(key, '?')}" for key in changed)
            raise Refusal(f"{self.path} was written with other settings ({was}): move it, or change out_dir")
        if renamed:
            say(f"{self.path} was written by {before['target']}, which is taken to be {now['target']}")
        self.settings = now | {key: before.get(key) for key in _WRITER if not now[key]}

    def _catch_up(self, mend: bool = False) -> None:
        """Read the lines that are new. A row whose line is damaged counts as missing, and so is written again."""
        for file in self.path.glob("rank*.jsonl"):
            end, damaged = self._read_to.get(file, 0), []
            with file.open("rb") as lines:
                lines.seek(end)
                for line in lines:
                    if line.endswith(b"\n") and self._take(line):
                        self._read_to[file] = end + len(line)
                    else:
                        damaged.append((end, len(line)))
                    end += len(line)
            if mend and damaged and int(file.stem.removeprefix("rank")) % self.world_size == self.rank:
                say(f"{file} has lines that are damaged or cut off ({len(damaged)}): their rows are written again")
                with file.open("r+b") as lines:
                    for start, size in damaged:  # blanked in place, where other ranks may be reading
                        os.pwrite(lines.fileno(), b" " * size, start)
                    lines.truncate(self._read_to.get(file, 0))

    def _take(self, line: bytes) -> bool:
        try:
            conversation = json.loads(line.decode())
            turns = [] if "text" in conversation else conversation["messages"]
            prompts = [turn["content"] for turn in turns if turn["role"] == "user"]
            self.rows.add(conversation["id"])
        except (ValueError, KeyError, TypeError):
            return False
        if self.settings["data"] is None:
            self.prompts.update(map(fingerprint, prompts[:1]))
        return True


def _are_others(before: str, now: str) -> bool:
    """Whether two targets plainly differ, where the identity of one is not known."""
    if not (os.path.isabs(before) or os.path.isabs(now)):  # two hub names
        return True
    names = ["config.json", *sorted(file.name for file in Path(now).glob("*.safetensors"))[-1:]]
    return bool(filecmp.cmpfiles(before, now, names)[1])

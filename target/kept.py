"""Hidden states that the target has made once, in writing or in an earlier epoch, and need not make again.

For a small target they are most of what training costs. They are kept in files, so that a resumed run learns from the
very states that an unbroken one would: made again, they would round differently. The files are a cache, and are safe
to delete. Each rank appends to its own, and reads all:

    <folder>/<what made them>/rank<r>.bin    for each document: a hash of its tokens, a size in bytes, and the states
"""

import hashlib
import os
import shutil
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

HEADER = struct.Struct("<16sq")


class KeptStates:
    """By document: the tapped states and the last ones, side by side as [T, (K+1)*H]. The first to come stay."""

    def __init__(self, folder: Path, target: Any, layer_ids: Sequence[int], gibibytes: float, rank: int = 0) -> None:
        self.layer_ids = tuple(layer_ids)
        self.dtype = target.dtype
        self.width = (len(layer_ids) + 1) * target.head.weight.shape[1]
        self.limit = gibibytes * 2**30  # of this rank's file
        made_by = [target.identity, str(self.dtype).removeprefix("torch."), *map(str, layer_ids)]
        self.file = folder / "-".join(made_by) / f"rank{rank}.bin"
        for outdated in {file.parent for file in folder.glob("*/rank*.bin")} - {self.file.parent}:
            shutil.rmtree(outdated, ignore_errors=True)
        self.places: dict[bytes, tuple[Path, int, int]] = {}  # by hash: a file, an offset and a size
        self.indexed: dict[Path, int] = {}  # how far each file has been read
        self._index()
        if self.file.exists():  # a kill may have cut the last document off
            os.truncate(self.file, self.indexed[self.file])

    def add(self, tokens: Sequence[int], states: Tensor) -> None:
        """No block reads the state of a document's last token, and writing never makes it."""
        key = _hash(tokens)
        states = states[: len(tokens) - 1]
        end = self.indexed.get(self.file, 0)
        if key in self.places or end + states.nbytes > self.limit:
            return
        self.file.parent.mkdir(parents=True, exist_ok=True)
        with self.file.open("ab") as file:
            file.write(HEADER.pack(key, states.nbytes))
            file.write(states.cpu().contiguous().view(torch.uint8).numpy().data)
        self._index_file(self.file)

    def get(self, tokens: Sequence[int]) -> Tensor | None:
        key = _hash(tokens)
        if key not in self.places:  # another rank may have added it
            self._index()
        if key not in self.places or len(tokens) < 2:
            return None
        file, offset, size = self.places[key]
        stored = torch.from_numpy(np.fromfile(file, np.uint8, size, offset=offset))
        return F.pad(stored.view(self.dtype).view(-1, self.width), (0, 0, 0, 1))

    def share_that_fits(self, tokens: int) -> float:
        return min(1.0, self.limit / (tokens * self.width * self.dtype.itemsize))

    def _index(self) -> None:
        for file in sorted(self.file.parent.glob("rank*.bin")):
            self._index_file(file)

    def _index_file(self, path: Path) -> None:
        """Note where the whole documents lie that are new since the last look."""
        end = path.stat().st_size
        offset = self.indexed.get(path, 0)
        with path.open("rb") as file:
            while offset + HEADER.size <= end:
                file.seek(offset)
                key, size = HEADER.unpack(file.read(HEADER.size))
                if not 0 <= size <= end - offset - HEADER.size:
                    break
                self.places.setdefault(key, (path, offset + HEADER.size, size))
                offset += HEADER.size + size
        self.indexed[path] = offset


def _hash(tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(np.array(tokens[:-1], "<i8").tobytes()).digest()[:16]

"""Hidden states that the target has made once, in writing or in an earlier epoch, and need not make again.

For a small target they are most of what training costs. They are kept in files, so that a resumed run learns from the
very states that an unbroken one would: made again, they would round differently. The files are a cache, and are safe
to delete. Each rank writes to its own folder, and reads all:

    <folder>/<what made them>/rank<r>/<a hash of the document's tokens>.safetensors
"""

import hashlib
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F
from safetensors import SafetensorError
from torch import Tensor

from common.files import read_tensors, replacing, write_tensors

RANKS = "rank[0-9]*"


class KeptStates:
    """By document: the tapped states and the last ones, side by side as [T, (K+1)*H]. The first to come stay."""

    def __init__(self, folder: Path, target: Any, layer_ids: Sequence[int], gibibytes: float, rank: int = 0) -> None:
        self.layer_ids = tuple(layer_ids)
        self.dtype = target.dtype
        self.width = (len(layer_ids) + 1) * target.head.weight.shape[1]
        self.limit = gibibytes * 2**30  # of this rank's files
        made_by = [target.identity, str(self.dtype).removeprefix("torch."), *map(str, layer_ids)]
        self.folder = folder / "-".join(made_by)
        self.own_folder = self.folder / f"rank{rank}"
        for outdated in {path.parent for path in folder.glob(f"*/{RANKS}")} - {self.folder}:
            shutil.rmtree(outdated, ignore_errors=True)
        (self.folder / f"rank{rank}.bin").unlink(missing_ok=True)  # an earlier release's cache, in another format
        self.used = sum(file.stat().st_size for file in self.own_folder.glob("*.safetensors"))

    def add(self, tokens: Sequence[int], states: Tensor) -> None:
        """No block reads the state of a document's last token, and writing never makes it."""
        states = states[: len(tokens) - 1]
        if len(states) == 0 or self.used + states.nbytes > self.limit or self._find(tokens):
            return
        self.own_folder.mkdir(parents=True, exist_ok=True)
        file = self.own_folder / _file_name(tokens)
        with replacing(file) as draft:
            write_tensors(draft, {"states": states})
        self.used += file.stat().st_size

    def get(self, tokens: Sequence[int]) -> Tensor | None:
        """None for states that are not kept, or are damaged."""
        file = self._find(tokens)
        if file:
            with suppress(SafetensorError):
                states = dict(read_tensors(file))["states"]
                return F.pad(states, (0, 0, 0, 1))
        return None

    def share_that_fits(self, tokens: int) -> float:
        return min(1.0, self.limit / (tokens * self.width * self.dtype.itemsize))

    def _find(self, tokens: Sequence[int]) -> Path | None:
        name = _file_name(tokens)
        for rank_folder in sorted(self.folder.glob(RANKS)):
            if (rank_folder / name).is_file():
                return rank_folder / name
        return None


def _file_name(tokens: Sequence[int]) -> str:
    digest = hashlib.sha256(np.array(tokens[:-1], "<i8").tobytes()).hexdigest()
    return f"{digest[:32]}.safetensors"

"""Files that survive a power cut. Files of tensors hold a checksum, which shows when they are damaged."""

import json
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import NamedTemporaryFile

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import cached_file

FULL_DISK = "check that out_dir can be written and has room, then run again; nothing is lost"


def write_synced(file: Path, pieces: Iterable[bytes], mode: str = "wb") -> None:
    with file.open(mode) as stream:
        stream.writelines(pieces)
    _sync(file)


def write_private(file: Path, text: str) -> None:
    """Replace the file in one piece, with one that only its owner can read."""
    with NamedTemporaryFile(dir=file.parent, prefix=f".{file.name}.", delete=False) as stream:
        draft = Path(stream.name)
    try:
        write_synced(draft, [text.encode(errors="surrogateescape")])
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    checksum = sum(map(_checksum, tensors.values()))
    try:
        save_file(tensors, path, {"format": "pt", "crc32_sum": str(checksum)})
    except SafetensorError as error:  # a full disk, for one
        raise OSError(error) from error
    _sync(path)


def read_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Ends in a SafetensorError if the file is damaged. Other programs' files have no checksum."""
    with safe_open(path, "pt") as file:
        expected = (file.metadata() or {}).get("crc32_sum")
        checksum = 0
        for name in file.keys():  # noqa: SIM118
            tensor = file.get_tensor(name).clone()  # a memory map would change if the file were overwritten
            if expected:
                checksum += _checksum(tensor)
            yield name, tensor
    if expected and expected != str(checksum):
        raise SafetensorError(f"{path.name} does not match its checksum")


def safetensors_paths(name_or_dir: str) -> list[str]:
    """The weights' one file or their shards, in a folder or on the hub. Empty if there is no such checkpoint."""
    whole = cached_file(name_or_dir, "model.safetensors", _raise_exceptions_for_missing_entries=False)
    if whole:
        return [whole]
    index = cached_file(name_or_dir, "model.safetensors.index.json", _raise_exceptions_for_missing_entries=False)
    if not index:
        return []
    shards = set(json.loads(Path(index).read_bytes())["weight_map"].values())
    return [str(cached_file(name_or_dir, shard)) for shard in sorted(shards)]


def _sync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data)

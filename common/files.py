"""Files that survive a power cut. Files of tensors hold a checksum, which shows when they are damaged."""

import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import cached_file
from transformers.utils.hub import get_checkpoint_shard_files

FULL_DISK = "check that out_dir can be written and has room, then run again; nothing is lost"
DRAFT = ".draft-"  # how the folder of a write in progress is named, which a kill leaves behind


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft to write to, which then takes the place of `path`. After an error `path` is as it was.

    If `path` is a folder, the draft is an empty one. Its files then move into `path`, whose other files stay.
    """
    is_folder = path.is_dir()
    folder = path if is_folder else path.parent
    with TemporaryDirectory(prefix=DRAFT, dir=folder) as scratch:  # a rename cannot cross file systems
        yield Path(scratch) if is_folder else Path(scratch, path.name)
        files = sorted(Path(scratch).iterdir())
        files.sort(key=lambda file: file.suffix == ".json")  # a config goes last, as it says that the rest is there
        for file in files:
            _sync(file)
        for file in files:
            file.replace(folder / file.name)


def write_synced(file: Path, pieces: Iterable[bytes], mode: str = "wb") -> None:
    with file.open(mode) as stream:
        stream.writelines(pieces)
    _sync(file)


def write_private(file: Path, text: str) -> None:
    """Replace the file in one piece, with one that only its owner can read."""
    with replacing(file) as draft:
        draft.touch(mode=0o600)
        draft.write_bytes(text.encode(errors="surrogateescape"))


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
    shards, _ = get_checkpoint_shard_files(name_or_dir, index)
    return shards


def _sync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data)

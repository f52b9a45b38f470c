"""Files that survive a power cut. Those of tensors hold a checksum, and so show when they have not."""

import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor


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
        checksum, expected = 0, (file.metadata() or {}).get("crc32_sum")
        for name in file.keys():  # noqa: SIM118
            tensor = file.get_tensor(name)
            checksum += _checksum(tensor) if expected else 0
            yield name, tensor
    if expected and expected != str(checksum):
        raise SafetensorError(f"{path.name} does not match its checksum")


def _sync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data)


FULL_DISK = "check that out_dir can be written and has room, then run again; nothing is lost"


def write_synced(file: Path, pieces: Iterable[bytes], mode: str = "wb") -> None:
    with file.open(mode) as stream:
        stream.writelines(pieces)
    _sync(file)

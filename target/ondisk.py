"""Leaving a large target's matrices in its checkpoint.

The CPU's fast path reads only packed copies, and in fp32 the originals would take twice the memory of all the rest.
So they stay on disk until `target.model` or training asks for them. A file that has changed by then is refused.
"""

import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn

from common.files import safetensors_paths
from common.messages import Refusal
from target.fast import can_fuse
from target.info import TargetInfo
from target.x86 import can_pack


class WeightFile:
    """A safetensors file that can be read for as long as it stays as it was."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.first_stamp = self._stamp()

    def names(self) -> list[str]:
        with safe_open(self.path, "pt") as file:
            return file.keys()

    def view(self, name: str) -> Tensor:
        """A memory map of a tensor, in its stored dtype. It takes memory only for as long as it lives."""
        self._check_unchanged()
        with safe_open(self.path, "pt") as file:
            return file.get_tensor(name)

    def read(self, name: str) -> Tensor:
        """An fp32 copy of a tensor, which no longer depends on the file."""
        tensor = self.view(name).to(torch.float32, copy=True)
        self._check_unchanged()
        return tensor

    def _stamp(self) -> tuple[int, ...]:
        status = os.stat(self.path)
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _check_unchanged(self) -> None:
        if not os.path.exists(self.path) or self._stamp() != self.first_stamp:
            raise Refusal(
                f"{self.path} was changed or deleted while the target still needed it: load the target again. "
                "After target.load_weights() it needs its files no more"
            )


class OnDisk(nn.Module):
    """A linear layer in fp32 that reads its weight for each use."""

    def __init__(self, file: WeightFile, key: str, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.file = file
        self.key = key
        self.bias = bias

    @property
    def weight(self) -> Tensor:
        """In its stored dtype, which most often has 16 bits."""
        return self.file.view(self.key)

    def forward(self, x: Tensor) -> Tensor:
        slices = self.weight.split(256)  # so that each conversion to fp32 stays within the CPU's cache
        output = torch.cat([F.linear(x, rows.float()) for rows in slices], dim=-1)
        return output if self.bias is None else output + self.bias

    def in_memory(self) -> nn.Linear:
        """The ordinary layer that this one stands for."""
        weight = self.file.read(self.key)
        linear: Any = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        linear.weight = nn.Parameter(weight, requires_grad=False)
        linear.bias = self.bias
        return linear.train(self.training)


def files_to_leave(info: TargetInfo, device: torch.device, dtype: torch.dtype) -> dict[str, WeightFile]:
    """The file of each tensor, by name. Empty unless the target is large and all its layers will be packed."""
    will_pack = dtype == torch.float32 and can_pack(torch.empty(0, device=device)) and can_fuse(info.whole_config)
    is_adapter = info.base != info.name
    if not will_pack or is_adapter or not info.is_large:
        return {}
    files = [WeightFile(path) for path in safetensors_paths(info.name)]
    return {name: file for file in files for name in file.names()}


def leave_on_disk(model: Any, files: dict[str, WeightFile]) -> None:
    """Swap the body's linear layers for OnDisk ones, and read the other weights in fp32."""
    for name, layer in list(model.model.named_modules(prefix="model")):
        if type(layer) is nn.Linear:
            key = f"{name}.weight"
            model.set_submodule(name, OnDisk(files[key], key, layer.bias))
    for name, parameter in model.named_parameters():
        parameter.data = files[name].read(name)
    model.config.dtype = torch.float32


def is_on_disk(model: nn.Module) -> bool:
    return any(isinstance(layer, OnDisk) for layer in model.modules())


def left_on_disk(model: nn.Module) -> Iterator[Tensor]:
    """The weights that `model.parameters()` lacks."""
    return (layer.weight for layer in model.modules() if isinstance(layer, OnDisk))


@torch.inference_mode(False)  # the weights outlive the caller's inference mode, and may be edited
def bring_in(model: nn.Module) -> None:
    """Undo `leave_on_disk`."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, OnDisk):
            model.set_submodule(name, layer.in_memory())

"""Decoding on the fast path reads only packed weights. So a large target's own stay in its checkpoint until they are
asked for, through `target.model` or by training. In fp32 they would take twice the memory of all the rest.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn
from transformers.utils import cached_file

from target.fast import can_fuse
from target.info import TargetInfo, read_json
from target.x86 import can_pack


class OnDisk(nn.Module):
    """A linear layer in fp32 that reads its weight for each use."""

    def __init__(self, file: str, key: str, bias: Tensor | None) -> None:
        super().__init__()
        self.file, self.key, self.bias = file, key, bias

    @property
    def weight(self) -> Tensor:
        """As it is stored: most often in 16 bits."""
        return _read(self.file, self.key)

    def forward(self, x: Tensor) -> Tensor:
        slices = self.weight.split(256)  # each is widened within the CPU's cache
        output = torch.cat([F.linear(x, rows.float()) for rows in slices], dim=-1)
        return output if self.bias is None else output + self.bias


def _read(file: str, key: str) -> Tensor:
    """A view of the file, which takes memory only for as long as it lives."""
    with safe_open(file, "pt") as opened:
        return opened.get_tensor(key)


def files_to_leave(info: TargetInfo, device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    """The file of each tensor, if this is such a target."""
    config = info.whole_config
    fast = dtype == torch.float32 and can_pack(torch.empty(0, device=device)) and can_fuse(config)
    if not (fast and info.base == info.name and info.is_large):
        return {}
    if whole := cached_file(info.name, "model.safetensors", _raise_exceptions_for_missing_entries=False):
        with safe_open(whole, "pt") as opened:
            return dict.fromkeys(opened.keys(), whole)
    shards = read_json(info.name, "model.safetensors.index.json").get("weight_map", {})
    paths: Any = {shard: cached_file(info.name, shard) for shard in set(shards.values())}
    return {key: paths[shard] for key, shard in shards.items()}


def leave_on_disk(model: Any, files: dict[str, str]) -> None:
    """Make it an fp32 model, whichever dtype it was loaded in."""
    for name, layer in list(model.model.named_modules(prefix="model")):
        if type(layer) is nn.Linear:
            model.set_submodule(name, OnDisk(files[f"{name}.weight"], f"{name}.weight", layer.bias))
    for name, parameter in model.named_parameters():
        parameter.data = _read(files[name], name).to(torch.float32, copy=True)
    model.config.dtype = torch.float32


def is_on_disk(model: Any) -> bool:
    return any(isinstance(layer, OnDisk) for layer in model.modules())


def left_on_disk(model: Any) -> Iterator[Tensor]:
    return (layer.weight for layer in model.modules() if isinstance(layer, OnDisk))


@torch.inference_mode(False)
def bring_in(model: Any) -> None:
    for name, layer in list(model.named_modules()):
        if isinstance(layer, OnDisk):
            weight = nn.Parameter(layer.weight.float(), requires_grad=False)
            linear: Any = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
            linear.weight, linear.bias = weight, layer.bias
            model.set_submodule(name, linear.train(layer.training))

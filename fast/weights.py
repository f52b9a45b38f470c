"""Linear layers that multiply in kernel.c, and loading a model whose matrices stay in the checkpoint's 16 bits.

In fp32 such a model would take twice the memory, for weights that the kernel never reads. So it is widened only when
`target.model` is asked for. A large one is not even copied out of its files, which would double the time to start.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn

from common.devices import cpu_has
from common.files import safetensors_paths
from common.messages import Refusal
from fast.build import NoKernel
from fast.kernel import library, product
from target.info import TargetInfo

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")  # kernel.c has their whole pass
FEW_ROWS = 16  # up to here, the kernel beats even native bf16 products


def has_native_products(dtype: torch.dtype) -> bool:
    """Whether PyTorch multiplies in this dtype with instructions that are at least twice as fast as fp32's."""
    return dtype == torch.bfloat16 and cpu_has("avx512_bf16")


class MappedFile:
    """A map outlives its file's deletion or replacement, but would show whatever is written into the file itself."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.first = os.stat(path)

    def check(self) -> None:
        with suppress(FileNotFoundError):
            now = os.stat(self.path)
            was_written = (now.st_size, now.st_mtime_ns) != (self.first.st_size, self.first.st_mtime_ns)
            if was_written and os.path.samestat(now, self.first):
                raise Refusal(f"{self.path} was overwritten while the target was reading it: load the target again")


class KernelLinear(nn.Linear):
    """Its weight may have fewer bits than its inputs and outputs."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, file: MappedFile | None = None) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.float(), requires_grad=False))
        self.file = file  # if the weight is a map of it

    def forward(self, x: Tensor) -> Tensor:
        self.check_file()
        if has_native_products(x.dtype) and x.numel() > FEW_ROWS * self.in_features:
            return F.linear(x, self.weight, None if self.bias is None else self.bias.to(x.dtype))
        return product(x.float().contiguous(), self.weight, self.bias).to(x.dtype)

    def check_file(self) -> None:
        if self.file:
            self.file.check()

    @torch.inference_mode(False)  # the weight outlives the caller's inference mode, and may be edited
    def widen(self) -> None:
        """Become the ordinary fp32 layer that this one stands for."""
        self.check_file()
        self.weight = nn.Parameter(self.weight.float(), requires_grad=False)
        del self.file
        self.__class__ = nn.Linear  # type: ignore[assignment]


def load_narrow(info: TargetInfo, from_pretrained: Callable[..., Any]) -> Any:
    """The model in fp32, but for its layers' 16-bit matrices. None if it has to be loaded in the usual way."""
    is_adapter = info.base != info.name
    if is_adapter or info.whole_config.model_type not in FAMILIES:
        return None
    try:
        library()
    except NoKernel:  # the target will say so
        return None

    stored: dict[str, Tensor] = {}  # maps, which take no memory until they are read
    file_of = {}
    for file in map(MappedFile, safetensors_paths(info.name)):
        with safe_open(file.path, "pt") as opened:
            for name in opened.keys():  # noqa: SIM118
                stored[name] = opened.get_tensor(name)
                file_of[name] = file
    if not any(tensor.itemsize == 2 for tensor in stored.values()):
        return None
    model = from_pretrained(info, dtype="auto")  # maps them too, but rounds those that its config does not expect
    if not all(name in stored for name, _ in model.named_parameters()):  # as when transformers has renamed them
        return None

    narrow = {}
    for name, layer in model.model.named_modules(prefix="model"):
        if type(layer) is nn.Linear and stored[f"{name}.weight"].itemsize == 2:
            narrow[f"{name}.weight"] = layer
    for name, parameter in model.named_parameters():
        if name not in narrow:
            parameter.data = stored[name].to(torch.float32, copy=True)
    for name, layer in narrow.items():
        if info.is_large:
            stand_in = KernelLinear(stored[name], layer.bias, file_of[name])
        else:
            stand_in = KernelLinear(stored[name].clone(), layer.bias)
        model.set_submodule(name.removesuffix(".weight"), stand_in)
    model.config.dtype = torch.float32
    return model

"""Linear layers that multiply in kernel.c, and loading a model whose matrices stay in the checkpoint's 16 bits.

In fp32 such a model would take twice the memory, for weights that the kernel never reads. So it is widened only when
`target.model` is asked for.
"""

from collections.abc import Callable
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from common.files import safetensors_paths
from fast.build import NoKernel
from fast.kernel import library, product
from target.info import TargetInfo

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")  # kernel.c has their whole pass


class KernelLinear(nn.Linear):
    """Its weight may have fewer bits than its inputs and outputs."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.float(), requires_grad=False))

    def forward(self, x: Tensor) -> Tensor:
        return product(x.float().contiguous(), self.weight, self.bias).to(x.dtype)

    @torch.inference_mode(False)  # the weight outlives the caller's inference mode, and may be edited
    def widen(self) -> None:
        """Become the ordinary fp32 layer that this one stands for."""
        self.weight = nn.Parameter(self.weight.float(), requires_grad=False)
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

    file_of = {}
    for path in safetensors_paths(info.name):
        with safe_open(path, "pt") as file:
            file_of |= dict.fromkeys(file.keys(), path)
    model = from_pretrained(info, dtype="auto")  # in the files' own dtype the weights are mapped, and not read
    if not all(name in file_of for name, _ in model.named_parameters()):  # as when transformers has renamed them
        return None

    def read(name: str, dtype: torch.dtype | None = None) -> Tensor:
        """A copy, which does not depend on the file. The map is closed each time, as it counts as memory too."""
        with safe_open(file_of[name], "pt") as file:
            return file.get_tensor(name).to(dtype, copy=True)

    linears = {name: layer for name, layer in model.model.named_modules(prefix="model") if type(layer) is nn.Linear}
    for name, parameter in model.named_parameters():
        is_matrix = name.removesuffix(".weight") in linears
        parameter.data = read(name, None if is_matrix else torch.float32)
    for name, layer in linears.items():
        if layer.weight.itemsize == 2:
            model.set_submodule(name, KernelLinear(layer.weight.data, layer.bias))
        else:
            layer.float()
    model.config.dtype = torch.float32
    return model

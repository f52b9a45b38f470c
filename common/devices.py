"""Which device and dtype to use, and what they can do."""

import gc
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from common.messages import Refusal, say

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def pick_device(name: str | torch.device) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    lacks_a_driver = accelerator.type == "cpu" and torch.backends.cuda.is_built()
    advice = f"check the driver with nvidia-smi, which must support CUDA {torch.version.cuda} for this build of torch"
    if name == "auto":
        if lacks_a_driver:
            say(f"PyTorch finds no working GPU, so this runs on the CPU: {advice}, or set device to cpu")
        return accelerator
    if str(name).startswith("cuda") and accelerator.type == "cpu":
        advice = advice if lacks_a_driver else "this build of torch has no CUDA, so install one that has"
        raise Refusal(f"device {name} is not available: {advice}, or set device to cpu")
    numbered = [f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count())]
    if str(name) not in ("cpu", accelerator.type, *numbered):
        raise Refusal(f"device {name} is not available: use auto or {accelerator.type}")
    return torch.device(name)


def pick_dtype(name: str | torch.dtype, device: torch.device) -> torch.dtype:
    """`auto` is bf16 on a GPU that has it natively. Else it is fp32, since some models overflow in fp16."""
    if name == "auto":
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32
    if name not in (*DTYPES, *DTYPES.values()):
        raise Refusal(f"unknown dtype {name}: use auto, {', '.join(DTYPES)}")
    return DTYPES[name] if isinstance(name, str) else name


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to the device, and on CUDA do not wait. Elsewhere such a copy can read memory that is already freed."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def cpu_has(feature: str) -> bool:
    return hasattr(torch.cpu, "get_capabilities") and bool(torch.cpu.get_capabilities().get(feature))


def has_values(tensor: Tensor) -> bool:
    """False in a dry run, where there are only shapes."""
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def release_memory() -> None:
    """Or CUDA's allocator keeps it in pieces of sizes that training has no use for."""
    gc.collect()
    torch.cuda.empty_cache()


def free_memory(device: torch.device) -> int:
    """Of a GPU, in bytes. What PyTorch's allocator holds and does not use counts as free."""
    unreserved, _ = torch.cuda.mem_get_info(device)
    return unreserved + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def argmax(logits: Tensor) -> Tensor:
    """Over the last dimension. On a CPU this is several times as fast as torch's own."""
    return logits.max(-1).indices


def matmul(first: Tensor, second: Tensor) -> Tensor:
    """`first @ second`. On CUDA, torch gives a batch of outer products to Triton, which needs a C compiler."""
    return first * second if first.shape[-1] == 1 else first @ second


def without_cudnn(device: torch.device) -> AbstractContextManager:
    """cuDNN's attention builds a plan for every new length, and our lengths change with every pass."""
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(others) if device.type == "cuda" else nullcontext()


def sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
    with without_cudnn(query.device):
        return F.scaled_dot_product_attention(query, key, value, mask, **options)

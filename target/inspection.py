"""Whether a layer is just its weights. One that is quantised, adapted or hooked has to be called."""

import hashlib
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from common.devices import has_values

STOCK = ("torch.nn.modules.", "transformers.models.", "transformers.activations", "transformers.pytorch_utils")
PLAIN = (*STOCK, f"{__package__}.ondisk")  # ours differ from nn.Linear only in where the weight lies


def is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter, FakeTensor) and tensor.is_floating_point() and tensor.itemsize > 1


def is_quantised(model: Any) -> bool:
    return bool(getattr(model.config, "quantization_config", None)) or not all(map(is_ordinary, model.parameters()))


def hooks_of(module: nn.Module) -> list[Callable]:
    """All but those that transformers leaves behind to record outputs."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return [hook for hook in hooks if not getattr(hook, "__module__", "").startswith("transformers.")]


def is_plain(module: nn.Module) -> bool:
    """Whether it is made of PyTorch's and transformers' own layers, untouched."""
    return all(map(is_ordinary, module.parameters())) and all(
        type(part).__module__.startswith(PLAIN) and "forward" not in vars(part) and not hooks_of(part)
        for part in module.modules()
    )


def plain_head(model: Any) -> Any:
    """The head as a matrix, which a drafter can borrow and slice. Any linear layer shows it on the unit vectors."""
    head, width = model.get_output_embeddings(), model.config.get_text_config().hidden_size
    if is_plain(head):
        return head
    outputs = head(torch.eye(width + 1, width, dtype=model.dtype, device=model.device))  # the last input is zero
    plain: Any = nn.Linear(width, outputs.shape[1], bias=False, device="meta")
    plain.weight = nn.Parameter((outputs[:-1] - outputs[-1]).T.contiguous(), requires_grad=False)
    plain.bias = nn.Parameter(outputs[-1].clone(), requires_grad=False) if outputs[-1].any() else None
    return plain


def plain_embedding(model: Any) -> Any:
    """A layer whose weight is the embedding's rows, before any scaling."""
    embedding = model.get_input_embeddings()
    if is_plain(embedding):
        return embedding
    rows = embedding(torch.arange(model.config.get_text_config().vocab_size, device=model.device))
    scale = next((part.embed_scale for part in embedding.modules() if hasattr(part, "embed_scale")), 1)
    return nn.Embedding.from_pretrained(rows / scale)


# ---------------------------------------------------------------------------------------------------------------------
# Telling when a model has changed, so that nothing made from it is used afterwards.


@torch.no_grad()
def weights_checksum(tensors: Iterable[Tensor]) -> int:
    """A number that changes with the tensors. It reads them once, at about the cost of a pass over one token.

    PyTorch's own count of edits is not enough: fused optimisers and writes through `.data` leave it as it was.
    """
    marks, products = [], []
    for tensor in tensors:
        marks.append((id(tensor), tensor.shape, tensor.dtype, tensor.is_inference() or tensor._version))
        if is_ordinary(tensor) and has_values(tensor):
            rows = tensor.flatten(0, -2) if tensor.ndim > 1 else tensor.reshape(-1, 1)
            products.append(rows @ _probe(rows.shape[1], rows.dtype, rows.device))
    return hash((*marks, torch.cat(products).float().numpy(force=True).tobytes() if products else b""))


@cache
def _probe(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return (1 + torch.rand(size, generator=torch.Generator().manual_seed(0), device="cpu")).to(device, dtype)


@torch.no_grad()
def outline(model: Any) -> int:
    """A number that changes with all but the weights' values: modules, hooks, and settings such as an adapter's."""
    marks: list[Any] = [(id(tensor), tensor.dtype, tensor.device) for tensor in model.parameters()]
    for module in model.modules():
        settings = [value for name, value in vars(module).items() if name not in _TORCH_OWN and "hook" not in name]
        marks += [id(module), module.training, repr([value for value in settings if isinstance(value, _SIMPLE)])]
        marks += [id(value) for value in (*settings, *hooks_of(module)) if callable(value)]
    if any(map(hooks_of, model.modules())):  # a hook may read anything, so only a pass tells what it does now
        marks.append(model(input_ids=torch.arange(2, device=model.device)[None]).logits.float().norm().item())
    return hash(tuple(marks))


_TORCH_OWN, _SIMPLE = set(vars(nn.Module())), (int, float, str, list, dict)


def digest(tensors: Iterable[Tensor]) -> str:
    """A name for weights that holds in any process, order and dtype: a hash of each row's first numbers, in bf16."""
    hashes = []
    for tensor in tensors:
        if hasattr(tensor, "__tensor_flatten__"):  # a quantised tensor that is made of plain ones
            hashes.append(digest(getattr(tensor, part) for part in tensor.__tensor_flatten__()[0]))
        else:
            sample = tensor.data[..., :4] if tensor.ndim > 1 else tensor.data
            hashes.append(hashlib.sha256(sample.bfloat16().float().numpy(force=True).tobytes()).hexdigest())
    return hashlib.sha256("".join(sorted(hashes)).encode()).hexdigest()[:16]

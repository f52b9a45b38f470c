"""Questions to a loaded model, for code that copies its weights or stands in for its layers.

Is a layer plain, so that its weights say all about it? One that is quantised, adapted or hooked has to be called.
And has the model changed, so that the copies and caches which were made from it are stale?
"""

import hashlib
import sys
from collections.abc import Callable, Container, Iterable
from dataclasses import is_dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from transformers import PreTrainedConfig, PreTrainedModel

from common.devices import has_values

# ---------------------------------------------------------------------------------------------------------------------
# Is it plain?

PLAIN_PACKAGES = ("torch.nn.modules.", "transformers.models.", "transformers.activations", "transformers.pytorch_utils")


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a tensor holds floats of 16 bits or more, and is of no quantisation library's own class."""
    return type(tensor) in (Tensor, nn.Parameter, FakeTensor) and tensor.is_floating_point() and tensor.itemsize > 1


def is_quantised(model: nn.Module) -> bool:
    if getattr(model.config, "quantization_config", None):
        return True
    return not all(map(is_ordinary, model.parameters()))


def hooks_of(module: nn.Module) -> list[Callable]:
    """A module's forward hooks, but for those that transformers leaves behind to record outputs."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return [hook for hook in hooks if not getattr(hook, "__module__", "").startswith("transformers.")]


def is_plain(module: nn.Module, also: type | None = None) -> bool:
    """Whether a module is made of PyTorch's and transformers' own layers, or of that kind, untouched."""
    for part in module.modules():
        is_foreign = not type(part).__module__.startswith(PLAIN_PACKAGES) and type(part) is not also
        is_patched = "forward" in vars(part)
        if is_foreign or is_patched or hooks_of(part):
            return False
    return all(map(is_ordinary, module.parameters()))


def plain_head(model: Any) -> Any:
    """The head as an nn.Linear, whose matrix a drafter can borrow and slice."""
    head = model.get_output_embeddings()
    if is_plain(head):
        return head
    # Any linear layer gives away its bias on the zero vector, and its weight on the unit vectors.
    width = model.config.get_text_config().hidden_size
    units_then_zero = torch.eye(width + 1, width, dtype=model.dtype, device=model.device)
    outputs = head(units_then_zero)  # [H + 1, V]
    bias = outputs[-1].clone()
    weight = (outputs[:-1] - bias).T.contiguous()
    linear = nn.Linear(width, len(bias), bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    if bias.any():
        linear.bias = nn.Parameter(bias, requires_grad=False)
    return linear


def plain_embedding(model: Any) -> Any:
    """A layer whose weight is the embedding's rows, before any scaling such as Gemma's."""
    embedding = model.get_input_embeddings()
    if is_plain(embedding):
        return embedding
    all_tokens = torch.arange(model.config.get_text_config().vocab_size, device=model.device)
    scales = (part.embed_scale for part in embedding.modules() if hasattr(part, "embed_scale"))
    return nn.Embedding.from_pretrained(embedding(all_tokens) / next(scales, 1))


def logit_bound_of(model: PreTrainedModel) -> float | None:
    """The bound c, if the model's logits are c * tanh(logits / c)."""
    if model.config.model_type == "gemma3":  # that wrapper leaves out its text model's cap
        return None
    return getattr(model.config.get_text_config(), "final_logit_softcapping", None)


def logit_scale_of(model: PreTrainedModel) -> float:
    """What the model multiplies its head's output by."""
    config = model.config.get_text_config()
    multiplier = getattr(config, "logit_scale", None) or getattr(config, "output_multiplier", None)
    multiplier = getattr(model, "logit_scale", multiplier) or 1  # Cohere's forward reads the model's own copy
    scaling = getattr(config, "logits_scaling", 1)
    if config.model_type == "hyperclovax":  # Granite and MiniCPM3 divide by the same key
        return multiplier * scaling
    return multiplier / scaling


def ignored_generation_mode(model: PreTrainedModel) -> str | None:
    """The mode that the generation config asks for, such as beam search, unless it picks tokens one by one."""
    mode = model.generation_config.get_generation_mode().value
    return None if mode in ("greedy_search", "sample", "assisted_generation") else mode


# ---------------------------------------------------------------------------------------------------------------------
# Has it changed?

TORCH_ATTRIBUTES = set(vars(nn.Module()))  # every module has these, and they are no settings
SETTING_TYPES = (int, float, str, list, tuple, dict)


_cache_checksums: WeakKeyDictionary = WeakKeyDictionary()  # for a drafter's cache, of what it was made with


def checksum(model: nn.Module, but: Container[Tensor] = frozenset()) -> int:
    """A number that changes with a model's weights, modules, code, hooks and settings. `but` are not read."""
    tensors = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor not in but]
    return hash((_outline(model), _weights_checksum(tensors)))


def drop_cache_if_edited(drafter: Any, target: Any) -> None:
    """Give the drafter a new cache if either model has changed. Whatever else is made from it is kept by its cache."""
    its_target = ref(drafter.target)  # a model may hold its drafter, and a strong reference would then keep both alive
    now = (checksum(drafter), target.checksum, its_target, drafter.target.checksum)
    if _cache_checksums.get(drafter.cache) != now:
        drafter.cache = type(drafter.cache)()
        _cache_checksums[drafter.cache] = now


@torch.no_grad()
def _weights_checksum(tensors: Iterable[Tensor]) -> int:
    """It reads the tensors once, at about the cost of a pass over one token.

    PyTorch's own count of edits is not enough: fused optimisers and writes through `.data` leave it as it was.
    """
    descriptions: list[object] = []
    products = []
    for tensor in tensors:
        is_read_whole = tensor.ndim == 1 and tensor.dtype == torch.float32  # longrope rewrites one in every pass
        edits = None if tensor.is_inference() or is_read_whole else tensor._version
        descriptions.append((id(tensor), tensor.shape, tensor.dtype, edits))
        if is_ordinary(tensor) and has_values(tensor):
            descriptions.append(tensor.data_ptr())  # a graph, or the kernel, needs each weight to stay where it is
            matrix = tensor.flatten(0, -2) if tensor.ndim > 1 else tensor.reshape(-1, 1)
            products.append(matrix @ _random_vector(matrix.shape[1], matrix.dtype, matrix.device))
    values = _as_bytes(torch.cat(products)) if products else b""
    return hash((*descriptions, values))


@cache
def _random_vector(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    rng = torch.Generator().manual_seed(0)
    return (1 + torch.rand(size, generator=rng, device="cpu")).to(device, dtype)


def _outline(model: nn.Module) -> int:
    """Of all but the weights' values: modules, their code, hooks, configs, and settings such as an adapter's."""
    facts: list[object] = [(id(tensor), tensor.dtype, tensor.device) for tensor in model.parameters()]
    configs: dict[int, PreTrainedConfig] = {}  # by id, since most modules share one
    for module in model.modules():
        facts += [id(module), type(module), module.training, *map(id, hooks_of(module))]
        for name, value in vars(module).items():
            if name in TORCH_ATTRIBUTES or "hook" in name:
                continue
            if isinstance(value, PreTrainedConfig):
                configs[id(value)] = value
            elif isinstance(value, SETTING_TYPES) or is_dataclass(value):
                facts.append((name, repr(value)))
            elif callable(value):
                facts.append(id(value))
    facts += [_describe_config(config) for config in configs.values()]
    kinds = dict.fromkeys(type(module) for module in model.modules())
    for kind in dict.fromkeys(base for each in kinds for base in each.__mro__ if base not in nn.Module.__mro__):
        code = [*vars(kind).items(), *vars(sys.modules[kind.__module__]).items()]  # its methods, and its file's
        facts += [id(value) for name, value in code if callable(value) and not name.startswith("__")]
    return hash(tuple(facts))


def _describe_config(config: PreTrainedConfig) -> str:
    """Every setting, private and nested ones included. A config's own repr is slow, and leaves some out."""
    settings = {
        name: _describe_config(value) if isinstance(value, PreTrainedConfig) else value
        for name, value in vars(config).items()
    }
    return repr(settings)


def digest(tensors: Iterable[Tensor]) -> str:
    """A hash of weights that holds in any process, order and dtype. It reads each row's first numbers, in bf16."""
    hashes = []
    for tensor in tensors:
        if hasattr(tensor, "__tensor_flatten__"):  # a quantised tensor that is made of plain ones
            part_names, _ = tensor.__tensor_flatten__()
            hashes.append(digest(getattr(tensor, name) for name in part_names))
        else:
            sample = tensor.data[..., :4] if tensor.ndim > 1 else tensor.data
            hashes.append(hashlib.sha256(_as_bytes(sample.bfloat16())).hexdigest())
    return hashlib.sha256("".join(sorted(hashes)).encode()).hexdigest()[:16]


def _as_bytes(tensor: Tensor) -> bytes:
    return tensor.float().numpy(force=True).tobytes()

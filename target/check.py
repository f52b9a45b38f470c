"""The check at load. A wrong tree pass fails silently, so ours is compared with the model's own forward.

Two random texts share their first four tokens. The model runs each text whole, and the decoder runs them as a tree:

    position     0  1  2   3     4  5    6  7
    text 0                    +- a  a
                 p  p  p   r -+
    text 1                    +- b  b    n  n        p: prefill   r, a, b: the tree   n: a pass after r b b is committed
"""

import sys
from typing import TYPE_CHECKING, Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor, nn
from transformers import DynamicCache

from common.devices import has_values
from common.messages import Refusal, refusing_errors
from target.decoder import Decoder
from target.history import History
from target.inspection import is_ordinary, is_quantised
from target.supported import DELTANET_FAMILIES, check_supported

if TYPE_CHECKING:  # it imports this file
    from target.target import Target

LENGTH = 8  # of each text
ROOT = 3  # the position of the tree's root, which is the last token that the texts share
TRIES = 3  # pairs of texts: a fault shows on every pair, and a near-tie between two experts on few
COARSE = 0.15  # the share of their spread by which logits may differ in 16 bits or fewer
TREE_DIFFERS = "a tree pass differs from its own forward. Use another family, or take off its hooks"
GPU_KERNEL_PACKAGES = {"fla": "flash-linear-attention", "causal_conv1d": "causal-conv1d"}  # by their modules' names


def forked_texts(model: Any, seed: int = 0) -> Tensor:
    """The two texts [2, LENGTH]."""
    highest = min(model.config.get_text_config().vocab_size, 2000)  # common tokens, past the special ones and bytes
    rng = torch.Generator().manual_seed(seed)
    texts = torch.randint(highest // 2, highest, (2, LENGTH), generator=rng, device="cpu")
    texts[1, : ROOT + 1] = texts[0, : ROOT + 1]
    return texts.to(model.device)


def own_logits(model: Any) -> Tensor:
    """The model's logits on the two texts. No code of ours runs here, so an error is not the tree's fault."""
    with refusing_errors(f"cannot use {model.name_or_path} as a target: {_why_forward_may_fail(model)}"):
        return model(input_ids=forked_texts(model), use_cache=False).logits


def _why_forward_may_fail(model: Any) -> str:
    packages = [package for module, package in GPU_KERNEL_PACKAGES.items() if sys.modules.get(module)]
    has_deltanet = model.config.get_text_config().model_type in DELTANET_FAMILIES
    picks_kernels_by_device = Version(transformers.__version__) >= Version("5.27")
    if packages and has_deltanet and model.device.type != "cuda" and not picks_kernels_by_device:
        return (
            f"transformers {transformers.__version__} calls the GPU kernels of {' and '.join(packages)} even on "
            f"{model.device.type}. Run pip install 'transformers>=5.27', or pip uninstall {' '.join(packages)}"
        )
    return f"its own forward fails in transformers, on {model.device.type} in {model.dtype}"


class Reference(dict[int, Tensor]):
    """`reference[seed]` is the head on the last hidden states that the model's own body gives for that seed's texts."""

    def __init__(self, body: Any, head: Any) -> None:
        self.body = body
        self.head = head

    @torch.no_grad()
    def __missing__(self, seed: int) -> Tensor:
        hidden = self.body(input_ids=forked_texts(self.body, seed), use_cache=False).last_hidden_state
        self[seed] = self.head(hidden)
        return self[seed]


def check_target(target: "Target", decoder: Decoder, logits: Tensor, reference: Reference) -> None:
    """Refuse the target unless head(last_hidden) matches its `own_logits`, and its windows are what its masks say."""
    check_supported(target.name, target.whole_config)  # again, as the config may have been edited
    teacher = target.softcap(reference[0])
    if not logits.isfinite().all():
        reason = f"its logits are not finite in {target.dtype}. Use float32, or other weights"
    elif not close(teacher, logits, _teacher_tolerance(target._model.get_output_embeddings(), target.dtype)):
        reason = "its logits are not its head's on its last hidden states. Use another family, or a LoRA adapter"
    elif _has_unmasked_window(target, decoder):
        reason = "generate heeds its sliding_window, and its attention does not. Take that key out of config.json"
    else:
        return
    raise Refusal(f"cannot use {target.name} as a target: {reason}")


def _teacher_tolerance(head: nn.Module, dtype: torch.dtype) -> float:
    if not all(map(is_ordinary, head.parameters())):
        dtype = torch.bfloat16  # NF4's kernel can round an fp32 model's logits
    return max(1e-4, 4 * torch.finfo(dtype).eps)


def _has_unmasked_window(target: "Target", decoder: Decoder) -> bool:
    """Whether transformers' KV cache drops old tokens that the model's attention masks would let it see."""
    cache_windows = {getattr(layer, "sliding_window", None) for layer in DynamicCache(config=target.body.config).layers}
    mask_windows = {getattr(cache, "window", None) for cache in decoder.caches}
    return any(window < target.max_length for window in cache_windows - mask_windows if window)


def close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether logits differ by less than this share of their spread."""
    if actual.shape != expected.shape:
        return False
    error = (_centred(actual) - _centred(expected)).norm()
    return bool(error <= tolerance * _centred(expected).norm())


def rounding_tolerance(like: Tensor) -> float:
    """For `close`, between two ways to compute the same numbers in this tensor's dtype and on its device."""
    if like.dtype != torch.float32:
        return COARSE
    return 1e-4 if like.device.type == "cpu" else 1e-2  # a GPU may run fp32 products in TF32


def _centred(logits: Tensor) -> Tensor:
    return logits.float() - logits.float().mean(-1, keepdim=True)


@torch.no_grad()
def tree_pass_agrees(decoder: Decoder, reference: Reference) -> bool:
    """Whether a prefill, a tree and a pass after its commit give the model's logits, as far as rounding allows."""
    weight = reference.head.weight
    if not has_values(weight):
        return True
    tolerance = COARSE if is_quantised(reference.body) else rounding_tolerance(weight)
    for seed in range(TRIES):
        ours, theirs = _logits_both_ways(decoder, forked_texts(reference.body, seed), reference[seed])
        if close(ours, theirs, tolerance):
            return True
    return False


def _logits_both_ways(decoder: Decoder, texts: Tensor, text_logits: Tensor) -> tuple[Tensor, Tensor]:
    """The decoder's logits at r, a, b and n in the picture above, and the same rows of the model's `text_logits`."""
    text_of_node = texts.new_tensor([0, 0, 1, 0, 1])  # the nodes are r, a, b, a, b
    positions = ROOT + texts.new_tensor([0, 1, 1, 2, 2])
    path_of_text_1 = texts.new_tensor([0, 2, 4])
    after_tree = ROOT + len(path_of_text_1)
    on_same_path = (text_of_node[:, None] == text_of_node) | (positions == ROOT)
    ancestors = on_same_path & (positions[:, None] >= positions)

    decoder.resize(2 * LENGTH)
    history = History(decoder)
    text = texts[1].tolist()
    list(history.prefill(text[:ROOT]))  # a generator, which has to be run
    tokens = texts[text_of_node, positions]
    tree_hidden = decoder(tokens[None], positions[None], ancestors, slice(1), ROOT + len(tokens))[0]
    decoder.commit(path_of_text_1)
    history.extend(text[ROOT:after_tree])
    later_hidden = list(history.prefill(text, reuse=after_tree))
    decoder.resize(0)

    ours = decoder.head(torch.cat([tree_hidden, *later_hidden]))
    theirs = torch.cat([text_logits[text_of_node, positions], text_logits[1, after_tree:]])
    return ours, theirs

"""A wrong tree pass fails silently. So ours is compared with the model's own forward, on two short texts that fork."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from common.devices import has_values
from common.messages import Refusal
from target.inspection import is_ordinary, is_quantised
from target.ondisk import is_on_disk

ROOT, LENGTH = 3, 8  # the texts share their tokens up to the root of the tree
TRIES = 3  # a fault shows on every text, and a near-tie between two experts on few
TREE_DIFFERS = "a tree pass differs from its own forward. Use another family, or take off its hooks"


def forked_texts(model: Any, seed: int = 0) -> Tensor:
    common = min(model.config.get_text_config().vocab_size, 2000)
    texts = torch.randint(common // 2, common, (2, LENGTH), generator=torch.Generator().manual_seed(seed), device="cpu")
    texts[1, : ROOT + 1] = texts[0, : ROOT + 1]
    return texts.to(model.device)


def own_logits(model: Any) -> Tensor:
    return model(input_ids=forked_texts(model), use_cache=False).logits


class Reference(dict):
    """By the seed of the texts: the head on the last hidden states of the model's own layers. Each is made once."""

    def __init__(self, body: Any, head: Any) -> None:
        self.body, self.head = body, head

    @torch.no_grad()
    def __missing__(self, seed: int) -> Tensor:
        self[seed] = self.head(self.body(input_ids=forked_texts(self.body, seed), use_cache=False).last_hidden_state)
        return self[seed]


def check_target(target: Any, decoder: Any, logits: Tensor, reference: Reference) -> None:
    """Refuse it unless its teacher gives these, its `own_logits`, and the decoder's tree pass agrees with that.

    Weights on disk are too slow to try a tree on. Such a target's tree pass is checked when it is packed.
    """
    teacher = target.cap(reference[0])
    cropped = {getattr(layer, "sliding_window", None) for layer in DynamicCache(config=target.body.config).layers}
    masked = {getattr(cache, "window", None) for cache in decoder.caches}
    ordinary_head = all(map(is_ordinary, target._model.get_output_embeddings().parameters()))
    coarsest = target.dtype if ordinary_head else torch.bfloat16  # NF4's kernel can round an fp32 model's logits
    if not logits.isfinite().all():
        reason = f"its logits are not finite in {target.dtype}. Use float32, or other weights"
    elif not close(teacher, logits, max(1e-4, 4 * torch.finfo(coarsest).eps)):
        reason = "its logits are not its head's on its last hidden states. Use another family, or a LoRA adapter"
    elif any(window and window < target.max_length for window in cropped - masked):
        reason = "generate heeds its sliding_window, and its attention does not. Take that key out of config.json"
    elif not (is_on_disk(target.body) or tree_pass_agrees(decoder, reference)):
        reason = TREE_DIFFERS
    else:
        return
    raise Refusal(f"cannot use {target.name} as a target: {reason}")


def close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether logits differ by less than this share of their spread."""
    actual, expected = (logits.float() - logits.float().mean(-1, keepdim=True) for logits in (actual, expected))
    return actual.shape == expected.shape and bool((actual - expected).norm() <= tolerance * expected.norm())


@torch.no_grad()
def tree_pass_agrees(decoder: Any, reference: Reference) -> bool:
    """Whether a prefill, a tree and a pass after its commit give the model's logits, as far as rounding allows."""
    body, head = reference.body, reference.head
    tolerance = 1e-4 if head.weight.device.type == "cpu" else 1e-2  # a GPU may run fp32 products in TF32
    if head.weight.dtype != torch.float32 or is_quantised(body):
        tolerance = 0.15
    pairs = (_both_ways(decoder, forked_texts(body, seed), reference[seed]) for seed in range(TRIES))
    return not has_values(head.weight) or any(close(*pair, tolerance) for pair in pairs)


def _both_ways(decoder: Any, texts: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
    branch, places = texts.new_tensor([0, 0, 1, 0, 1]), ROOT + texts.new_tensor([0, 1, 1, 2, 2])  # of each node
    ancestors = (places[:, None] >= places) & ((branch[:, None] == branch) | (places == ROOT))
    decoder.resize(2 * LENGTH)
    list(decoder.prefill(texts[1, :ROOT]))
    tree = decoder(texts[branch, places][None], places[None], ancestors, slice(1), ROOT + len(places))[0]
    decoder.commit(texts.new_tensor([0, 2, 4]))
    ours = torch.cat([tree, *decoder.prefill(texts[1, ROOT + 3 :], start=ROOT + 3)])
    decoder.resize(0)
    return decoder.head(ours), torch.cat([theirs[branch, places], theirs[1, ROOT + 3 :]])

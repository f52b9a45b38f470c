"""The fast path on x86 CPUs: a twin of the target's body, with packed weights and fewer calls."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from target.attention import TreePass
from target.inspection import is_plain
from target.x86 import packed

FUSABLE = ("llama", "mistral", "qwen2", "qwen3")  # the families whose layers FusedLayer restates
PACKERS = 4  # threads at most, as each holds a few copies of a matrix


class Packs(dict):
    """The packed copies of one model's layers. They are slow to make, so all its decoders share them."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def of(self, *linears: Any, gain: Tensor | float = 1.0, order: Any = slice(None)) -> nn.Module:
        """One product for layers that read the same input times `gain`, with its outputs in this order."""
        if linears not in self:
            weights = [each.weight.T if isinstance(each, Conv1D) else each.weight for each in linears]  # GPT-2's
            weight = weights[0] if len(weights) == 1 else torch.cat(weights)
            bias = None if linears[0].bias is None else torch.cat([each.bias for each in linears])[order]
            del weights
            self[linears] = packed(weight[order], bias, gain, self.dtype)
        return self[linears]


def can_fuse(config: Any) -> bool:
    return config.model_type in FUSABLE and config.hidden_act == "silu"


def speed_up(body: Any, original: Any, head: Any, packs: Packs) -> nn.Module:
    """Fuse and pack what is plain in a twin of the original body. Returns the packed head."""

    def fuse(index: int) -> None:
        if is_plain(original.layers[index]):
            body.layers[index] = FusedLayer(body.layers[index], body.config, packs)

    with ThreadPoolExecutor(min(PACKERS, torch.get_num_threads())) as pool:  # FBGEMM packs on one thread
        packed_head = pool.submit(packs.of, head)
        if can_fuse(body.config):
            list(pool.map(fuse, range(len(body.layers))))
    pack_linears(body, packs)
    return packed_head.result()


def pack_linears(module: nn.Module, packs: Packs) -> None:
    """Swap every plain linear layer under the module for a packed copy."""
    for name, child in module.named_children():
        if type(child) in (nn.Linear, Conv1D) and is_plain(child):
            setattr(module, name, packs.of(child))
        elif not hasattr(child, "weight"):  # an adapter that stands for a layer reads its parts' weights
            pack_linears(child, packs)


class FusedLayer(nn.Module):
    """A Llama-style layer in far fewer calls. At this size a call costs about as much as its arithmetic.

    RoPE turns each number of a head's first half with one of its second. Here the two come out side by side, in
    queries and keys alike, so that the turn is one product of complex numbers.
    """

    def __init__(self, layer: Any, config: Any, packs: Packs) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self.cache, self.size = attention.tree_cache, attention.head_dim
        self.heads, self.turned = config.num_attention_heads, config.num_attention_heads + config.num_key_value_heads
        self.eps, root = config.rms_norm_eps, config.hidden_size**0.5
        self.floor = torch.tensor(root * self.eps**0.5)
        pairs = torch.arange(self.size).view(2, -1).T.flatten()
        order = torch.arange((2 * self.turned - self.heads) * self.size).view(-1, self.size)
        order[: self.turned] = order[: self.turned, pairs]
        qkv = attention.q_proj, attention.k_proj, attention.v_proj
        first, second = (root * norm.weight.float() for norm in (layer.input_layernorm, layer.post_attention_layernorm))
        self.qkv = packs.of(*qkv, gain=first, order=order.flatten()).forward
        self.out = packs.of(attention.o_proj).forward
        self.gate_up = packs.of(mlp.gate_proj, mlp.up_proj, gain=second).forward
        self.down = packs.of(mlp.down_proj).forward
        self.head_norm = None
        if hasattr(attention, "q_norm"):
            norms = [attention.q_norm.weight] * self.heads + [attention.k_norm.weight] * config.num_key_value_heads
            self.head_norm = torch.stack(norms)[:, None, pairs]

    def forward(self, x: Tensor, position_embeddings: tuple[Tensor, Tensor], tree: TreePass, **_: Any) -> Tensor:
        if tree.turns is None:
            tree.turns = torch.complex(*(part.float() for part in position_embeddings))[:, None, :, : self.size // 2]
        qkv = self.qkv(self._normalise(x)).float().view(*x.shape[:2], -1, self.size).transpose(1, 2)
        turned = qkv[:, : self.turned]  # of [B, all heads, N, size], the queries and keys, changed in place
        if self.head_norm is not None:
            torch.mul(F.rms_norm(turned, [self.size], eps=self.eps), self.head_norm, out=turned)
        turned.view(torch.complex64).mul_(tree.turns)
        qkv = qkv.to(x.dtype)
        mixed = self.cache.attend(qkv[:, : self.heads], qkv[:, self.heads :], tree)
        x = self.out(mixed.flatten(2)).add_(x)
        gate, up = self.gate_up(self._normalise(x)).chunk(2, dim=-1)
        return self.down(F.silu(gate).mul_(up)).add_(x)

    def _normalise(self, x: Tensor) -> Tensor:
        """RMSNorm, but for its weight and the root of the width, which the next product has taken in."""
        return x / torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(self.floor)

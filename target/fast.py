"""The fast path on x86 CPUs: the decoder's copy of the target gets packed weights, and layers that make fewer calls."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from target.attention import TreePass
from target.inspection import is_plain
from target.x86 import packed

FUSABLE = ("llama", "mistral", "qwen2", "qwen3")  # the families whose layers compute what FusedLayer does
MAX_PACKING_THREADS = 4  # each holds a few copies of a matrix


class Packs(dict[tuple[nn.Module, ...], nn.Module]):
    """The packed copies of one model's linear layers. They are slow to make, so all its decoders share them."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def of(self, *linears: Any, gain: Tensor | float = 1.0, order: Tensor | slice = slice(None)) -> nn.Module:
        """One packed layer for `cat([linear(x * gain) for linear in linears], dim=-1)[..., order]`."""
        if linears not in self:
            bias = None
            if linears[0].bias is not None:
                bias = torch.cat([linear.bias for linear in linears])[order]
            self[linears] = packed(_stacked_weight(linears)[order], bias, gain, self.dtype)
        return self[linears]


def _stacked_weight(linears: tuple[Any, ...]) -> Tensor:
    """[all outputs, inputs]. GPT-2's Conv1D is a linear layer that stores its weight transposed."""
    weights = [linear.weight.T if isinstance(linear, Conv1D) else linear.weight for linear in linears]
    return weights[0] if len(weights) == 1 else torch.cat(weights)  # cat would copy even a single one


def can_fuse(config: PreTrainedConfig) -> bool:
    return config.model_type in FUSABLE and config.hidden_act == "silu"


def speed_up(body: Any, original: Any, head: nn.Module, packs: Packs) -> nn.Module:
    """Fuse and pack the plain layers of `body`, which is a copy of `original`. Returns the packed head."""

    def fuse(index: int) -> None:
        if is_plain(original.layers[index]):  # the copy never is, as it holds our caches
            body.layers[index] = FusedLayer(body.layers[index], body.config, packs)

    threads = min(MAX_PACKING_THREADS, torch.get_num_threads())
    with ThreadPoolExecutor(threads) as pool:  # FBGEMM packs a matrix on one thread
        packed_head = pool.submit(packs.of, head)
        if can_fuse(body.config):
            list(pool.map(fuse, range(len(body.layers))))  # the list raises any thread's error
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
    """A Llama-style layer in far fewer calls. In a small model a call costs about as much as its arithmetic.

    - Queries, keys and values come from one product, and so do the MLP's gate and up projections.
    - RMSNorm(x) is x / hypot(|x|, sqrt(H * eps)) times sqrt(H) * weight. The next product applies the second factor.
    - RoPE rotates each number of a head's first half with one of its second half. The weight's rows are reordered so
      that the two come out side by side, and the rotation is then one product of complex numbers. Queries and keys
      get the same order, so their dot products do not change.
    """

    def __init__(self, layer: Any, config: PreTrainedConfig, packs: Packs) -> None:
        super().__init__()
        attention = layer.self_attn
        mlp = layer.mlp
        self.cache = attention.tree_cache
        self.head_dim = attention.head_dim
        self.query_heads = config.num_attention_heads
        kv_heads = config.num_key_value_heads
        self.rotated_heads = self.query_heads + kv_heads  # the queries' and the keys'

        side_by_side = torch.arange(self.head_dim).view(2, -1).T.flatten()  # for a head of 6: 0 3 1 4 2 5
        order = torch.arange((self.rotated_heads + kv_heads) * self.head_dim).view(-1, self.head_dim)
        order[: self.rotated_heads] = order[: self.rotated_heads, side_by_side]
        attention_gain, self.attention_floor = _split_norm(layer.input_layernorm)
        mlp_gain, self.mlp_floor = _split_norm(layer.post_attention_layernorm)

        # Calling `.forward` skips the overhead of nn.Module's __call__.
        projections = (attention.q_proj, attention.k_proj, attention.v_proj)
        self.qkv = packs.of(*projections, gain=attention_gain, order=order.flatten()).forward
        self.out = packs.of(attention.o_proj).forward
        self.gate_up = packs.of(mlp.gate_proj, mlp.up_proj, gain=mlp_gain).forward
        self.down = packs.of(mlp.down_proj).forward

        self.qk_norm_weight = None
        if hasattr(attention, "q_norm"):  # Qwen3 normalises each head of queries and keys
            weights = [attention.q_norm.weight] * self.query_heads + [attention.k_norm.weight] * kv_heads
            self.qk_norm_weight = torch.stack(weights)[:, None, side_by_side]  # [rotated heads, 1, head_dim]
            self.qk_norm_eps = attention.q_norm.variance_epsilon

    def forward(self, x: Tensor, position_embeddings: tuple[Tensor, Tensor], tree: TreePass, **_: Any) -> Tensor:
        if tree.rotation is None:  # the first layer makes it for all
            cos, sin = position_embeddings
            tree.rotation = torch.complex(cos.float(), sin.float())[:, None, :, : self.head_dim // 2]

        qkv = self.qkv(_normalise(x, self.attention_floor)).float()
        qkv = qkv.view(*x.shape[:2], -1, self.head_dim).transpose(1, 2)  # [B, all heads, N, head_dim]
        qk = qkv[:, : self.rotated_heads]  # a view, so the next lines change qkv
        if self.qk_norm_weight is not None:
            torch.mul(F.rms_norm(qk, [self.head_dim], eps=self.qk_norm_eps), self.qk_norm_weight, out=qk)
        qk.view(torch.complex64).mul_(tree.rotation)
        qkv = qkv.to(x.dtype)
        attended = self.cache.attend(qkv[:, : self.query_heads], qkv[:, self.query_heads :], tree)
        x = self.out(attended.flatten(2)).add_(x)

        gate, up = self.gate_up(_normalise(x, self.mlp_floor)).chunk(2, dim=-1)
        return self.down(F.silu(gate).mul_(up)).add_(x)


def _split_norm(norm: Any) -> tuple[Tensor, Tensor]:
    """The gain [H] and the floor for which an RMSNorm is `_normalise(x, floor) * gain`."""
    sqrt_width = len(norm.weight) ** 0.5
    gain = sqrt_width * norm.weight.float()
    floor = torch.tensor(sqrt_width * norm.variance_epsilon**0.5)
    return gain, floor


def _normalise(x: Tensor, floor: Tensor) -> Tensor:
    return x / torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(floor)

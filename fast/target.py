"""The target on kernel.c: the whole pass if its layers are Llama's, and else the products of its linear layers."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from common.devices import cpu_has
from common.messages import Refusal
from fast.build import NoKernel
from fast.kernel import Transformer, library, narrowest
from fast.weights import FAMILIES, KernelLinear, has_native_products
from target.attention import KVCache, Rows, TreePass
from target.check import Reference, tree_pass_agrees
from target.decoder import Decoder
from target.history import History
from target.inspection import is_plain

DIFFERS = "the kernel's pass differs from this target's own. kernel=False skips the attempt"


class KernelTarget:
    """Makes decoders that share one set of 16-bit weights. Raises NoKernel unless they agree with the model."""

    def __init__(self, model: Reference, plain: Decoder) -> None:
        library()
        self.model = model
        self.linears: dict[nn.Module, KernelLinear] = {}  # by the layer that each stands for
        self.transformer: Transformer | None = None
        dtype = model.head.weight.dtype
        self.wins_on_documents = not has_native_products(dtype)
        has_matrix_unit = has_native_products(dtype) and cpu_has("amx_bf16")  # which prompts and batches should use
        config = model.body.config
        is_llama = config.model_type in FAMILIES and config.hidden_act == "silu"
        try:
            if is_llama and is_plain(model.body, also=KernelLinear) and not has_matrix_unit:
                self.transformer = _describe(model.body, plain)
            agrees = tree_pass_agrees(self.decoder(), model)
        except Refusal:
            raise
        except (ValueError, RuntimeError, AttributeError) as error:  # the model has been given other parts or shapes
            raise NoKernel(f"{DIFFERS} ({error})") from error
        if not agrees:
            raise NoKernel(DIFFERS)

    def decoder(self, rows: int = 1) -> Decoder:
        head = self._stand_in(self.model.head)
        if self.transformer:
            return KernelDecoder(self.model.body, head, self.transformer, rows)
        decoder = Decoder(self.model.body, head, rows)
        self._swap_linears(decoder.body)
        return decoder

    @torch.inference_mode()
    def run_document(self, tokens: Tensor, layer_ids: Sequence[int]) -> Tensor:
        """The tapped states and the last ones, side by side as [T, (K+1)*H]."""
        decoder = self._document_decoder
        decoder.layer_ids = layer_ids
        decoder.reserve(len(tokens))
        chunks = History(decoder).prefill(tokens.tolist())
        return torch.cat([torch.cat([decoder.tree.tapped[0], hidden], dim=-1) for hidden in chunks])

    @cached_property
    def _document_decoder(self) -> Decoder:
        return self.decoder()

    def _swap_linears(self, module: nn.Module) -> None:
        for name, child in module.named_children():
            if type(child) in (nn.Linear, Conv1D) and is_plain(child):
                setattr(module, name, self._stand_in(child))
            elif not hasattr(child, "weight"):  # an adapter that stands for a layer reads its parts' weights
                self._swap_linears(child)

    def _stand_in(self, layer: Any) -> KernelLinear:
        if layer not in self.linears:
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight  # GPT-2's are stored transposed
            self.linears[layer] = KernelLinear(narrowest(weight), layer.bias)
        return self.linears[layer]


def _describe(body: Any, plain: Decoder) -> Transformer:
    """The plain decoder has asked each layer for its window and its scale."""
    rope = body.rotary_emb
    head_size = body.layers[0].self_attn.head_dim
    transformer = Transformer(body.config, head_size, rope.inv_freq, rope.attention_scaling, body.norm)
    for layer, cache in zip(body.layers, plain.attention, strict=False):  # the config may leave the last layers out
        transformer.add_layer(layer, cache.scale, cache.window)
    return transformer


class UnfilledCache(KVCache):
    """The kernel reads only what it has written, so the rest is not zeroed, and takes no memory until it is used."""

    def resize(self, capacity: int) -> None:
        rows, heads, _, head_size = self.entries.shape
        kept = self.entries[:, :, :capacity]
        self.entries = self.entries.new_empty(rows, heads, capacity, head_size)
        self.entries[:, :, : kept.shape[2]] = kept


class KernelDecoder(Decoder):
    """A pass is one call. The layers' keys and values lie in one tensor, so that a commit is one move."""

    def __init__(self, body: Any, head: KernelLinear, transformer: Transformer, rows: int) -> None:
        nn.Module.__init__(self)  # nothing is rewired
        self.body = body
        self.head = head
        self.transformer = transformer
        self.device = head.weight.device
        self.capacity = 0
        model = transformer.model
        shape = (rows, model.depth * 2 * model.kv_heads, 0, model.head_size)
        self.attention = [UnfilledCache(head.weight.new_empty(shape, dtype=torch.float32))]
        self.recurrent = []
        self.files = {part.file for part in body.modules() if isinstance(part, KernelLinear) and part.file}

    def forward(
        self, tokens: Tensor, positions: Tensor, ancestors: Tensor, rows: Rows, span: int, start: int | None = None
    ) -> Tensor:
        for file in self.files:
            file.check()
        tree = TreePass(positions.contiguous(), ancestors, rows, span, start)
        embeddings = self.body.embed_tokens(tokens)
        x = embeddings.float()
        cache = self.attention[0].entries
        tapped = self.transformer.tree_pass(x, tree.positions, ancestors, cache, tree.row_ids, self.layer_ids)
        tree.tapped = tapped.to(embeddings.dtype)
        self.tree = tree
        return x.to(embeddings.dtype)

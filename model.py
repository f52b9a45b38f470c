"""DFlash (arXiv 2602.06036): a small transformer that guesses a whole block of tokens in one pass.

    context: the target's hidden states   h0 h1 h2 h3
    block:   the anchor, then masks                   t4 [m] [m] [m]
    slots:   guesses for the tokens                      t5  t6  t7

The target is the large model whose text we want. The anchor is the token that it wrote last, and has not yet read.
The context reaches every layer as keys and values, and asks no queries. Tokens enter and leave through the target's
own frozen embedding and head. `Drafter.draft` decodes one block, and `Drafter.forward` trains on many, through the
same layers under the same mask rule.

Training takes a row: several documents, packed end to end.

Shapes: T tokens in a row, C of context, A anchors, B block size, K tapped layers, H hidden size, V vocabulary, and D
the size of a head.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from common.devices import argmax, sdpa, send  # torch's argmax, attention and `.to(device)`, in their fastest forms

if TYPE_CHECKING:
    from target import Target


@dataclass(kw_only=True)
class Config:
    """Named as in config.json. A new field needs a default that leaves older drafters as they are."""

    # what must match the target
    hidden_size: int
    vocab_size: int
    target_layer_ids: list[int]  # the tapped layers, whose outputs make the context
    mask_token_id: int  # a token that the target has no use for
    # the drafter's own
    block_size: int  # the anchor and block_size - 1 slots
    layer_types: list[str]  # "full_attention" or "sliding_attention", for each layer
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    intermediate_size: int
    attention_bias: bool = False
    sliding_window: int | None = None
    is_causal: bool | None = None  # inside a block; by default, sliding layers are and full layers are not
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None  # as in transformers: YaRN, for one
    rms_norm_eps: float = 1e-6
    max_position_embeddings: int = 32768
    # for targets that scale their embeddings or bound their logits, as Gemma does
    input_embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    final_logit_softcapping: float | None = None


# ---------------------------------------------------------------------------------------------------------------------
# Who sees whom, and from where


def block_mask(context: Tensor, blocks: Tensor, starts: Tensor, causal: bool, window: int | None) -> Tensor:
    """Who sees whom, as [A*B, C + A*B]. A query always sees itself, so no row is empty.

    context [C] and blocks [A, B] are places in the row: indices of its tokens. A row may hold several documents, and
    starts [A] is where each anchor's own begins.
    """
    count, size = blocks.shape
    queries = blocks.flatten()
    sees_context = (starts[:, None] <= context) & (context < blocks[:, :1])  # the target has not run on the anchor
    owner = torch.arange(count, device=blocks.device).repeat_interleave(size)
    sees_block = owner[:, None] == owner
    if causal:
        sees_block &= queries <= queries[:, None]
    visible = torch.cat([sees_context[owner], sees_block], dim=1)
    if window is not None:
        keys = torch.cat([context, queries])
        visible &= (keys > queries[:, None] - window) & (keys < queries[:, None] + window)
    return visible


def rope_frequencies(config: Config) -> tuple[Tensor, float]:
    """How fast each pair of a head's numbers turns with the position [D / 2], and a gain on the result."""
    if config.rope_scaling:
        from transformers.models.qwen3.modeling_qwen3 import Qwen3Config, Qwen3RotaryEmbedding  # slow to import

        sizes: dict[str, Any] = dict(head_dim=config.head_dim, max_position_embeddings=config.max_position_embeddings)
        parameters = config.rope_scaling | {"rope_theta": config.rope_theta}
        rotary: Any = Qwen3RotaryEmbedding(Qwen3Config(rope_parameters=parameters, **sizes))
        return rotary.inv_freq, rotary.attention_scaling
    exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
    return 1 / config.rope_theta**exponents, 1.0


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """RoPE on [heads, n, D]: each number in a head's first half turns with its partner in the second."""
    cos, sin = rope.to(x.dtype)
    first_half, second_half = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second_half, first_half], dim=-1) * sin


# ---------------------------------------------------------------------------------------------------------------------
# The layers, named as in the checkpoint


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


class View(NamedTuple):
    """What some consecutive blocks see."""

    context: Tensor  # [2, key heads, C, D]: the keys and the values of a stretch of the context
    mask: Tensor  # from `block_mask`


class Attention(nn.Module):
    sdpa = staticmethod(sdpa)  # scaled dot-product attention, for which a GPU may be given a faster stand-in

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        query_size = config.num_attention_heads * config.head_dim
        key_size = config.num_key_value_heads * config.head_dim
        self.q_proj = nn.Linear(config.hidden_size, query_size, bias=config.attention_bias)
        self.k_proj = nn.Linear(config.hidden_size, key_size, bias=config.attention_bias)
        self.v_proj = nn.Linear(config.hidden_size, key_size, bias=config.attention_bias)
        self.o_proj = nn.Linear(query_size, config.hidden_size, bias=config.attention_bias)
        self.q_norm = RMSNorm(config.head_dim, config.rms_norm_eps)
        self.k_norm = RMSNorm(config.head_dim, config.rms_norm_eps)

    def keys_values(self, x: Tensor, rope: Tensor) -> Tensor:
        """For context and blocks alike: [..., H] -> [2, key heads, n, D]."""
        keys = rotate(self.k_norm(self._split_heads(self.k_proj(x))), rope)
        values = self._split_heads(self.v_proj(x))
        return torch.stack([keys, values])

    def attend(self, queries: Tensor, own: Tensor, view: View) -> Tensor:
        """Queries [heads, n, D] on the context's keys and values, and then on the blocks' `own`."""
        keys, values = torch.cat([view.context, own], dim=2)
        group = len(queries) // len(keys)  # heads that share their keys are stacked as extra queries
        stacked = queries.reshape(len(keys), -1, self.head_dim)
        output = self.sdpa(stacked[None], keys[None], values[None], view.mask.repeat(group, 1))
        return output.reshape(queries.shape)

    def forward(self, x: Tensor, rope: Tensor, views: list[View]) -> Tensor:
        """On blocks [A, B, H]. Decoding has one view. Training has several, since one mask would grow as A squared."""
        queries = rotate(self.q_norm(self._split_heads(self.q_proj(x))), rope)
        own = self.keys_values(x, rope)
        sizes = [len(view.mask) for view in views]
        outputs = map(self.attend, queries.split(sizes, dim=1), own.split(sizes, dim=2), views)
        joined = torch.cat([output.transpose(0, 1) for output in outputs])  # [A*B, heads, D]
        return self.o_proj(joined.reshape(*x.shape[:2], -1))

    def _split_heads(self, x: Tensor) -> Tensor:
        """[..., heads * D] -> [heads, n, D]"""
        return x.reshape(-1, x.shape[-1] // self.head_dim, self.head_dim).transpose(0, 1)


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, config: Config, layer_type: str) -> None:
        super().__init__()
        is_sliding = layer_type == "sliding_attention"
        self.window = config.sliding_window if is_sliding else None
        self.causal = is_sliding if config.is_causal is None else config.is_causal  # inside the block
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, rope: Tensor, views: list[View]) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rope, views)
        return x + self.mlp(self.post_attention_layernorm(x))


# ---------------------------------------------------------------------------------------------------------------------
# The losses: from the drafter's log probabilities, log q [A, B-1, V], to a number for each slot [A, B-1]


def cross_entropy(log_q: Tensor, labels: Tensor) -> Tensor:
    return -log_q.gather(-1, labels[..., None])[..., 0].float()


def kl_divergence(log_q: Tensor, teacher: Tensor, rows: Tensor) -> Tensor:
    """KL(p || q). Slots of different blocks share a teacher: `rows` points each into the teacher's logits [n, V]."""
    p = teacher.softmax(-1)
    negative_entropy = dot(p, teacher.log_softmax(-1))
    return negative_entropy[rows] - dot(p[rows], log_q)


def cap_entropy(log_q: Tensor, temperature: float) -> Tensor:
    """CAP, LLaDA2.0's confidence loss: the entropy of a sharpened q. The detach loses no gradient, as q sums to 1."""
    sharp = log_q / temperature
    return -dot(sharp.softmax(-1), sharp.detach().log_softmax(-1))


def gamma_weights(valid: Tensor, gamma: float) -> Tensor:
    """Early slots count more: a guess is worth nothing unless all before it were right."""
    return valid * torch.exp(-torch.arange(valid.shape[1], device=valid.device) / gamma)


def dpace_weights(valid: Tensor, ce: Tensor) -> Tensor:
    """D-PACE: a slot counts by the accepted length that hangs on it, as the drafter now stands."""
    reached = (0.5 + 0.5 * torch.exp(-ce.detach())).cumprod(1) * valid  # q(label) is exp(-ce), taken halfway to 1
    from_here_on = reached.flip(1).cumsum(1).flip(1)
    return from_here_on * valid


def dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(-1).float()  # as a matrix product, its backward would need a C compiler on CUDA


def mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1e-9)


# ---------------------------------------------------------------------------------------------------------------------
# The drafter


class Cache:
    """The drafter's KV cache: the context of the text that is being decoded."""

    def __init__(self) -> None:
        self.tokens: list[int] = []  # whose context it holds
        self.entries = torch.empty(0, 0, 0, 0, 0)  # [layers, 2, key heads, capacity, D]: keys and values

    def __len__(self) -> int:
        return len(self.tokens)

    def append(self, tokens: list[int], keys_values: Tensor) -> None:
        if self.entries.shape[3] == 0:
            self.entries = keys_values[:, :, :, :0]  # for its shape, dtype and device
        self.reserve(len(self) + len(tokens))
        self.entries[:, :, :, len(self) : len(self) + len(tokens)] = keys_values
        self.tokens += tokens

    def rewind(self, length: int) -> None:
        del self.tokens[length:]

    def reserve(self, length: int) -> None:
        """The capacity doubles, so that the entries are seldom copied."""
        capacity = self.entries.shape[3]
        if capacity < length:
            self.entries = F.pad(self.entries, (0, 0, 0, max(2 * length, 1024) - capacity))


class Drafter(nn.Module):
    layer_class = Layer  # for a subclass to replace

    def __init__(self, config: Any, target: Target) -> None:
        """Of the target it uses the `embedding`, the `head`, the `softcap` on the head's logits, and the dtype."""
        super().__init__()
        self.config = config  # a Config, or checkpoint/config.py's subclass with what else config.json holds
        self.target = target  # not a Module, so its embedding and head never become our parameters
        self.fc = nn.Linear(len(config.target_layer_ids) * config.hidden_size, config.hidden_size, bias=False)
        self.hidden_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.layers: Any = nn.ModuleList(self.layer_class(config, layer_type) for layer_type in config.layer_types)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        with torch.device("cpu"):  # even while a loader makes the weights on the meta device
            frequencies, self.rope_gain = rope_frequencies(config)
        self.frequencies = frequencies.repeat(2).to(target.device)  # not a buffer, which would be cast to bf16
        self.block_size = config.block_size  # in decoding, where it may be lowered
        self.cache = Cache()

    def rope(self, positions: Tensor) -> Tensor:
        """Cosines and sines [2, n, D], in fp32 whatever the weights are in."""
        angles = positions[:, None] * self.frequencies
        return torch.stack([angles.cos(), angles.sin()]) * self.rope_gain

    def encode_context(self, tapped: Tensor, positions: Tensor) -> Tensor:
        """The target's states [C, K*H] as each layer's keys and values [layers, 2, key heads, C, D]."""
        dtype = self.norm.weight.dtype
        if dtype == torch.float16:  # a sum of tens of thousands of large activations would overflow
            context = self.hidden_norm(F.linear(tapped.float(), self.fc.weight.float())).to(dtype)
        else:
            context = self.hidden_norm(self.fc(tapped.to(dtype)))
        rope = self.rope(positions)
        return torch.stack([layer.self_attn.keys_values(context, rope) for layer in self.layers])

    def run_layers(self, anchors: Tensor, positions: Tensor, views: list[list[View]], recompute: bool) -> Tensor:
        """The last layer's output [A, B, H], for anchor tokens [A] whose blocks lie at positions [A, B]."""
        tokens = F.pad(anchors[:, None], (0, positions.shape[1] - 1), value=self.config.mask_token_id)
        x = F.embedding(tokens, self.target.embedding.weight).to(self.norm.weight.dtype)
        x = x * self.config.input_embedding_scale
        rope = self.rope(positions.flatten())
        for layer, layer_views in zip(self.layers, views, strict=True):
            x = call(layer, x, rope, layer_views, recompute=recompute)
        return x

    def run_blocks(
        self, anchors: Tensor, positions: Tensor, views: list[list[View]], recompute: bool = False
    ) -> Tensor:
        """The slots' hidden states [A, B-1, H]."""
        x = self.run_layers(anchors, positions, views, recompute)
        return self.norm(x[:, 1:])  # the anchor's own row guesses nothing

    def logits(self, hidden: Tensor, head: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Through the target's head, unless another is given."""
        head = head or self.target.head
        logits = head(hidden.to(self.target.dtype))
        if self.config.output_multiplier != 1:
            logits = logits * self.config.output_multiplier
        bound = self.config.final_logit_softcapping
        return torch.tanh(logits / bound) * bound if bound else logits

    # -----------------------------------------------------------------------------------------------------------------
    # Decoding: one block a round, on a context whose keys and values are cached

    @torch.inference_mode()
    def follow(self, text: list[int], tapped: Tensor) -> None:
        """Catch up with a text that ends on the anchor. `tapped` [n, K*H] is of the n tokens before the anchor."""
        end = len(text) - 1
        start = end - len(tapped)
        self.cache.rewind(start)
        positions = torch.arange(start, end, device=tapped.device)
        self.cache.append(text[start:end], self.encode_context(tapped, positions))

    @torch.inference_mode()
    def draft(self, anchor: int) -> Tensor:
        """The slots' hidden states [B-1, H], for the block that follows the cached context."""
        device = self.cache.entries.device
        end = len(self.cache)
        block = torch.arange(end, end + self.block_size, device=device)[None]
        text_start = torch.zeros(1, dtype=torch.long, device=device)
        views = []
        for layer, keys_values in zip(self.layers, self.cache.entries, strict=True):
            start = max(0, end - layer.window) if layer.window else 0
            mask = block_mask(torch.arange(start, end, device=device), block, text_start, layer.causal, layer.window)
            views.append([View(keys_values[:, :, start:end], mask)])
        return self.run_blocks(send(torch.tensor([anchor]), device), block, views)[0]

    # -----------------------------------------------------------------------------------------------------------------
    # Training: many blocks of a row

    def forward(
        self,
        all_hidden_states: Tensor,  # [1, T, K*H], of the tapped layers
        verifier_last_hidden: Tensor,  # [1, T, H], the target's last states, past its final norm
        input_ids: Tensor,  # [1, T]
        loss_mask: Tensor,  # [1, T], true for the tokens to learn
        lengths: Tensor | None = None,  # [documents]
        position_ids: Tensor | None = None,  # [1, T]; by default they restart with each document
        anchors: Tensor | None = None,  # [A], places in the row; by default drawn from the loss mask
        recipe: Recipe | None = None,
        generator: torch.Generator | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss of a row, and its parts. `metrics["weight"]` is the sum of the slots' weights."""
        recipe = recipe or Recipe()
        lengths = document_lengths(input_ids, lengths)
        tapped = all_hidden_states[0]

        # Pick blocks.
        if anchors is None:
            anchors = draw_anchors(loss_mask[0].cpu(), lengths, recipe.max_anchors, generator)
        blocks = place_blocks(input_ids, loss_mask, lengths, position_ids, anchors, self.config.block_size)

        # Run them, all at once. Noise goes on the context alone, never on the teacher.
        if recipe.noise and self.training:
            tapped = add_noise(tapped, recipe, generator)
        hidden = self.run_row(tapped, blocks, recipe.chunk_anchors, recipe.recompute)

        # Hold each slot against its teacher, a slice at a time: the logits of all slots would be 12 GB at 27B.
        head = self.training_head(blocks.tokens, generator)
        score = partial(self.score_slots, verifier_last_hidden[0], blocks.tokens, head, recipe)
        slices = zip(hidden.split(recipe.chunk_anchors), blocks.teachers.split(recipe.chunk_anchors), strict=True)
        scored = [call(score, *each, recompute=recipe.recompute) for each in slices]
        slots = {name: torch.cat([each[name] for each in scored]) for name in scored[0]}  # each [A, B-1]

        # Weigh the slots. Every mean is over the whole row, so the slices leave no trace.
        valid = send(blocks.valid, hidden.device)
        right = slots.pop("right")
        weights = dpace_weights(valid, slots["ce"]) if recipe.dpace else gamma_weights(valid, recipe.gamma)
        parts = {name: mean(values, weights) for name, values in slots.items()}
        if recipe.cap_weight:  # be more confident where you are already right
            parts["cap"] = mean(slots["cap"], weights * right)
            parts["loss"] = parts["loss"] + recipe.cap_weight * parts["cap"]
        accuracy = (right & valid).sum(0) / valid.sum(0).clamp(min=1)  # of each slot
        metrics = parts | {"accuracy": accuracy, "weight": weights.sum()}
        return parts["loss"], {name: value.detach() for name, value in metrics.items()}

    def training_head(self, tokens: Tensor, generator: torch.Generator | None) -> Any:
        """What gives the drafter's logits and the teacher's, for a row of these tokens. A subclass may score fewer."""
        return self.target.head

    def score_slots(
        self, last_hidden: Tensor, tokens: Tensor, head: Any, recipe: Recipe, hidden: Tensor, teachers: Tensor
    ) -> dict[str, Tensor]:
        """Make the logits of some blocks' slots and of their teachers, which last only until the losses are taken."""
        places, teacher_rows = (send(index, hidden.device) for index in teachers.unique(return_inverse=True))
        teacher = self.target.softcap(head(last_hidden[places]))  # once for all the slots that share a place
        if recipe.teacher_temperature != 1:
            teacher /= recipe.teacher_temperature
        labels = argmax(teacher)[teacher_rows]
        logits = self.logits(hidden, head)
        slots = Slots(hidden, logits, logits.log_softmax(-1), labels, teacher, teacher_rows, tokens[teachers], head)
        return self.slot_losses(slots, recipe)

    def slot_losses(self, slots: Slots, recipe: Recipe) -> dict[str, Tensor]:
        """The loss and its parts, for each slot. CAP has a mean of its own, so `forward` adds it."""
        parts = {"right": argmax(slots.logits) == slots.labels, "ce": cross_entropy(slots.log_q, slots.labels)}
        loss = (1 - recipe.kl_weight) * parts["ce"]
        if recipe.kl_weight:
            parts["kl"] = kl_divergence(slots.log_q, slots.teacher, slots.teacher_rows)
            loss = loss + recipe.kl_weight * parts["kl"]
        if recipe.cap_weight:
            parts["cap"] = cap_entropy(slots.log_q, recipe.cap_temperature)
        return {"loss": loss} | parts

    def run_row(self, tapped: Tensor, blocks: Blocks, chunk_anchors: int = 64, recompute: bool = False) -> Tensor:
        """The hidden states [A, B-1, H] of all the blocks' slots, on the row's context [T, K*H]."""
        device = tapped.device
        chunks = list(zip(blocks.places.split(chunk_anchors), blocks.starts.split(chunk_anchors), strict=True))

        @cache  # layers of a kind share their masks
        def stretches(causal: bool, window: int | None) -> list[tuple[slice, Tensor]]:
            """For each chunk of blocks, the stretch of the context that any of them sees, and their mask."""
            found = []
            for places, starts in chunks:
                first = max(int(starts.min()), int(places.min()) - (window or len(tapped)))
                end = int(places[:, 0].max())
                seen = torch.arange(first, end, device=device)
                mask = block_mask(seen, send(places, device), send(starts, device), causal, window)
                found.append((slice(first, end), mask))
            return found

        contexts = self.encode_context(tapped, send(blocks.positions, device))
        views = []
        for layer, context in zip(self.layers, contexts, strict=True):
            views.append([View(context[:, :, seen], mask) for seen, mask in stretches(layer.causal, layer.window)])
        anchors = blocks.places[:, 0]
        positions = blocks.positions[anchors, None] + torch.arange(self.config.block_size)
        return self.run_blocks(send(blocks.tokens[anchors], device), send(positions, device), views, recompute)

    def block_logits(
        self,
        all_hidden_states: Tensor,
        input_ids: Tensor,
        anchors: Tensor,
        lengths: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> Tensor:
        """The guesses [A, B-1, V] that decoding would make at each anchor of a row."""
        everywhere = torch.ones(input_ids.shape)
        lengths = document_lengths(input_ids, lengths)
        blocks = place_blocks(input_ids, everywhere, lengths, position_ids, anchors, self.config.block_size)
        return self.logits(self.run_row(all_hidden_states[0], blocks), self.target.head)

    # -----------------------------------------------------------------------------------------------------------------
    # The checkpoint: config.json and model.safetensors, as the paper's authors lay them out

    @classmethod
    def from_pretrained(
        cls, name_or_dir: str | Path, target: Target, config: Any = None, dtype: torch.dtype | None = None
    ) -> Drafter:
        """Load from a folder or the hub, onto the target's device and by default in its dtype."""
        from checkpoint.drafter import load_drafter  # which imports this file

        return load_drafter(name_or_dir, target, config, dtype, cls)

    def save_pretrained(self, folder: str | Path, dtype: torch.dtype | None = None, overwrite: bool = False) -> None:
        from checkpoint.drafter import save_drafter

        save_drafter(self, folder, dtype, overwrite)


# ---------------------------------------------------------------------------------------------------------------------
# What training passes around


@dataclass(frozen=True)
class Recipe:
    """How a row becomes a loss."""

    max_anchors: int = 512  # blocks in a row
    gamma: float = 7.0  # see `gamma_weights`
    dpace: bool = False  # use `dpace_weights` instead
    kl_weight: float = 0.0  # the share of KL; the rest is cross-entropy
    cap_weight: float = 0.0
    cap_temperature: float = 0.5
    noise: float = 0.0  # on the context: its half-width, or its deviation
    noise_kind: str = "uniform"  # or "gaussian"
    chunk_anchors: int = 64  # blocks whose masks and logits exist at once; it never changes the gradient
    recompute: bool = True  # see `call`; nor does this
    teacher_temperature: float = 1.0


def call(function: Callable, *inputs: Any, recompute: bool) -> Any:
    """With `recompute`, the function's activations are not kept: the backward pass runs it again."""
    return checkpoint(function, *inputs, use_reentrant=False) if recompute else function(*inputs)


class Slots(NamedTuple):
    """What a loss may read. A slot's teacher is the target's own distribution for the token that the slot guesses."""

    hidden: Tensor  # [A, B-1, H]
    logits: Tensor  # [A, B-1, V]
    log_q: Tensor  # their log-softmax
    labels: Tensor  # [A, B-1], the teacher's best token
    teacher: Tensor  # [n, V], logits
    teacher_rows: Tensor  # [A, B-1], each slot's row of `teacher`
    previous: Tensor  # [A, B-1], the true token before each slot's
    head: Any  # that gave the logits


class Blocks(NamedTuple):
    """Where a row's blocks lie. This is worked out on the CPU, so that a GPU is never waited for.

    Slot k, from 1 up, of the anchor at place a guesses the token at a + k, which the target predicts from a + k - 1.
    """

    tokens: Tensor  # [T], the row's
    positions: Tensor  # [T], for RoPE
    places: Tensor  # [A, B]: the anchor's place in the row, then its slots'
    starts: Tensor  # [A], where the anchor's document begins
    teachers: Tensor  # [A, B-1], the place from which the target predicts each slot's token
    valid: Tensor  # [A, B-1], false outside the loss mask and past the document's end


def draw_anchors(loss_mask: Tensor, lengths: Tensor, count: int, generator: torch.Generator | None = None) -> Tensor:
    """Up to `count` places in the loss mask [T] that have a first slot to learn, in order."""
    usable = loss_mask.bool() & loss_mask.bool().roll(-1)
    usable[lengths.cumsum(0) - 1] = False
    places = usable.nonzero()[:, 0]
    drawn = torch.randperm(len(places), generator=generator)[:count]
    return places[drawn].sort().values


def place_blocks(
    input_ids: Tensor, loss_mask: Tensor, lengths: Tensor, position_ids: Tensor | None, anchors: Tensor, size: int
) -> Blocks:
    tokens = input_ids[0].cpu()
    loss_mask = loss_mask[0].cpu().bool()
    anchors = torch.as_tensor(anchors).cpu()
    if len(anchors) == 0:  # nothing to learn here: one block with no valid slot gives a loss of zero
        anchors = torch.tensor([0])
        loss_mask = torch.zeros_like(loss_mask)
    starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)  # [T], of each place's document
    ends = lengths.cumsum(0).repeat_interleave(lengths)
    positions = torch.arange(len(tokens)) - starts if position_ids is None else position_ids[0].cpu()
    places = anchors[:, None] + torch.arange(size)
    guessed = places[:, 1:].clamp(max=len(tokens) - 1)
    valid = (places[:, 1:] < ends[anchors, None]) & loss_mask[guessed]
    return Blocks(tokens, positions, places, starts[anchors], guessed - 1, valid)


def document_lengths(input_ids: Tensor, lengths: Tensor | None) -> Tensor:
    return torch.as_tensor([input_ids.shape[1]] if lengths is None else lengths).cpu()


def add_noise(tapped: Tensor, recipe: Recipe, generator: torch.Generator | None) -> Tensor:
    seed = int(torch.randint(2**31, (), generator=generator))
    rng = torch.Generator(tapped.device).manual_seed(seed)  # the given one is the CPU's
    if recipe.noise_kind == "gaussian":
        return tapped + torch.empty_like(tapped).normal_(0, recipe.noise, generator=rng)
    return tapped + torch.empty_like(tapped).uniform_(-recipe.noise, recipe.noise, generator=rng)

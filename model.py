"""DFlash (arXiv 2602.06036): a small transformer that guesses a whole block of tokens in one pass.

    context: the target's hidden states   h0 h1 h2 h3
    block:   the anchor, then masks                   t4 [m] [m] [m]
    slots:   guesses for the tokens                      t5  t6  t7

The context reaches every layer as keys and values, and asks no queries. Tokens enter and leave through the target's
own frozen embedding and head. `Drafter.forward` trains on many blocks of a packed row at once, and `Drafter.draft`
decodes one, through the same layers under the same mask rule. Lines marked "extension" can be skipped.

Shapes: T tokens in a row, C of context, A anchors, B block size, K tapped layers, H hidden size, V vocabulary.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from checkpoint.config import SLIDING, DrafterConfig
from checkpoint.files import read_config, read_weights, write_drafter
from checkpoint.locate import target_of
from common.devices import argmax, send
from common.messages import Refusal
from extensions.dflash2 import BlockConv, Selector
from extensions.shortlist import training_head
from extensions.ubtree import EmbeddingSelector
from target import Target
from target.attention import sdpa
from target.decoder import capacity_for
from target.info import read_info

# ---------------------------------------------------------------------------------------------------------------------
# The layers, named as in the checkpoint

View = tuple[slice, Tensor]  # for some consecutive blocks: the stretch of context that they read, and their mask


def block_mask(context: Tensor, blocks: Tensor, starts: Tensor, causal: bool, window: int | None) -> Tensor:
    """Who sees whom, as [A*B, C + A*B]. A query always sees itself, so no row is empty.

    context [C] and blocks [A, B] are places in the row; starts [A] is where each anchor's document begins.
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


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """RoPE on [heads, n, size]: each number in a head's first half rotates with its partner in the second."""
    cos, sin = rope.to(x.dtype)
    partners = x.roll(x.shape[-1] // 2, dims=-1)
    return x * cos + partners * sin


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


class Attention(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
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
        """For context and blocks alike: [..., H] -> [2, key heads, n, size]."""
        keys = rotate(self.k_norm(self._split_heads(self.k_proj(x))), rope)
        values = self._split_heads(self.v_proj(x))
        return torch.stack([keys, values])

    def forward(self, x: Tensor, rope: Tensor, context: Tensor, views: Sequence[View]) -> Tensor:
        """Blocks [A, B, H] attend a view at a time, since one mask for all would grow as the square of A."""
        sizes = [len(mask) for _, mask in views]
        all_queries = rotate(self.q_norm(self._split_heads(self.q_proj(x))), rope).split(sizes, dim=1)
        all_own = self.keys_values(x, rope).split(sizes, dim=2)  # the blocks' own keys and values
        outputs = []
        for queries, own, (stretch, mask) in zip(all_queries, all_own, views, strict=True):
            keys, values = torch.cat([context[:, :, stretch], own], dim=2)[:, None]  # the context goes in front
            group = len(queries) // keys.shape[1]  # heads that share their keys are stacked as extra queries
            stacked = queries.reshape(*keys.shape[:2], -1, self.head_dim)
            output = sdpa(stacked, keys, values, mask.repeat(group, 1))
            outputs.append(output.reshape(queries.shape).transpose(0, 1))
        return self.o_proj(torch.cat(outputs).reshape(*x.shape[:2], -1))

    def _split_heads(self, x: Tensor) -> Tensor:
        """[..., heads * size] -> [heads, n, size]"""
        return x.reshape(-1, x.shape[-1] // self.head_dim, self.head_dim).transpose(0, 1)


class MLP(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, config: DrafterConfig, layer_type: str) -> None:
        super().__init__()
        self.window = config.sliding_window if layer_type == SLIDING else None
        self.causal = layer_type == SLIDING  # inside the block
        if config.is_causal is not None:
            self.causal = config.is_causal
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)
        self.attention_conv = BlockConv(config) if config.selector_rank else None  # extension: DFlash 2
        self.mlp_conv = BlockConv(config) if config.selector_rank else None

    def forward(self, x: Tensor, rope: Tensor, context: Tensor, views: Sequence[View]) -> Tensor:
        attend: Callable = partial(self.self_attn, rope=rope, context=context, views=views)
        mlp: Callable = self.mlp
        if self.attention_conv and self.mlp_conv:  # extension: DFlash 2 wraps each in convolutions along the block
            attend = partial(self.attention_conv, attend)
            mlp = partial(self.mlp_conv, mlp)
        x = x + attend(self.input_layernorm(x))
        return x + mlp(self.post_attention_layernorm(x))


# ---------------------------------------------------------------------------------------------------------------------
# The losses: from the drafter's log q [A, B-1, V] to a number for each slot [A, B-1]


@dataclass(frozen=True)
class Recipe:
    """How a row becomes a loss. train.py explains each setting, and fills the fields that have a setting's name."""

    max_anchors: int = 512
    gamma: float = 7.0
    dpace: bool = False
    kl_weight: float = 0.0
    cap_weight: float = 0.0
    cap_temperature: float = 0.5
    noise: float = 0.0
    noise_kind: str = "uniform"
    chunk_anchors: int = 64  # these two trade time for memory, and never change the gradient
    recompute: bool = True
    soft_selector: bool = False  # extension: DFlash 2
    teacher_temperature: float = 1.0

    @classmethod
    def of(cls, settings: Any, noise: float) -> "Recipe":
        named: dict[str, Any] = {field.name: getattr(settings, field.name, field.default) for field in fields(cls)}
        named["noise"] = noise
        return cls(**named)

    def call(self, function: Callable, *inputs: Any) -> Any:
        """With `recompute`, the function's activations are not kept: the backward pass runs it again."""
        return checkpoint(function, *inputs, use_reentrant=False) if self.recompute else function(*inputs)


DECODING = Recipe(recompute=False)  # no backward pass follows


def cross_entropy(log_q: Tensor, labels: Tensor) -> Tensor:
    return -log_q.gather(-1, labels[..., None])[..., 0].float()


def kl_divergence(log_q: Tensor, teacher: Tensor, rows: Tensor) -> Tensor:
    """KL(p || q). Slots of different blocks share a teacher: `rows` points each into the teacher's logits [n, V]."""
    p = teacher.softmax(-1)
    negative_entropy = dot(p, teacher.log_softmax(-1))
    return negative_entropy[rows] - dot(p[rows], log_q)


def cap_entropy(log_q: Tensor, temperature: float) -> Tensor:
    """CAP, from LLaDA2.0: the entropy of a sharpened q. No gradient is lost in the detach, as q always sums to 1."""
    sharp = log_q / temperature
    return -dot(sharp.softmax(-1), sharp.detach().log_softmax(-1))


def gamma_weights(valid: Tensor, gamma: float) -> Tensor:
    """Early slots count more: a guess is worth nothing unless all before it were right."""
    return valid * torch.exp(-torch.arange(valid.shape[1], device=valid.device) / gamma)


def dpace_weights(valid: Tensor, ce: Tensor) -> Tensor:
    """D-PACE: a slot counts by the accepted length that hangs on it, as the drafter now stands."""
    reached = (0.5 + 0.5 * torch.exp(-ce.detach())).cumprod(1) * valid  # exp(-ce) is q(label)
    from_here_on = reached.flip(1).cumsum(1).flip(1)
    return from_here_on * valid


def dot(first: Tensor, second: Tensor) -> Tensor:
    return torch.einsum("...v,...v->...", first, second).float()


def mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1e-9)


# ---------------------------------------------------------------------------------------------------------------------
# A packed row's blocks. Places are worked out on the CPU, so that a GPU is never waited for.


class Blocks(NamedTuple):
    """Slot k of the anchor at place a guesses the token at a + k, which the target predicts from a + k - 1."""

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


# ---------------------------------------------------------------------------------------------------------------------
# The drafter


class Cache:
    """The drafter's KV cache: the context of the text that is being decoded."""

    def __init__(self) -> None:
        self.entries: Tensor | None = None  # [layers, 2, key heads, capacity, size]: keys and values, by position
        self.length = 0  # of the context in there
        self.waiting: list[Tensor] = []  # the target's states [n, K*H] after it, which the next draft will add
        self.owner: Any = None  # what all this was made from, so that the next text can tell whether to trust it

    def __len__(self) -> int:
        return self.length + sum(map(len, self.waiting))

    def rewind(self, length: int) -> None:
        """Forget all but this many tokens."""
        if length > self.length:
            self.waiting = [torch.cat(self.waiting)[: length - self.length]]
        else:
            self.waiting = []
            self.length = length

    def take_waiting(self) -> Tensor:
        tapped = self.waiting[0] if len(self.waiting) == 1 else torch.cat(self.waiting)
        self.waiting = []
        self.length += len(tapped)
        return tapped


class Drafter(nn.Module):
    def __init__(self, config: DrafterConfig, target: Target) -> None:
        super().__init__()
        config.check_fits(target)
        self.config = config.with_embedding_scale(target)
        self.target = target  # not a Module, so its embedding and head never become our parameters
        self.fc = nn.Linear(len(config.target_layer_ids) * config.hidden_size, config.hidden_size, bias=False)
        self.hidden_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.layers: Any = nn.ModuleList(Layer(config, layer_type) for layer_type in config.layer_types)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.candidate_selector: Selector | None = None
        if config.selector_rank:  # extension: DFlash 2, and UBTree's way to train its selector
            self.candidate_selector = EmbeddingSelector(config, target) if config.codebook_mlp else Selector(config)
        frequencies, self.rope_gain = config.rope(target.device)
        self.frequencies = torch.cat([-frequencies, frequencies])  # not a buffer, which would be cast to bf16
        self.cache = Cache()

    def encode_context(self, tapped: Tensor, positions: Tensor) -> list[Tensor]:
        """The target's states [C, K*H] as keys and values for each layer."""
        dtype = self.norm.weight.dtype
        if dtype == torch.float16:  # a sum of tens of thousands of large activations would overflow
            context = self.hidden_norm(F.linear(tapped.float(), self.fc.weight.float())).to(dtype)
        else:
            context = self.hidden_norm(self.fc(tapped.to(dtype)))
        rope = self.rope(positions)
        return [layer.self_attn.keys_values(context, rope) for layer in self.layers]

    def run_blocks(
        self, anchors: Tensor, positions: Tensor, contexts: list[Tensor], views: list[list[View]], recipe: Recipe
    ) -> Tensor:
        """The slots' hidden states [A, B-1, H], for anchor tokens [A] whose blocks lie at positions [A, B]."""
        tokens = F.pad(anchors[:, None], (0, positions.shape[1] - 1), value=self.config.mask_token_id)
        x = F.embedding(tokens, self.target.embedding.weight).to(self.norm.weight.dtype)
        x = x * self.config.input_embedding_scale
        rope = self.rope(positions.flatten())
        for layer, context, layer_views in zip(self.layers, contexts, views, strict=True):
            x = recipe.call(layer, x, rope, context, layer_views)
        return self.norm(x[:, 1:])

    def logits(self, hidden: Tensor, head: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Through the target's head, or a part or a 16-bit copy of it."""
        head = head or self.target.head
        logits = head(hidden.to(self.target.dtype))
        if self.config.output_multiplier != 1:
            logits = logits * self.config.output_multiplier
        cap = self.config.final_logit_softcapping
        return torch.tanh(logits / cap) * cap if cap else logits

    def rope(self, positions: Tensor) -> Tensor:
        """Cosines and sines [2, n, size], in fp32 whatever the weights are in. The first half's sines are negated."""
        angles = positions[:, None] * self.frequencies
        return torch.stack([angles.cos(), angles.sin()]) * self.rope_gain

    # -----------------------------------------------------------------------------------------------------------------
    # Training: all the blocks of a packed row

    def forward(
        self,
        all_hidden_states: Tensor,  # [1, T, K*H]
        verifier_last_hidden: Tensor,  # [1, T, H], past the target's final norm
        input_ids: Tensor,  # [1, T]
        loss_mask: Tensor,  # [1, T]
        lengths: Tensor | None = None,  # [documents]
        position_ids: Tensor | None = None,  # [1, T]; by default they restart with each document
        anchors: Tensor | None = None,  # [A]; by default drawn from the loss mask
        recipe: Recipe | None = None,
        generator: torch.Generator | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss of a packed row, and its parts. `metrics["weight"]` is the sum of the slots' weights."""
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
        hidden = self.run_row(tapped, blocks, recipe)

        # Hold each slot against its teacher, a slice at a time: the logits of all slots would be 12 GB at 27B.
        head = training_head(self.target, self.config.shortlist, blocks.tokens, generator)  # extension: shortlist
        selector = self.candidate_selector  # extension: DFlash 2
        successors = selector.successors_by_column(head) if selector else None
        score = partial(self.slot_losses, verifier_last_hidden[0], blocks.tokens, head, successors, recipe)
        slices = zip(hidden.split(recipe.chunk_anchors), blocks.teachers.split(recipe.chunk_anchors), strict=True)
        scored = [recipe.call(score, *each) for each in slices]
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

    def slot_losses(
        self,
        last_hidden: Tensor,
        tokens: Tensor,
        head: Any,
        successors: Any,  # extension: from columns of the logits to the selector's rows for their tokens
        recipe: Recipe,
        hidden: Tensor,
        teachers: Tensor,
    ) -> dict[str, Tensor]:
        """The loss and its parts for each slot of some blocks. The label is the teacher's best token."""
        places, rows = (send(index, hidden.device) for index in teachers.unique(return_inverse=True))
        teacher = self.target.cap(head(last_hidden[places]))  # [n, V], once for all the slots that share a place
        if recipe.teacher_temperature != 1:
            teacher /= recipe.teacher_temperature
        labels = argmax(teacher)[rows]
        logits = self.logits(hidden, head)
        log_q = logits.log_softmax(-1)

        parts = {"right": argmax(logits) == labels, "ce": cross_entropy(log_q, labels)}
        loss = (1 - recipe.kl_weight) * parts["ce"]
        if recipe.kl_weight:
            parts["kl"] = kl_divergence(log_q, teacher, rows)
            loss = loss + recipe.kl_weight * parts["kl"]
        if recipe.cap_weight:
            parts["cap"] = cap_entropy(log_q, recipe.cap_temperature)
        if self.candidate_selector:  # extension: DFlash 2
            soft = teacher[rows] if recipe.soft_selector else None
            parts["selector"] = self.candidate_selector.loss(successors, hidden, log_q, tokens[teachers], labels, soft)
            loss = loss + parts["selector"]
        return {"loss": loss} | parts

    def run_row(self, tapped: Tensor, blocks: Blocks, recipe: Recipe) -> Tensor:
        """The hidden states [A, B-1, H] of all the blocks' slots, on the row's context [T, K*H]."""
        device = tapped.device
        anchors = blocks.places[:, 0]

        def view(places: Tensor, starts: Tensor, causal: bool, window: int | None) -> View:
            first = max(int(starts.min()), int(places.min()) - (window or len(tapped)))  # none of them sees earlier
            context = torch.arange(first, int(places[:, 0].max()), device=device)
            mask = block_mask(context, send(places, device), send(starts, device), causal, window)
            return slice(first, first + len(context)), mask

        size = recipe.chunk_anchors
        chunks = list(zip(blocks.places.split(size), blocks.starts.split(size), strict=True))
        kinds = [(layer.causal, layer.window) for layer in self.layers]
        views = {kind: [view(places, starts, *kind) for places, starts in chunks] for kind in set(kinds)}
        contexts = self.encode_context(tapped, send(blocks.positions, device))
        positions = send(blocks.positions[anchors, None] + torch.arange(self.config.block_size), device)
        tokens = send(blocks.tokens[anchors], device)
        return self.run_blocks(tokens, positions, contexts, [views[kind] for kind in kinds], recipe)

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
        return self.logits(self.run_row(all_hidden_states[0], blocks, DECODING))

    # -----------------------------------------------------------------------------------------------------------------
    # Decoding: one block a round, on a context whose keys and values are cached

    def reserve(self, length: int) -> Tensor:
        """The cache's entries, with room for a context of this length."""
        entries = self.cache.entries
        weight = self.norm.weight
        if entries is None or entries.dtype != weight.dtype:
            entries = weight.new_zeros(len(self.layers), 2, self.config.num_key_value_heads, 0, self.config.head_dim)
        if entries.shape[3] < length:
            entries = F.pad(entries, (0, 0, 0, capacity_for(length) - entries.shape[3]))
        self.cache.entries = entries
        return entries

    def write_context(self, tapped: Tensor, start: Tensor) -> None:
        """Cache the keys and values of the target's states [n, K*H], from position `start` on."""
        assert self.cache.entries is not None
        positions = start + torch.arange(len(tapped), device=tapped.device)
        self.cache.entries.index_copy_(3, positions, torch.stack(self.encode_context(tapped, positions)))

    def draft(self, anchor: Tensor, length: Tensor, block_size: int, span: int) -> Tensor:
        """The slots' hidden states [B-1, H] for the anchor [1] that follows a cached context of this length.

        Each layer reads the last `span` positions, or its window. The mask hides any that lie before 0.
        """
        assert self.cache.entries is not None
        block = length + torch.arange(block_size, device=length.device)[None]
        kinds = [(layer.causal, layer.window) for layer in self.layers]
        read = {}  # by kind of layer: the positions that it reads, and its view of them
        views = {}
        for causal, window in dict.fromkeys(kinds):
            reach = min(span, window or span)
            places = length + torch.arange(-reach, 0, device=length.device)
            mask = block_mask(places, block, torch.zeros_like(anchor), causal, window)
            read[causal, window] = places.clamp(min=0)
            views[causal, window] = [(slice(None), mask)]
        contexts = [cached.index_select(2, read[kind]) for cached, kind in zip(self.cache.entries, kinds, strict=True)]
        return self.run_blocks(anchor, block, contexts, [views[kind] for kind in kinds], DECODING)[0]

    # -----------------------------------------------------------------------------------------------------------------
    # The checkpoint, in z-lab's layout

    @classmethod
    def from_pretrained(
        cls,
        name_or_dir: str | Path,
        target: Target,
        config: DrafterConfig | None = None,
        dtype: torch.dtype | None = None,
    ) -> "Drafter":
        """Load from a folder or the hub, onto the target's device and by default in its dtype."""
        config = config or read_config(name_or_dir)
        with torch.device("meta"):  # the checkpoint replaces every weight, so none is initialised
            drafter = cls(config, target)
        if list(drafter.buffers()):  # but it need not hold a buffer
            drafter = cls(config, target)
        config.note_if_trained_for_another(target)
        drafter.load_state_dict(read_weights(name_or_dir, like=drafter.state_dict()), assign=True)
        return drafter.to(target.device, dtype or target.dtype).eval()

    def save_pretrained(self, folder: str | Path, dtype: torch.dtype | None = None, overwrite: bool = False) -> None:
        weights = self.state_dict()
        if isinstance(self.candidate_selector, EmbeddingSelector):  # extension: UBTree
            weights = self.candidate_selector.fold(weights)
        write_drafter(folder, self.config.as_saved(), weights, self.target.config.model_type, dtype, overwrite)


def load_models(
    drafters: list[str],
    name: str | None,
    device: str = "auto",
    dtype: str = "auto",
    compile: bool = False,
    graphs: bool = True,
    kernel: bool = True,
) -> tuple[Target, list[Drafter]]:
    """The target, with a tokenizer, and the drafters in these folders."""
    configs = {folder: read_config(folder) for folder in drafters}
    info = target_of(drafters[0], name, configs[drafters[0]]) if drafters else read_info(str(name))
    for config in configs.values():
        config.check_fits(info)
    target = Target.from_pretrained(info, device, dtype, compile, graphs, kernel)
    if target.tokenizer is None:
        raise Refusal(f"{target.name} has no tokenizer to read prompts with: add its files to that folder")
    return target, [Drafter.from_pretrained(folder, target, configs[folder]) for folder in drafters]

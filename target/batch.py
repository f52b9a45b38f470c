"""Plain decoding of many prompts at once, for writing data. A finished row makes room for the next prompt."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from common.devices import send
from target.decoder import shared_length
from target.deltanet import Backlog
from target.sampling import Sampler, pick_together
from target.target import Target

WORTH_SHARING = 16  # tokens; a prompt that shares this many with a waiting one lets that one go first


@dataclass
class Text:
    key: Any
    sampler: Sampler
    keep: bool  # whether its hidden states go to `target.kept`
    cached: int  # how many of its tokens are in the caches

    @property
    def tokens(self) -> list[int]:
        return self.sampler.prompt + self.sampler.answer

    @property
    def unread(self) -> list[int]:
        """What is left to prefill. The prompt's last token goes through a step, with the other rows'."""
        return self.sampler.prompt[self.cached : -1]


class Batch:
    """Up to `rows` sequences of at most `capacity` tokens each, prompt and answer together."""

    @torch.inference_mode()
    def __init__(self, target: Target, rows: int, capacity: int) -> None:
        self.target = target
        self.size = rows
        self.decoder = target.batch_decoder(rows)
        self.decoder.reserve(capacity)
        self.graphs = target.new_graphs(pooled=True)
        self.rows: dict[int, Text] = {}  # by row of the caches
        self.finished: dict[int, Text] = {}  # by the last step; their caches still stand
        self.steps = 0
        self.backlogs = []
        for layer in self.decoder.recurrent:
            layer.backlog = Backlog(layer.state)
            self.backlogs.append(layer.backlog)
        self.kept = None if target.device.type == "cuda" else target.kept  # a GPU has no room for the states
        if self.kept:
            self.decoder.layer_ids = self.kept.layer_ids
            self.states = target.head.weight.new_empty(rows, capacity, self.kept.width)

    def __len__(self) -> int:
        return len(self.rows)

    @torch.inference_mode()
    def add(
        self,
        key: Any,
        prompt_ids: list[int],
        max_new_tokens: int,
        temperature: float = 0.0,
        seed: int = 0,
        top_k: int | None = None,
        keep: bool = True,
        **options: Any,
    ) -> None:
        """Take a prompt into a free row, where it waits for the next step. `options` are a Sampler's."""
        sampler = Sampler(self.target, prompt_ids, max_new_tokens, temperature, seed, top_k, **options)
        source, shared = self._longest_match(sampler.prompt[:-1])
        row = source if source in self.finished else min(set(range(len(self) + 1)) - set(self.rows))
        self.finished.pop(row, None)
        self._settle(slice(row, row + 1))  # or the last text's backlog would leak into this one
        self.decoder.forget(row)
        if shared and source != row:
            self._copy_row(source, row, shared)
        self.rows[row] = Text(key, sampler, keep, cached=shared)

    @torch.inference_mode()
    def step(self) -> list[tuple[Any, list[int]]]:
        """Add a token to each row. Returns the key and the answer of each row that is finished."""
        self.prefill()
        self._close_gaps()
        texts = [self.rows[row] for row in range(len(self))]
        logits = self._run_step(texts)
        self.steps += 1
        if self.steps % Backlog.LENGTH == 0:
            self._settle(slice(len(texts)))

        tokens = pick_together([text.sampler for text in texts], logits)
        self.finished = {}
        for row, (text, token) in enumerate(zip(texts, tokens, strict=True)):
            text.cached += 1
            text.sampler.answer.append(token)
            if not text.sampler.room:
                self.finished[row] = self.rows.pop(row)
                if self.kept and text.keep:
                    self.kept.add(text.tokens, self.states[row])
        return [(text.key, text.sampler.answer) for text in reversed(self.finished.values())]

    @torch.inference_mode()
    def prefill(self) -> None:
        """Run the prompts that wait, as many to a pass as it holds."""
        while waiting := [row for row, text in self.rows.items() if text.unread]:
            waiting.sort(key=lambda row: -len(self.rows[row].unread))
            room = self.decoder.chunk_length(max(len(self.rows[row].sampler.prompt) for row in waiting))
            width = min(room, len(self.rows[waiting[0]].unread))
            suited = [row for row in waiting if self._can_pad(self.rows[row], width)]
            self._prefill_rows(suited[: room // width], width)

    def _can_pad(self, text: Text, width: int) -> bool:
        """A GPU would rather pad than launch another pass. A CPU pays for each token."""
        fits = text.cached + width <= self.decoder.capacity
        return fits and (self.target.device.type == "cuda" or 2 * len(text.unread) >= width)

    def _prefill_rows(self, rows: list[int], width: int) -> None:
        """One pass over the next `width` tokens of these rows. Padding goes on the right, where nothing reads it."""
        texts = [self.rows[row] for row in rows]
        chunks = [text.unread[:width] for text in texts]
        tokens = torch.tensor([chunk + [0] * (width - len(chunk)) for chunk in chunks])
        positions = torch.tensor([text.cached for text in texts])[:, None] + torch.arange(width)
        span = int(positions.max()) + 1
        tokens, positions, row_ids = (
            send(each, self.target.device) for each in (tokens, positions, torch.tensor(rows))
        )
        chain = positions[0, :, None] >= positions[0]
        hidden = self.decoder(tokens, positions, chain, row_ids, span)
        self.decoder.commit_chains([len(chunk) for chunk in chunks])
        self._keep_states(hidden)
        for text, chunk in zip(texts, chunks, strict=True):
            text.cached += len(chunk)

    def _run_step(self, texts: list[Text]) -> Tensor:
        """The logits [rows, V] after each text's last token."""
        inputs = torch.tensor([[(text.sampler.answer or text.sampler.prompt)[-1], text.cached] for text in texts])
        span = max(text.cached for text in texts) + 1
        if self.graphs and self.graphs.on:
            from fast.padded import step

            return step(self, inputs, span)
        return self.one_token(span, send(inputs, self.target.device))

    def one_token(self, span: int, inputs: Tensor) -> Tensor:
        """`inputs` [rows, 2] has each row's token and position."""
        tokens, positions = inputs.split(1, dim=1)
        sees_itself = tokens.new_ones(1, 1, dtype=torch.bool)
        hidden = self.decoder(tokens, positions, sees_itself, slice(len(inputs)), span)
        for layer, terms in zip(self.decoder.recurrent, self.decoder.tree.terms, strict=True):
            layer.commit_to_backlog(self.decoder.tree, terms)
        self._keep_states(hidden)
        return self.target.softcap(self.decoder.head(hidden[:, 0]))

    def _keep_states(self, hidden: Tensor) -> None:
        if self.kept:
            tree = self.decoder.tree
            self.states[tree.row_ids[:, None], tree.entries] = torch.cat([tree.tapped, hidden], dim=-1)

    def _longest_match(self, prompt: list[int]) -> tuple[int, int]:
        """The row whose caches hold most of this prompt's start, and how much. A recurrent layer cannot go back."""
        texts = self.finished | self.rows
        if self.decoder.recurrent or not texts:
            return -1, 0
        shared = {row: shared_length(prompt, text.tokens[:-1]) for row, text in texts.items()}
        best_now = max(min(shared[row], texts[row].cached) for row in texts)
        best_after_prefill = max(shared.values())
        if best_after_prefill - best_now >= WORTH_SHARING:
            self.prefill()
        usable = {row: min(shared[row], texts[row].cached) for row in texts}
        return max(usable.items(), key=lambda match: match[1])

    def _copy_row(self, source: int, destination: int, length: int) -> None:
        self.decoder.copy_row(source, destination, length)
        if self.kept:
            self.states[destination, :length] = self.states[source, :length]

    def _close_gaps(self) -> None:
        """Keep the rows in use together. While prompts keep coming they fill the gaps, and nothing moves."""
        for gap in sorted(set(range(len(self))) - set(self.rows)):
            last = max(self.rows)
            self._settle(slice(gap, gap + 1))
            self._settle(slice(last, last + 1))
            self._copy_row(last, gap, self.rows[last].cached)
            self.rows[gap] = self.rows.pop(last)

    def _settle(self, rows: slice) -> None:
        for backlog in self.backlogs:
            backlog.settle(rows)

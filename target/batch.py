"""Plain decoding of many prompts at once, for writing data. A finished row makes room for the next prompt."""

import math
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor

from common.devices import send
from target.decoder import Taps
from target.deltanet import Backlog, TreeDeltaNet
from target.inspection import is_plain
from target.sampling import Sampler
from target.target import Target

GRAPHED = ("llama", "mistral", "qwen2", "qwen3", "qwen3_5_text")  # their passes never wait for the host, as experts do
SPAN_STEP = 256  # a GPU reads its caches to a multiple of this length, and keeps a graph for each


class Batch:
    """Up to `rows` sequences of at most `capacity` tokens each, prompt and answer together."""

    @torch.inference_mode()
    def __init__(self, target: Target, rows: int, capacity: int) -> None:
        self.target = target
        self.decoder = target.batch_decoder(rows)
        self.decoder.reserve(capacity)
        self.rows: dict[int, tuple[Any, Sampler, bool]] = {}  # by row of the caches: a key, its text, and `keep`
        self.left: dict[int, Sampler] = {}  # the texts that the last step finished, whose caches still stand
        self.inputs = torch.zeros(2, rows, 1, dtype=torch.long, device=target.device)  # tokens, and their positions
        self.steps = 0
        self.backlogs = []
        for cache in self.decoder.caches:
            if isinstance(cache, TreeDeltaNet):
                cache.backlog = Backlog(cache.state)
                self.backlogs.append(cache.backlog)
        self.graphed = target.device.type == "cuda" and target.config.model_type in GRAPHED and is_plain(target.body)
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}  # by span, each with its logits
        self.kept = None if self.graphed else target.kept
        if self.kept:
            self.taps, width = Taps(self.decoder.body, self.kept.layer_ids), target.head.weight.shape[1]
            self.states = target.head.weight.new_empty(rows, capacity, (len(self.kept.layer_ids) + 1) * width)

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
        top_k: int = 0,
        keep: bool = True,
        **options: Any,
    ) -> None:
        """Take a prompt into a free row. Its last token goes through the next step with the other rows'.

        With `keep`, the finished text's hidden states go to `target.kept`, if there is one.
        """
        source, start = self._longest_match(prompt_ids[:-1])
        row = source if source in self.left else min(set(range(len(self) + 1)) - set(self.rows))
        self.left.pop(row, None)
        self._settle(slice(row, row + 1))  # or the last text's terms would outlive its state
        if start and source != row:
            self._move(source, row)
        for hidden in self.decoder.prefill(torch.tensor(prompt_ids, device=self.target.device)[start:-1], row, start):
            self._settle(slice(row, row + 1))
            if self.kept:
                self.states[row, start : start + len(hidden)] = self._tapped(hidden[None])[0]
            start += len(hidden)
        text = Sampler(self.target, prompt_ids, max_new_tokens, temperature, seed, top_k, **options)
        self.rows[row] = key, text, keep

    @torch.inference_mode()
    def step(self) -> list[tuple[Any, list[int]]]:
        """Add a token to each row. Returns the key and the answer of each row that is finished."""
        self._close_gaps()
        texts = [self.rows[row][1] for row in range(len(self))]
        positions = [len(text.prompt) + len(text.answer) - 1 for text in texts]
        idle = [0] * (self.inputs.shape[1] - len(texts))
        tokens = [(text.answer or text.prompt)[-1] for text in texts]
        self.inputs.copy_(send(torch.tensor([tokens + idle, positions + idle])[..., None], self.target.device))
        span = max(positions) + 1
        logits = self._replay(span) if self.graphed else self._logits(len(texts), span)
        self.steps += 1
        if self.steps % Backlog.LENGTH == 0:
            self._settle(slice(len(texts)))

        best = logits.argmax(-1)
        picks = [
            best[row] if text.greedy and text.stateless else text.choose(logits[row]) for row, text in enumerate(texts)
        ]
        for text, token in zip(texts, torch.cat(picks).tolist(), strict=True):
            text.add(token)
        self.left = {row: texts[row] for row in reversed(range(len(texts))) if not texts[row].room}
        for row, text in self.left.items():
            if self.kept and self.rows[row][2]:
                self.kept.add(text.prompt + text.answer, self.states[row, : positions[row] + 1])
        return [(self.rows.pop(row)[0], text.answer) for row, text in self.left.items()]

    def _longest_match(self, prompt: list[int]) -> tuple[int, int]:
        """The row whose caches hold most of this prompt's start, and how much. A recurrent layer cannot go back."""
        texts = {} if self.backlogs else self.left | {row: text for row, (_, text, _) in self.rows.items()}
        shared = {row: len(commonprefix([prompt, (text.prompt + text.answer)[:-1]])) for row, text in texts.items()}  # type: ignore[list-item]
        return max(shared.items(), key=lambda match: match[1], default=(-1, 0))

    def _tapped(self, hidden: Tensor) -> Tensor:
        return torch.cat([self.taps.take(hidden), hidden], dim=-1)

    def _move(self, source: int, row: int) -> None:
        self.decoder.move(source, row)
        if self.kept:
            self.states[row] = self.states[source]

    def _logits(self, rows: int, span: int) -> Tensor:
        """Put the first rows' inputs through the target: [rows, 1, V]."""
        tokens, positions = self.inputs[:, :rows]
        hidden = self.decoder(tokens, positions, tokens.new_ones(1, 1, dtype=torch.bool), slice(rows), span)
        self.decoder.commit()
        if self.kept:
            self.states[range(rows), positions[:, 0]] = self._tapped(hidden)[:, 0]
        return self.target.cap(self.decoder.head(hidden))

    def _replay(self, span: int) -> Tensor:
        """The same for all rows, as a CUDA graph: Python takes longer to launch a pass than a GPU to run it."""
        rows, span = self.inputs.shape[1], min(math.ceil(span / SPAN_STEP) * SPAN_STEP, self.decoder.capacity)
        if span in self.graphs:
            graph, logits = self.graphs[span]
            graph.replay()
            return logits
        logits = self._logits(rows, span)  # the warm-up is the step itself, as recording runs nothing
        pool = next((other.pool() for other, _ in self.graphs.values()), None)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool, capture_error_mode="thread_local"):
            self.graphs[span] = graph, self._logits(rows, span)
        return logits

    def _close_gaps(self) -> None:
        """Keep the rows in use together. While prompts keep coming they fill the gaps, and nothing moves."""
        for gap in sorted(set(range(len(self))) - set(self.rows)):
            last = max(self.rows)
            self._settle(slice(gap, gap + 1))
            self._settle(slice(last, last + 1))
            self._move(last, gap)
            self.rows[gap] = self.rows.pop(last)

    def _settle(self, rows: slice) -> None:
        for backlog in self.backlogs:
            backlog.settle(rows)

"""Plain decoding of many prompts at once, for writing data. A finished row makes room for the next prompt."""

from dataclasses import dataclass, field
from typing import Any

import torch

from target.decoder import Decoder
from target.sampling import sample
from target.target import Target


@dataclass
class _Row:
    key: Any
    prompt: list[int]
    max_new_tokens: int
    temperature: float
    seed: int
    top_k: int
    answer: list[int] = field(default_factory=list)


class Batch:
    """Up to `rows` sequences of at most `capacity` tokens each, prompt and answer together."""

    @torch.inference_mode()
    def __init__(self, target: Target, rows: int, capacity: int) -> None:
        self.target = target
        self.decoder = Decoder(target.body, target.head, rows)
        self.decoder.reserve(capacity)
        self.rows: list[_Row] = []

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
    ) -> None:
        """Take a prompt into a free row. Its last token goes through the next step with the other rows'."""
        for _ in self.decoder.prefill(torch.tensor(prompt_ids, device=self.target.device)[:-1], len(self.rows)):
            pass
        self.rows.append(_Row(key, prompt_ids, max_new_tokens, temperature, seed, top_k))

    @torch.inference_mode()
    def step(self) -> list[tuple[Any, list[int]]]:
        """Add a token to each row. Returns the key and the answer of each row that is finished."""
        rows, device = self.rows, self.target.device
        lengths = [len(row.prompt) + len(row.answer) for row in rows]
        tokens = torch.tensor([(row.answer or row.prompt)[-1:] for row in rows], device=device)
        positions = torch.tensor(lengths, device=device)[:, None] - 1
        itself = torch.ones(1, 1, dtype=torch.bool, device=device)
        hidden = self.decoder(tokens, positions, itself, slice(len(rows)), max(lengths))
        self.decoder.commit()
        logits = self.target.cap(self.decoder.head(hidden))
        picks = [
            sample(row_logits, [(row.seed, len(row.answer))], row.temperature, row.top_k)
            for row, row_logits in zip(rows, logits, strict=True)
        ]
        finished = []
        for index, token in reversed(list(enumerate(torch.cat(picks).tolist()))):
            row = rows[index]
            row.answer.append(token)
            if token in self.target.stop_ids or len(row.answer) == row.max_new_tokens:
                finished.append((row.key, row.answer))
                self.decoder.move(len(rows) - 1, index)  # the rows in use stay together
                rows[index] = rows[-1]
                rows.pop()
        return finished

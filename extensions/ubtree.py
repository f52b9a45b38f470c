"""UBTree's selector (arXiv 2609.39972): a token's rows of the codebooks are computed from the target's embedding of it.

A table learns each token apart, and most come up only a few times. An MLP on the embedding passes on to rare tokens
what common ones have taught it. It is added to DFlash 2's tables, so a published selector can take one too, and it is
folded into them when the drafter is saved: decoding costs the same, and every engine can read the result.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from extensions.selector import Selector
from model import Slots
from target import Target


class EmbeddingSelector(Selector):
    def __init__(self, config: Any, target: Target) -> None:
        super().__init__(config)
        self.target = target
        self.mean_embedding = target.embedding.weight.mean(0)  # all tokens share much of their embeddings
        self.predecessor_mlp = _mlp(config)
        self.successor_mlp = _mlp(config)

    def predecessors(self, tokens: Tensor) -> Tensor:
        return super().predecessors(tokens) + self.predecessor_mlp(self._features(tokens))

    def successors(self, tokens: Tensor) -> Tensor:
        return super().successors(tokens) + self.successor_mlp(self._features(tokens))

    def candidates(self, slots: Slots, soft: bool) -> tuple[Tensor, Tensor]:
        """A missing label is not put in: the MLP would learn to pick the odd one out, and decoding offers none."""
        columns = slots.log_q.detach().topk(self.top_k).indices
        if not soft:
            return columns, columns == slots.labels[..., None]
        return columns, slots.teacher.softmax(-1)[slots.teacher_rows[..., None], columns].float()

    def _features(self, tokens: Tensor) -> Tensor:
        centred = F.embedding(tokens, self.target.embedding.weight) - self.mean_embedding
        return F.rms_norm(centred.to(self.successor_codebook.dtype), centred.shape[-1:], eps=1e-6)

    def fold(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """A drafter's weights as those of a plain DFlash 2 drafter that scores the same."""
        mlps = ("candidate_selector.predecessor_mlp.", "candidate_selector.successor_mlp.")
        folded = {name: weight for name, weight in weights.items() if not name.startswith(mlps)}
        predecessors, successors = self.tables()
        folded["candidate_selector.predecessor_codebook"] = predecessors
        folded["candidate_selector.successor_codebook"] = successors
        return folded

    def tables(self) -> tuple[Tensor, Tensor]:
        vocabulary = torch.arange(len(self.successor_codebook), device=self.successor_codebook.device)
        parts = vocabulary.split(4096)  # the features of all would be as large as the embedding
        with torch.no_grad():
            predecessors = torch.cat([self.predecessors(part) for part in parts])
            successors = torch.cat([self.successors(part) for part in parts])
        return predecessors, successors


def _mlp(config: Any) -> nn.Sequential:
    up = nn.Linear(config.hidden_size, config.codebook_mlp, bias=False)
    down = nn.Linear(config.codebook_mlp, config.selector_rank, bias=False)
    nn.init.zeros_(down.weight)  # so that a selector that is fine-tuned starts as it was
    return nn.Sequential(up, nn.SiLU(), down)

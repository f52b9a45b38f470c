"""The text that the caches hold, so that a prompt which begins with it does not pay for it again.

Attention can go back to any token. A recurrent layer cannot, so its state is copied at a few places. Most lie shortly
before a prompt's end, where a template rewrites the last turn and where a new question differs from the last one.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from common.devices import send
from target.decoder import Decoder, shared_length

BEFORE_END = (16, 48, 128, 384, 1024)  # where a prompt's snapshots lie
SNAPSHOTS = 2 * len(BEFORE_END)  # at most: the first prompt's, and the newest


class History:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.tokens: list[int] = []
        self.snapshots: dict[int, list[Tensor]] = {}  # the recurrent states, by how many tokens they have seen
        self.settled = False  # whether the recurrent state is that after `tokens`, and not halfway through a commit

    def prefill(self, prompt: list[int], reuse: int = 0) -> Iterator[Tensor]:
        """Run what the caches lack of the prompt, its last token at least. Yields each chunk's last hidden states."""
        reusable = prompt[: max(0, min(reuse, len(prompt) - 1))]
        shared = shared_length(self.tokens, reusable)
        start = self._rewind(shared)
        if self.decoder.recurrent and start > 0:
            self._keep_snapshot(start, [state.clone() for state in self.decoder.states()])
        wanted = sorted({shared, *(len(prompt) - distance for distance in BEFORE_END)})

        chunk_length = self.decoder.chunk_length(len(prompt))
        for begin in range(start, len(prompt), chunk_length):
            chunk = prompt[begin : begin + chunk_length]
            hidden = self.decoder.run_chain(send(torch.tensor(chunk), self.decoder.device), begin)
            for length in wanted:
                if self.decoder.recurrent and begin < length <= begin + len(chunk):
                    self._keep_snapshot(length, self.decoder.states_after(length - begin))
            self.settled = False
            self.decoder.commit_chains([len(chunk)])
            self.extend(chunk)
            yield hidden

    def extend(self, tokens: list[int]) -> None:
        """After a commit of these tokens."""
        self.tokens += tokens
        self.settled = True

    def _keep_snapshot(self, length: int, states: list[Tensor]) -> None:
        self.snapshots[length] = states
        if len(self.snapshots) > SNAPSHOTS:
            middle = sorted(self.snapshots)[SNAPSHOTS // 2]
            del self.snapshots[middle]

    def _rewind(self, length: int) -> int:
        """Go back to this many tokens, or to the last snapshot before them. Returns how many are left."""
        self.snapshots = {seen: states for seen, states in self.snapshots.items() if seen <= length}
        if self.settled and length == len(self.tokens):
            return length
        self.settled = False
        if self.decoder.recurrent:
            length = max(self.snapshots, default=0)
            self.decoder.forget(0)
            for state, saved in zip(self.decoder.states(), self.snapshots.get(length, ()), strict=False):
                state.copy_(saved)
        del self.tokens[length:]
        self.settled = True
        return length

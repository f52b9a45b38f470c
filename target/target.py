"""The target: a frozen Hugging Face model that gives hidden states to learn from, and verifies trees."""

import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common.devices import has_values, pick_device, pick_dtype, send
from common.messages import Refusal, refusing_errors
from target.attention import without_cudnn
from target.check import Reference, check_target, own_logits
from target.decoder import Decoder, History, Taps, capacity_for
from target.fast import Packs
from target.info import TargetInfo, read_info
from target.inspection import digest, is_quantised, outline, plain_embedding, plain_head, weights_checksum
from target.kept import KeptStates
from target.load import load_model, tell_limits
from target.ondisk import bring_in, left_on_disk

_locks: WeakKeyDictionary = WeakKeyDictionary()  # kept apart, so that a target or its drafter can be copied


class Target(TargetInfo):
    """Decodes one sequence at a time: `prefill`, then `verify` and `commit` in turns. `.model` is left untouched."""

    def __init__(self, model: Any, tokenizer: Any = None, compile: bool = False) -> None:
        super().__init__(model.name_or_path, model.config, model.generation_config, tokenizer)
        self._model, self.compile = model.requires_grad_(False), compile
        capped = model.config.model_type != "gemma3"  # that wrapper leaves out its text model's cap
        self.softcap: float | None = getattr(self.config, "final_logit_softcapping", None) if capped else None
        self._scale = (getattr(self.config, "logit_scale", None) or 1) / getattr(self.config, "logits_scaling", 1)
        self.costs: dict[int, dict[int, float]] = {}  # for the automatic budget: length -> nodes -> seconds a pass
        self.kept: KeptStates | None = None  # train.py can set this
        self.fewest = 0  # nodes that a compiled tree is padded to
        self.sequence = 0  # counts prefills, so that a loop can tell when another has taken over the cache
        if compile and is_quantised(model):
            raise Refusal(f"target {self.name} is quantised, and its layers do not compile: leave compile off")
        tell_limits(self.name, model)
        self._adopt()

    @classmethod
    def from_pretrained(
        cls,
        name_or_dir: str | Path | TargetInfo,
        device: str | torch.device = "auto",
        dtype: str | torch.dtype = "auto",
        compile: bool = False,
    ) -> "Target":
        """Load a model or an adapter, from a folder or the hub. `auto` is the accelerator if there is one."""
        device = pick_device(device)
        dtype = pick_dtype(dtype, device)
        info = name_or_dir if isinstance(name_or_dir, TargetInfo) else read_info(name_or_dir)
        return cls(load_model(info, device, dtype, lean=not compile), info.tokenizer, compile)

    @property
    def model(self) -> Any:
        self.load_weights()
        return self._model

    @model.setter
    def model(self, model: Any) -> None:
        self._model = model

    def load_weights(self) -> None:
        """Those that were left on disk. Do it before decoding, or they are packed twice."""
        bring_in(self._model)

    @torch.inference_mode(False)  # a drafter trains through the head
    @torch.no_grad()
    def _adopt(self) -> None:
        """Take the model as it is now, and check that the teacher and the tree pass compute what it computes."""
        model = self._model.eval()
        for made in ("identity", "_decoder", "_history", "_run_commit"):
            vars(self).pop(made, None)
        self._graphs: dict[Callable, Callable] = {}
        self.rehearsed: set[tuple] = set()  # the shapes of round whose graphs are made
        advice = f"cannot use {self.name} as a target: its layers do not run a tree. Use another family"
        with refusing_errors(advice), without_cudnn(model.device):
            real = has_values(next(model.parameters()))
            logits = own_logits(model) if real else None  # first: some quantised models unpack in their first pass
            self.body, self.embedding, self.head = model.get_decoder(), plain_embedding(model), plain_head(model)
            self.device, self.dtype = self.head.weight.device, self.head.weight.dtype
            self._reference, self._packs = Reference(self.body, self.head), Packs(self.dtype)
            if logits is not None:
                check_target(self, Decoder(self._reference), logits, self._reference)
            self._marks = self._read_marks()

    def _read_marks(self) -> tuple[int, int]:
        with without_cudnn(self.device):
            return outline(self._model), weights_checksum([*self._model.parameters(), *self._model.buffers()])

    def _follow_changes(self) -> None:
        """Renew whatever was made from the model, the caches included, if it has changed since."""
        marks = self._read_marks()
        if marks == self._marks:
            return
        self.sequence += 1
        if marks[0] != self._marks[0]:
            self.costs.clear()
        elif self.compile and self.head is self._model.get_output_embeddings():  # graphs read the weights in place
            vars(self).pop("identity", None)
            self._reference.clear()
            self._packs.clear()
            self._history, self._marks = History(self._decoder), marks
            return
        self._marks = (0, 0)  # until the check has passed
        self._adopt()

    @property
    def lock(self) -> threading.RLock:
        """Held for a round, since the caches are shared."""
        return _locks.setdefault(self, threading.RLock())

    @cached_property
    def identity(self) -> str:
        """What the target is, wherever it lies and whether it runs in fp32 or bf16."""
        held = {*self.body.parameters(), *self._model.get_output_embeddings().parameters()}
        return digest(chain(held, left_on_disk(self.body)))

    def cap(self, logits: Tensor) -> Tensor:
        """What the model does to its head's output."""
        logits = logits if self._scale == 1 else logits * self._scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap

    @torch.no_grad()
    def hidden_states(
        self, input_ids: Tensor, layer_ids: Sequence[int], lengths: Tensor | Sequence[int] | None = None
    ) -> tuple[Tensor, Tensor]:
        """For a packed row [1, T]: the tapped layers' outputs [1, T, K*H] and the final-normed states [1, T, H].

        Documents run apart, because recurrent layers would carry their state across any mask.
        """
        self.load_weights()
        documents = input_ids[0].split([input_ids.shape[1]] if lengths is None else [int(n) for n in lengths])
        kept = self.kept if self.kept and self.kept.layer_ids == tuple(layer_ids) else None
        states: list[Any] = [kept and kept.get(document.tolist()) for document in documents]
        waiting = sorted((i for i, known in enumerate(states) if known is None), key=lambda i: -len(documents[i]))
        similar = 0.75 if self.device.type == "cuda" else 1.0  # a GPU would rather pad than launch more passes
        while waiting:
            group = [i for i in waiting if len(documents[i]) >= similar * len(documents[waiting[0]])]
            waiting = waiting[len(group) :]
            padded = pad_sequence([documents[i] for i in group], batch_first=True)  # on the right: no mask is needed
            with self.lock, without_cudnn(self.device), closing(Taps(self.body, layer_ids)) as taps:
                hidden = self.body(input_ids=padded.to(self.device), use_cache=False).last_hidden_state
            for i, both in zip(group, torch.cat([taps.take(hidden), hidden], dim=-1), strict=True):
                states[i] = both[: len(documents[i])]
                if kept:
                    kept.add(documents[i].tolist(), states[i])
        width = self.head.weight.shape[1]
        parts = (each.to(self.device).split([len(layer_ids) * width, width], dim=-1) for each in states)
        tapped, last = map(torch.cat, zip(*parts, strict=True))
        return tapped[None], last[None]

    @torch.inference_mode()
    def prefill(
        self, prompt_ids: Sequence[int], layer_ids: Sequence[int] = (), reuse: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Start a sequence. Returns the next token's logits [1, V] and the tapped states [n, K*H] of the last n tokens.

        Up to `reuse` first tokens are not run again, if the last sequence began with them.
        """
        self.sequence += 1
        self._follow_changes()
        self.reserve(len(prompt_ids))
        self._taps.layer_ids = tuple(layer_ids)
        tapped = []
        for hidden in self._history.prefill(list(map(int, prompt_ids)), reuse, self.device):
            tapped.append(self._taps.take(hidden[None])[0])
        return self.cap(self._decoder.head(hidden[-1:])), torch.cat(tapped)

    @torch.inference_mode()
    def verify(self, tokens: Tensor, positions: Tensor, ancestors: Tensor) -> tuple[Tensor, Tensor]:
        """One pass over a tree of N nodes, root first. Returns logits [N, V] and the tapped states [N, K*H].

        `ancestors` [N, N] is true where node j is node i or an ancestor of it; parents come before children.
        """
        nodes, length = len(tokens), len(self._history.tokens)
        self._nodes, self._size = tokens, self.padded_size(nodes)
        self.reserve(length + self._size)
        if self.compile:
            torch.compiler.cudagraph_mark_step_begin()
            extra = self._size - nodes  # padding nodes are roots that nobody sees
            tokens, positions = F.pad(tokens, (0, extra)), F.pad(positions, (0, extra), value=length)
            ancestors = torch.block_diag(ancestors, torch.eye(extra, dtype=torch.bool, device=ancestors.device))
        span = self.capacity if self.compile else length + nodes
        inputs = [send(tensor, self.device) for tensor in (tokens, positions, ancestors)]
        logits, tapped = self._run_tree(*inputs, span)
        return logits[:nodes], tapped[:nodes]

    @torch.inference_mode()
    def commit(self, path: Sequence[int]) -> None:
        """Keep these nodes of the last tree, from the root down, and drop the rest."""
        tokens = self._nodes.tolist()
        self._history.settled = False
        if self.compile or len(path) < self._size:
            repeats = [path[-1]] * (self._size - len(path)) if self.compile else []  # land past the end, unread
            self._run_commit(send(torch.tensor([*path, *repeats]), self.device))
        else:
            self._decoder.commit()
        self._history.extend([tokens[node] for node in path])

    @torch.inference_mode()
    def reserve(self, length: int) -> None:
        self._decoder.reserve(capacity_for(length))

    @property
    def capacity(self) -> int:
        return self._decoder.capacity

    def padded_size(self, nodes: int) -> int:
        """Compiled passes come in a few sizes: the root alone, or with 16, 32, 64, ... more nodes."""
        return 1 + (1 << (max(nodes - 1, self.fewest, 16) - 1).bit_length()) if self.compile and nodes > 1 else nodes

    def compiled(self, method: Any) -> Callable:
        """With `compile`, the method as one graph per shape, which a GPU replays as a CUDA graph."""
        if not self.compile:
            return method
        if (function := method.__func__) not in self._graphs:
            graph = torch.compile(function, mode="reduce-overhead", fullgraph=True, dynamic=False)
            self._graphs[function] = torch._dynamo.config.patch(recompile_limit=64)(graph)  # sizes times capacities
        return partial(self._graphs[function], method.__self__)

    @property
    def decoding_head(self) -> Callable[[Tensor], Tensor]:
        """The head, packed where that is faster."""
        return self._decoder.head

    def batch_decoder(self, rows: int) -> Decoder:
        """One with caches of its own, on the same packed weights."""
        with self.lock:
            self._follow_changes()
            return Decoder(self._reference, rows, self._packs)

    @cached_property
    def _decoder(self) -> Decoder:
        decoder = Decoder(self._reference, packs=None if self.compile else self._packs)
        self._taps, self._history = Taps(decoder.body), History(decoder)
        self._run_tree, self._run_commit = self.compiled(self._tree_pass), self.compiled(decoder.commit)
        return decoder

    def _tree_pass(self, tokens: Tensor, positions: Tensor, ancestors: Tensor, span: int) -> tuple[Tensor, Tensor]:
        start = None if self.compile else span - len(tokens)
        hidden = self._decoder(tokens[None], positions[None], ancestors, slice(1), span, start)
        return self.cap(self._decoder.head(hidden[0])), self._taps.take(hidden)[0]

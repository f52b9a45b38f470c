"""The target: a frozen Hugging Face model that gives hidden states to learn from, and verifies trees."""

import copy
from collections.abc import Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from common.devices import has_values, pick_device, pick_dtype, send, without_cudnn
from common.messages import Refusal, refusing_errors, say
from target.check import TREE_DIFFERS, Reference, check_target, own_logits, tree_pass_agrees
from target.decoder import Decoder, Taps, capacity_for
from target.history import History
from target.info import TargetInfo, read_info
from target.inspection import (
    checksum,
    digest,
    hooks_of,
    ignored_generation_mode,
    is_quantised,
    logit_bound_of,
    logit_scale_of,
    plain_embedding,
    plain_head,
)
from target.kept import KeptStates
from target.load import load_model, tell_limits
from target.lock import lock_of

HAS_FAST = (Path(__file__).parents[1] / "fast").is_dir()  # a fork may have deleted it
DERIVED = ("identity", "decoder", "graphs", "_history", "kernel")  # made from the model, and anew when it changes


def frozen(layer: Any) -> Any:
    """The layer as a drafter borrows it: on the same memory, but no gradient reaches the model through it."""
    if not any(parameter.requires_grad for parameter in layer.parameters()):
        return layer
    detached = {id(each): nn.Parameter(each.detach(), requires_grad=False) for each in layer.parameters()}
    return copy.deepcopy(layer, detached)


class Target(TargetInfo):
    """Decodes one sequence at a time: `prefill`, then `verify` and `commit` for each round.

    The model is put in eval mode, and is otherwise untouched.
    """

    kernel: Any = None  # a fast.target.KernelTarget, if kernel.c runs this model

    def __init__(
        self, model: Any, tokenizer: Any = None, compile: bool = False, graphs: bool = True, kernel: bool = True
    ) -> None:
        super().__init__(model.name_or_path, model.config, model.generation_config, tokenizer)
        self._model = model
        self.compile = compile
        self._wants_graphs = graphs and HAS_FAST
        self._wants_kernel = kernel and HAS_FAST and not compile
        self._told: set[str] = set()  # why graphs have been turned off, which is said once
        self.kept: KeptStates | None = None  # a cache for `hidden_states`
        self.sequence = 0  # changes whenever the caches are given to another text
        if compile and is_quantised(model):
            raise Refusal(f"target {self.name} is quantised, and its layers do not compile: leave compile off")
        self._adopt()

    @classmethod
    def from_pretrained(
        cls,
        name_or_dir: str | Path | TargetInfo,
        device: str | torch.device = "auto",
        dtype: str | torch.dtype = "auto",
        compile: bool = False,
        graphs: bool = True,
        kernel: bool = True,
    ) -> "Target":
        """Load a model or an adapter, from a folder or the hub. `auto` is the accelerator if there is one."""
        device = pick_device(device)
        dtype = pick_dtype(dtype, device)
        info = name_or_dir if isinstance(name_or_dir, TargetInfo) else read_info(name_or_dir)
        for_kernel = kernel and HAS_FAST and not compile and device.type == "cpu"
        model = load_model(info, device, dtype, for_kernel)
        return cls(model.requires_grad_(False), info.tokenizer, compile, graphs, kernel)

    # -----------------------------------------------------------------------------------------------------------------
    # The model, which may be edited between two texts

    @property
    def model(self) -> Any:
        self._widen()
        return self._model

    @model.setter
    def model(self, model: Any) -> None:
        self._model = model

    def _widen(self) -> None:
        for layer in self._narrow_layers():
            layer.widen()

    def _narrow_layers(self) -> list[Any]:
        """Those that were left in 16 bits for the kernel. Nobody can have edited them, as `model` widens them."""
        return [layer for layer in self._model.modules() if hasattr(layer, "widen")]

    def __getstate__(self) -> dict[str, Any]:
        """A copy adopts its own model when it is first used. What was made from this one holds addresses."""
        return {name: value for name, value in vars(self).items() if name not in DERIVED} | {"checksum": None}

    @torch.inference_mode(False)  # a drafter trains through the head
    @torch.no_grad()
    def _adopt(self) -> None:
        """Take the model as it is now, and check that the teacher and the tree pass compute what it computes."""
        model = self._model.eval()
        tell_limits(self.name, model)
        self.logit_bound = logit_bound_of(model)
        self._scale = logit_scale_of(model)
        for name in DERIVED:
            vars(self).pop(name, None)
        advice = f"the check of target {self.name} broke off, on {model.device.type} in {model.dtype}"
        with refusing_errors(advice), without_cudnn(model.device):
            is_real = has_values(next(model.parameters()))
            logits = own_logits(model) if is_real else None  # first: some quantised models unpack in their first pass
            self.body = model.get_decoder()
            self.embedding = frozen(plain_embedding(model))
            self.head = frozen(plain_head(model))
            self.device = self.head.weight.device
            self.dtype = self.head.weight.dtype
            self._reference = Reference(self.body, self.head)
            if logits is not None:
                decoder = Decoder(self.body, self.head)
                check_target(self, decoder, logits, self._reference)
                self._choose_tree_pass(decoder)
            self.checksum: int | None = self._current_checksum()

    def _choose_tree_pass(self, plain: Decoder) -> None:
        """The kernel's or else PyTorch's, whichever is the first to agree with the model's own forward."""
        fault = None
        if self._wants_kernel and self.device.type == "cpu" and not is_quantised(self._model):
            from fast.target import KernelTarget, NoKernel

            try:
                self.kernel = KernelTarget(self._reference, plain)
                return
            except NoKernel as error:
                fault = error
        self._widen()
        if not tree_pass_agrees(plain, self._reference):
            raise Refusal(f"cannot use {self.name} as a target: {TREE_DIFFERS}")
        if fault:
            say(f"Decoding with PyTorch, which is slower: {fault}")

    @torch.no_grad()
    def _current_checksum(self) -> int:
        model = self._model
        facts: list[object] = [checksum(model, but={layer.weight for layer in self._narrow_layers()})]
        facts.append(ignored_generation_mode(model))  # the sampler reads the rest of that config for each text
        facts += [parameter.requires_grad for parameter in model.parameters()]  # which `frozen` has read
        if any(map(hooks_of, model.modules())):  # a hook may read anything, so only a pass tells what it does now
            with without_cudnn(self.device):
                two_tokens = torch.arange(2, device=model.device)[None]
                facts.append(model(input_ids=two_tokens).logits.float().norm().item())
        return hash(tuple(facts))

    def _follow_changes(self) -> None:
        """Renew whatever was made from the model, the caches included, if it has changed."""
        if self._current_checksum() != self.checksum:
            self.checksum = None  # until the check has passed
            self.sequence += 1
            self._adopt()

    @cached_property
    def identity(self) -> str:
        """What the target is, wherever it lies and whether it runs in fp32 or bf16."""
        for layer in self._narrow_layers():
            layer.check_file()
        held = {*self.body.parameters(), *self._model.get_output_embeddings().parameters()}
        return digest(held)

    def softcap(self, logits: Tensor) -> Tensor:
        """What the model does to its head's output: it may scale the logits, and bound them smoothly."""
        if self._scale != 1:
            logits = logits * self._scale
        if self.logit_bound is not None:
            logits = torch.tanh(logits / self.logit_bound) * self.logit_bound
        return logits

    # -----------------------------------------------------------------------------------------------------------------
    # Training

    @torch.no_grad()
    def hidden_states(
        self, input_ids: Tensor, layer_ids: Sequence[int], lengths: Tensor | Sequence[int] | None = None
    ) -> tuple[Tensor, Tensor]:
        """For a packed row [1, T]: the tapped layers' outputs [1, T, K*H] and the final-normed states [1, T, H].

        Documents run apart, because recurrent layers would carry their state across any mask.
        """
        sizes = [input_ids.shape[1]] if lengths is None else [int(length) for length in lengths]
        documents = input_ids[0].split(sizes)
        kept = self.kept if self.kept and self.kept.layer_ids == tuple(layer_ids) else None
        states: list[Any] = [kept.get(document.tolist()) if kept else None for document in documents]

        missing = [i for i, known in enumerate(states) if known is None]
        if missing and self.kernel:  # it has copies of the weights, which an edit would leave behind
            with lock_of(self):
                self._follow_changes()
        for group in self._group_by_length(missing, sizes):
            padded = pad_sequence([documents[i] for i in group], batch_first=True)  # on the right: no mask is needed
            with lock_of(self):
                made = self._run_documents(padded.to(self.device), layer_ids)
            for i, both in zip(group, made, strict=True):
                states[i] = both[: sizes[i]]
                if kept:
                    kept.add(documents[i].tolist(), states[i])

        tapped_width = len(layer_ids) * self.head.weight.shape[1]
        states = [each.to(self.device) for each in states]
        tapped = torch.cat([each[:, :tapped_width] for each in states])
        last = torch.cat([each[:, tapped_width:] for each in states])
        return tapped[None], last[None]

    def _run_documents(self, documents: Tensor, layer_ids: Sequence[int]) -> Tensor:
        """For documents [B, T]: the tapped states and the last ones, side by side as [B, T, (K+1)*H]."""
        if self.kernel and self.kernel.wins_on_documents:
            return torch.stack([self.kernel.run_document(document, layer_ids) for document in documents])
        with without_cudnn(self.device), closing(Taps(self.body, layer_ids)) as taps:
            hidden = self.body(input_ids=documents, use_cache=False).last_hidden_state
        return torch.cat([taps.take(hidden), hidden], dim=-1)

    def _group_by_length(self, documents: list[int], sizes: list[int]) -> list[list[int]]:
        """The documents of each pass. A GPU would rather pad by a quarter than launch another."""
        groups: list[list[int]] = []
        for document in sorted(documents, key=lambda i: -sizes[i]):
            if groups and self.device.type == "cuda" and sizes[document] >= 0.75 * sizes[groups[-1][0]]:
                groups[-1].append(document)
            else:
                groups.append([document])
        return groups

    def batch_decoder(self, rows: int) -> Decoder:
        """One with caches of its own."""
        with lock_of(self):
            self._follow_changes()
            return self.kernel.decoder(rows) if self.kernel else Decoder(self.body, self.head, rows)

    # -----------------------------------------------------------------------------------------------------------------
    # Decoding

    @torch.inference_mode()
    def prefill(
        self, prompt_ids: Sequence[int], layer_ids: Sequence[int] = (), reuse: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Start a sequence. Returns the next token's logits [1, V] and the tapped states [n, K*H] of the last n tokens.

        Up to `reuse` first tokens are not run again, if the last sequence began with them.
        """
        sequence = self.sequence + 1  # by one, whether or not the model has changed
        self._follow_changes()
        self.sequence = sequence
        self.decoder.reserve(capacity_for(len(prompt_ids)))
        self.decoder.layer_ids = tuple(layer_ids)
        tapped = []
        for hidden in self._history.prefill(list(map(int, prompt_ids)), reuse):
            last_hidden = hidden[-1:]
            tapped.append(self.decoder.tree.tapped[0])
        if self.has_fixed_shapes:  # a pass then reads past the text's end, and a mask cannot hide an old NaN
            self.decoder.zero_from(len(prompt_ids))
        return self.softcap(self.decoder.head(last_hidden)), torch.cat(tapped)

    @torch.inference_mode()
    def verify(self, tokens: Sequence[int], positions: Sequence[int], ancestors: Tensor) -> tuple[Tensor, Tensor]:
        """One pass over a tree of N nodes, root first. Returns logits [N, V] and the tapped states [N, K*H].

        `ancestors` [N, N] is true where node j is node i or an ancestor of it; parents come before children.
        Both results last until the next pass.
        """
        nodes = torch.from_numpy(np.array([np.asarray(tokens), np.asarray(positions)], dtype=np.int64))
        ancestors = torch.as_tensor(ancestors, dtype=torch.bool).contiguous()
        length = len(self._history.tokens)
        if self.has_fixed_shapes:
            from fast.padded import verify

            logits, tapped, tree = verify(self, nodes, ancestors, length)
        else:
            self.decoder.reserve(capacity_for(length + len(tokens)))
            on_device = send(nodes, self.device), send(ancestors, self.device)
            logits, tapped, tree = self.tree_pass(length + len(tokens), length, *on_device)
        self._last_pass = nodes.numpy()[0], tapped, tree
        return logits[: len(tokens)], tapped[: len(tokens)]

    def tree_pass(self, span: int, start: int | None, nodes: Tensor, ancestors: Tensor) -> tuple:
        """The device's part of `verify`, on tokens and positions [2, N]. TreePass explains `span` and `start`."""
        hidden = self.decoder(nodes[:1], nodes[1:], ancestors, slice(1), span, start)
        tree = self.decoder.tree
        return self.softcap(self.decoder.head(hidden[0])), tree.tapped[0], tree

    @torch.inference_mode()
    def commit(self, path: Sequence[int]) -> Tensor:
        """Keep these nodes of the last tree, from the root down, and drop the rest. Returns their tapped states."""
        tokens, tapped, tree = self._last_pass
        self._history.settled = False
        if tree.start is None:
            from fast.padded import commit

            tapped = commit(self, tree, tapped, list(path), len(self._history.tokens))
        elif path[-1] == len(path) - 1:  # the pass's first nodes, so there is no gap to close
            self.decoder.commit_chains([len(path)])
            tapped = tapped[: len(path)]
        else:
            nodes = send(torch.tensor(path), self.device)
            self.decoder.commit(nodes)
            tapped = tapped.index_select(0, nodes)
        self._history.extend(tokens[list(path)].tolist())
        return tapped

    @cached_property
    def decoder(self) -> Decoder:
        """The layers that decode, with the caches of the current text. An edit to the model brings a new one."""
        if self.kernel:
            return self.kernel.decoder()
        decoder = Decoder(self.body, self.head)
        if self.graphs:
            from fast.padded import prepare

            prepare(decoder, self.compile)
        return decoder

    @cached_property
    def _history(self) -> History:
        return History(self.decoder)

    # -----------------------------------------------------------------------------------------------------------------
    # CUDA graphs and compiled layers need shapes that do not change. fast/padded.py has those passes.

    def new_graphs(self, compile: bool = False, pooled: bool = False) -> Any:
        """A fast.graphs.Graphs for functions that run this target's layers, or None if there is no use for one."""
        if not (compile or (self._wants_graphs and self.device.type == "cuda")):
            return None
        from fast.graphs import Graphs

        graphs = Graphs(self.device, self._wants_graphs, compile, pooled)
        graphs.told = self._told
        if any(map(hooks_of, self.body.modules())):
            graphs.turn_off("the target has a hook, which a replay would not call")
        return graphs

    @cached_property
    def graphs(self) -> Any:
        return self.new_graphs(self.compile)

    @property
    def has_fixed_shapes(self) -> bool:
        return bool(self.graphs and self.graphs.fixed_shapes)

    def padded_size(self, nodes: int) -> int:
        """Where shapes are fixed, a tree is the root alone, or the root and 16, 32, 64, ... more nodes."""
        return 1 + self.graphs.size(nodes - 1) if self.graphs else nodes

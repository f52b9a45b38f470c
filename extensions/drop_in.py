"""`speed_up(model, drafter)`: a loaded model's own `generate`, with DDTree in place of its token-by-token loop.

transformers reads the arguments, and prepares the generation config, the logits processors and the stopping criteria.
Its last step is a decoding loop: `_beam_search`, `_assisted_decoding`, or `_sample` for greedy and sampled text.
We replace `_sample` alone, and hand back to it whatever a tree cannot do.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationMixin
from transformers.generation import GenerateDecoderOnlyOutput

from common.devices import argmax
from common.messages import Refusal, say
from ddtree import check_budget, decode, make_method
from model import Drafter
from target import Target
from target.lock import lock_of
from target.sampling import Sampler, read_prompt

Model = TypeVar("Model", bound=nn.Module)


def speed_up(model: Model, drafter: str | Path, tree_budget: int | str = "auto") -> Model:
    """Make `model.generate` decode with this drafter, a folder or a hub name. Returns the model."""
    check_budget(tree_budget)
    if not isinstance(drafter, str | Path):
        raise Refusal(f"the drafter is a {type(drafter).__name__}: give its folder or hub name")
    inner = generating_model(model)
    before = inner.generate
    if not (isinstance(before, TreeGenerate) or is_own(inner, "generate")):
        raise Refusal("model.generate has been replaced, and would be bypassed: call speed_up first, and wrap it after")

    with lock_of(inner):
        inner.generate = TreeGenerate(inner, drafter, tree_budget)  # first, or the target would take it for an edit
        try:
            inner.generate.load()
        except BaseException:
            del inner.generate
            if isinstance(before, TreeGenerate):
                inner.generate = before
            raise
    return model


def generating_model(model: Any) -> Any:
    """The transformers model itself, which may lie inside a wrapper such as PEFT's or torch.compile's."""
    if isinstance(model, nn.Module):
        for module in model.modules():
            if isinstance(module, GenerationMixin):
                return module
    raise Refusal(f"a {type(model).__name__} is no transformers model that generates: give one, such as pipe.model")


def is_own(model: Any, method: str) -> bool:
    """Whether the model still has its class's method of this name."""
    return getattr(getattr(model, method), "__func__", None) is getattr(type(model), method)


class TreeGenerate:
    """Stands in for one model's `generate`."""

    def __init__(self, model: Any, name: str | Path, budget: int | str, drafter: Drafter | None = None) -> None:
        self.model = model
        self.name = os.path.abspath(name) if os.path.isdir(name) else name  # the drafter's, to load it again
        self.budget = budget
        self.drafter = drafter  # its target wraps the model
        self.loaded_for = (model.device, model.dtype)
        self.is_decoding = False
        self.last_notice = ""

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model loads a drafter of its own, at its first call."""
        return vars(self) | {"drafter": None, "is_decoding": False}

    @torch.inference_mode(False)  # the drafter outlives the caller's mode
    def load(self) -> Drafter:
        """The drafter, which is loaded again if the model has been moved or cast."""
        model = self.model
        if self.drafter is None or self.loaded_for != (model.device, model.dtype):
            self.drafter = None  # frees the last one's memory
            modes = {module: module.training for module in model.modules()}
            try:
                self.drafter = Drafter.from_pretrained(self.name, Target(model))
            finally:  # a Target puts its model in eval mode
                for module, mode in modes.items():
                    module.training = mode
            self.loaded_for = (model.device, model.dtype)
        return self.drafter

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        model_class = type(self.model)
        has_own_cache = any(isinstance(value, Cache) for value in options.values())
        with lock_of(self.model):  # other threads wait here
            if has_own_cache or self.is_decoding:  # a logits processor may call `generate`, in this very thread
                return model_class.generate(self.model, *arguments, **options)

            # transformers looks `_sample` up on the class. So it gets a twin: the same attributes, under a subclass.
            subclass = type(model_class.__name__, (model_class,), {"_sample": self.sample})
            subclass.__module__ = model_class.__module__
            twin: Any = object.__new__(subclass)
            twin.__dict__ = vars(self.model)
            return model_class.generate(twin, *arguments, **options)

    def sample(self, twin: Any, input_ids: Tensor, **prepared: Any) -> Any:
        """Takes and returns what `_sample` does."""
        model = self.model
        text = self.write(input_ids, prepared) if tree_can_write(model, input_ids, **prepared) else None
        if text is None:
            return model._sample(input_ids, **prepared)
        if not text.has_stopped:  # at the end of the target's context, which transformers goes past
            for name in ("position_ids", "mm_token_type_ids"):  # the prompt's
                prepared.pop(name, None)
            return model._sample(text.ids, **prepared | {"attention_mask": torch.ones_like(text.ids)})

        if text.streamer is not None:
            text.streamer.end()
        if not prepared["generation_config"].return_dict_in_generate:
            return text.ids
        cache: dict[str, Any] = {name: value for name, value in prepared.items() if isinstance(value, Cache)}
        if cache:  # the caller may go on from it, so the model's own pass fills it
            model(input_ids=text.ids[:, :-1].to(model.device), use_cache=True, logits_to_keep=1, **cache)
        return GenerateDecoderOnlyOutput(sequences=text.ids, **cache)

    def write(self, input_ids: Tensor, prepared: dict[str, Any]) -> "PreparedSampler | None":
        """Decode with trees. None if the prompt or an edit to the model rules them out, before any token is picked."""
        text = None
        self.is_decoding = True
        try:
            drafter = self.load()
            text = PreparedSampler(drafter.target, input_ids, **prepared)
            method = make_method(drafter.target, drafter, "all", self.budget)
            for _ in decode(drafter.target, method, text):
                pass
            return text
        except Refusal as error:
            if text and text.answer:
                raise
            if str(error) != self.last_notice:
                say(f"Decoding with transformers' own generate, which is slower: {error}")
            self.last_notice = str(error)
            return None
        finally:
            self.is_decoding = False


# Of all that `_sample` is given, these do not change what the model computes.
NOT_INPUTS = {"logits_processor", "stopping_criteria", "streamer", "tokenizer", "use_cache", "logits_to_keep"}


def tree_can_write(model: Any, input_ids: Tensor, generation_config: Any, synced_gpus: bool, **prepared: Any) -> bool:
    """Whether the call is for the tokens of one text, from its ids alone, by the model as the target has checked it."""
    config = generation_config
    if len(input_ids) != 1 or synced_gpus or config.cache_implementation not in (None, "dynamic"):
        return False
    if config.output_scores or config.output_logits or config.output_attentions or config.output_hidden_states:
        return False
    if any(module.training for module in model.modules()) or torch.is_autocast_enabled(model.device.type):
        return False
    if not is_own(model, "prepare_inputs_for_generation"):  # PEFT's prompt tuning adds its tokens there
        return False

    of_plain_text = {
        "attention_mask": torch.tensor(1),
        "position_ids": torch.arange(input_ids.shape[1]),
        "mm_token_type_ids": torch.tensor(0),
    }
    for name, value in prepared.items():
        is_empty = value is None or (isinstance(value, dict) and not value)  # as the images' features may be
        if name in NOT_INPUTS or is_empty or isinstance(value, Cache):
            continue
        if name not in of_plain_text or value.shape[-1] != input_ids.shape[1]:
            return False
        if (value.cpu() != of_plain_text[name]).any():
            return False
    return True


class PreparedSampler(Sampler):
    """Takes its rules from transformers, and none from the target. For each token it does what `_sample` does."""

    def __init__(
        self,
        target: Target,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        streamer: Any = None,
        **_: Any,
    ) -> None:
        self.prompt = read_prompt(target, input_ids)
        self.answer = []
        self.ids: Any = input_ids
        self.processors = logits_processor
        self.criteria = stopping_criteria
        self.streamer = streamer
        self.has_stopped = False
        room = min(generation_config.max_length, target.max_length) - len(self.prompt)
        self.limit = max(room, 1)
        self.greedy = not generation_config.do_sample
        self.temperature = 0.0 if self.greedy else generation_config.temperature or 1.0  # a hint for the tree
        self.seed = 0 if self.greedy else int(torch.randint(2**62, ()))  # so that torch.manual_seed repeats a sample

    @property
    def room(self) -> int:
        return 0 if self.has_stopped else self.limit - len(self.answer)

    def pick(self, logits: Tensor) -> int:
        scores = self.processors(self.ids, logits[None].to(self.ids.device, torch.float32, copy=True))
        if not self.greedy:
            scores = scores + self.noise(0, logits).to(scores.device)
        token = argmax(scores)
        self.ids = torch.cat([self.ids, token[None]], dim=1)
        self.has_stopped = bool(self.criteria(self.ids, None))
        if self.streamer is not None:
            self.streamer.put(token.cpu())
        return int(token)

    def picker(self, logits: Tensor, depths: Sequence[int]) -> Callable[[int], int]:
        return lambda node: self.pick(logits[node])

"""Where the time of a decoding round goes.

    python -m tools.time_round --target=Qwen/Qwen3-8B                   # random weights, no download
    python -m tools.time_round --target_layers=2 --drafter_layers=1 --contexts=[128]    # small enough for a CPU
    python -m tools.time_round --drafter=out                            # real weights

Random weights can time a round, but say nothing of tau or of a speed-up: bench.py measures those. Whole rounds are
timed untouched, and the parts in other rounds, with a wait for the device around each. The bandwidth counts each
weight and the target's cache once, so it overstates a sparse target's.
"""

import importlib.util
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle, islice, pairwise
from pydoc_data.topics import topics
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

import configurator
import ddtree
from checkpoint.config import FULL, SLIDING, DrafterConfig
from common.devices import pick_device
from common.messages import Refusal
from configurator import Settings
from ddtree import generate, needs_drafter
from evaluation.scores import table
from extensions.runner import DraftRunner
from model import Drafter, load_models
from target import Target
from target.decoder import layers_of
from tools.workload import clock, milliseconds, random_target, zlab_drafter

# the models
target: str | None = None  # a hub name or a folder; by default the drafter's, or else Qwen/Qwen3-8B
drafter: str | None = None  # a folder or a hub name; with one, both models have their real weights
target_layers: int | None = None  # keep only this many of a random target's layers
drafter_layers = 5  # of a random drafter
device = "auto"  # auto, cpu, cuda or mps
dtype = "auto"  # auto, float32, bfloat16 or float16
graphs = True  # on CUDA, replay each round as CUDA graphs
compile = False  # also compile one layer of each kind
# the rounds
method = "all"  # where the trees come from, as in sample.py
tree_budget: int | None = None  # nodes; by default 128 for Qwen3-8B, 64 for Qwen3.6-27B and else 16
contexts: list[int] = [512, 5120]  # lengths of the prompt
rounds = 20  # timed for each figure, which is their median

WARM_UP = 4  # rounds, in the first of which graphs are recorded
BUDGETS = {"Qwen/Qwen3-8B": 128, "Qwen/Qwen3.6-27B": 64}
PROBE_ROWS = 2**16  # of the matrix that measures the bandwidth: 1 GiB, which no cache holds


def room(block_size: int, rounds: int) -> int:
    """Tokens enough for all the rounds, if each gains a whole block."""
    return (2 + WARM_UP + rounds) * block_size


def time_round(drafter: Drafter, prompt: list[int], method: str, budget: int, rounds: int) -> float:
    longest = room(max(drafter.config.block_size, budget + 1), rounds)  # lookup can fill the budget with one chain
    passes = generate(drafter.target, drafter, prompt, longest, tree_budget=budget, method=method)
    ends = [clock() for _ in islice(passes, 1 + WARM_UP + rounds)]  # the first is the prompt's
    return median(end - start for start, end in pairwise(ends[WARM_UP:]))


def time_parts(drafter: Drafter, prompt: list[int], method: str, budget: int, rounds: int) -> dict[str, float]:
    times = defaultdict(list)

    def timed(name: str, function: Callable) -> Callable:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = clock()
            result = function(*args, **kwargs)
            times[name].append(clock() - start)
            return result

        return call

    parts: list[Any] = [
        ("draft", DraftRunner, "draft"),  # a method calls one of these two
        ("draft", DraftRunner, "candidates"),
        ("draft and tree", ddtree, "next_tree"),
        ("verify", Target, "verify"),
        ("commit", Target, "commit"),
    ]
    with ExitStack() as stack:
        for name, owner, function in parts:
            stack.enter_context(patch.object(owner, function, timed(name, getattr(owner, function))))
        whole = time_round(drafter, prompt, method, budget, rounds)
    took = {name: median(times[name][-rounds:] or [0]) for name, _, _ in parts}
    return {
        "- draft": took["draft"],
        "- tree building": took["draft and tree"] - took["draft"],
        "- verify": took["verify"],
        "- commit": took["commit"],
        "- pick and walk": whole - took["draft and tree"] - took["verify"] - took["commit"],
        "outside the target's pass, %": 100 - 100 * took["verify"] / whole,
    }


def time_generate(target: Target, prompt: list[int], rounds: int) -> float:
    """A token of transformers' own loop."""
    ids = torch.tensor([prompt], device=target.device)
    with _pass_times(target, rounds) as times:
        target.model.generate(ids, max_new_tokens=room(1, rounds), do_sample=False, eos_token_id=None, pad_token_id=0)
    return median(times)


@contextmanager
def _pass_times(target: Target, rounds: int) -> Iterator[list[float]]:
    """Around another program's loop. Afterwards the list has the times from one pass of the target to the next."""
    starts: list[float] = []
    times: list[float] = []

    def note(*_: Any) -> None:
        starts.append(clock())
        if len(starts) == 2 + WARM_UP + rounds:
            raise StopIteration  # such a loop counts tokens, and cannot be asked for a number of rounds

    with target.model.register_forward_pre_hook(note), suppress(StopIteration):
        yield times
    times += [end - start for start, end in pairwise(starts[1 + WARM_UP :])]


def time_zlab(drafter: Drafter, prompt: list[int], rounds: int) -> float | None:
    """A round of z-lab's loop. It needs the dflash package, and a target with no recurrent layers."""
    target = drafter.target
    if target.is_recurrent or not importlib.util.find_spec("dflash"):
        return None
    from dflash.model import dflash_generate

    theirs = zlab_drafter(drafter).eval()
    ids = torch.tensor([prompt], device=target.device)
    target.head.requires_grad_(True)  # as transformers loads it: PyTorch sends a slice through a frozen head slowly
    with _pass_times(target, rounds) as times:
        dflash_generate(theirs, target.model, ids, room(theirs.block_size, rounds), None)
    target.head.requires_grad_(False)
    return median(times)


def bytes_read(drafter: Drafter, context: int) -> int:
    """What a round cannot avoid reading."""
    target = drafter.target
    heads = [target.head.weight, target.head.weight[: drafter.config.shortlist or None]]  # each model's
    past = [cache.entries[:, :, :context] for cache in target.decoder.attention] + target.decoder.states()
    weights = [*layers_of(target.body).parameters(), *drafter.layers.parameters(), drafter.fc.weight]
    return sum(tensor.nbytes for tensor in (*weights, *heads, *past))


def bytes_a_millisecond(device: torch.device) -> float:
    probe = torch.ones(PROBE_ROWS, 4096, device=device)
    return probe.nbytes / min(milliseconds(probe.sum), milliseconds(lambda: probe @ probe[0]))


def load(settings: Settings) -> Drafter:
    if settings.drafter:
        if target_layers is not None:
            raise Refusal("target_layers cuts a random target, and a real drafter needs all of its own: drop one")
        settings.refuse_unused({"drafter_layers": "a real drafter has its own"})
        return load_models([settings.drafter], settings.target, device, dtype, compile, graphs)[1][0]
    torch.manual_seed(0)
    name = settings.target or "Qwen/Qwen3-8B"
    target = random_target(name, pick_device(device), dtype, target_layers, compile=compile, graphs=graphs)
    shape: dict[str, Any] = dict(layer_types=[FULL] * drafter_layers)  # as in config/dflash.py
    if target.name == "Qwen/Qwen3.6-27B":  # as in config/ddtree.py
        shape = dict(layer_types=[SLIDING] * (drafter_layers - 1) + [FULL], sliding_window=2048, block_size=24)
    with target.device:
        return Drafter(DrafterConfig.for_target(target, **shape), target).to(target.dtype).eval()


def make_prompt(target: Target, length: int) -> list[int]:
    """Real weights get real prose, Python's own manual, so that the trees have their usual shapes."""
    if target.tokenizer is None:
        return torch.randint(target.config.vocab_size, (length,)).tolist()
    return list(islice(cycle(target.tokenizer.encode("\n".join(topics.values()), verbose=False)), length))


def main(settings: Settings) -> None:
    if min(rounds, drafter_layers, min(contexts, default=0)) < 1:
        raise Refusal("rounds, drafter_layers and each of contexts must be 1 or more")
    if not needs_drafter(method):
        raise Refusal(f"method {method} drafts nothing: use all, conditioned, ddtree or chain")
    drafter = load(settings)
    target = drafter.target
    block = drafter.config.block_size
    longest = target.max_length - room(block, rounds)
    if max(contexts) > longest:
        raise Refusal(f"{target.name} has room for a prompt of {longest} tokens: lower contexts or rounds")
    target.stop_ids = []
    budget = BUDGETS.get(target.name, 16) if tree_budget is None else tree_budget
    bandwidth = bytes_a_millisecond(target.device)

    lines: dict[str, dict] = defaultdict(dict)
    for context in sorted(contexts):
        prompt = make_prompt(target, context)
        whole = time_round(drafter, prompt, method, budget, rounds)
        column = {
            f"round of {budget} nodes, ms": whole,
            **time_parts(drafter, prompt, method, budget, rounds),
            "of the bandwidth, %": 100 * bytes_read(drafter, context) / whole / bandwidth,
            "our plain step, ms": time_round(drafter, prompt, "plain", 0, rounds),
            f"our chain of {block - 1}, ms": time_round(drafter, prompt, "chain", budget, rounds),
            f"z-lab's chain of {block - 1}, ms": time_zlab(drafter, prompt, rounds),
        }
        for name, value in column.items():
            lines[name] |= {"": name, f"context {context}": value}
    weights = "real" if settings.drafter else "random"
    print(f"{target.name}, {target.config.num_hidden_layers} layers, {weights} weights, {target.dtype}")
    print(f"On {target.device}, graphs={target.graphs.on}, compile={compile}, at {bandwidth / 1e6:,.1f} GB/s\n")
    print(table(list(lines.values())))


if __name__ == "__main__":
    configurator.run(main, globals())

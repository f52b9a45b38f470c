"""Where the time goes, in a training step and in a decoding round. `make gpu` runs this.

    python -m tools.timing                                      # the largest recipe that fits the GPU
    python -m tools.timing config/dflash.py --ranks=8           # one GPU's share of a step, without the network
    python -m tools.timing config/cpu.py --contexts=[128]

Takes train.py's config files and settings. The weights and the tokens are random, and only a config.json is read.
Random weights can time a round, but say nothing of tau or of a speed-up: bench.py measures those.
"""

import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice, pairwise
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
import transformers

import configurator
import ddtree
from common.devices import pick_device, release_memory
from common.messages import Refusal
from configurator import Settings
from evaluation.scores import table
from fast import attention
from model import Drafter
from target import Target
from target.deltanet import Backlog
from tools.dry_run import GIB, forecast
from tools.workload import (
    Step,
    check_made_up_run,
    clock,
    full_batch,
    made_up_row,
    milliseconds,
    random_target,
    zlab_drafter,
)
from training.setup import training_dtype
from training.state import saved_settings

ranks = 1  # hold one rank's share of the optimiser
target_layers: int | None = None  # keep only this many of the target's layers
tree_budget = 64  # nodes in the timed tree
contexts: list[int] = [128, 8192]  # lengths of the prompt before the timed rounds
rounds = 10  # timed for each figure, which is their median

WARM_UP = 4  # rounds, in the first of which graphs are recorded
UNSPLIT = "graphs, keys not split"  # by SDPA alone, without fast/attention.py
CUDA_MODES = {
    "eager": dict(graphs=False),
    "graphs": dict(graphs=True),
    UNSPLIT: dict(graphs=True),
    "compile": dict(graphs=True, compile=True),
}
RECIPES = {  # by the GiB that they need
    78: "config/ddtree.py --ranks=8",
    22: "config/gpu24.py",
    0: "config/gpu24.py --target_layers=4 --target_layer_ids=[0,1,2] --layers=1 --write_batch_size=8",
}


def recipe_for_gpu() -> list[str]:
    has_gpu = torch.accelerator.current_accelerator(check_available=True) == torch.device("cuda")
    memory = torch.cuda.get_device_properties().total_memory if has_gpu else 0
    return next(recipe for needed, recipe in RECIPES.items() if memory >= needed * GIB).split()


# ---------------------------------------------------------------------------------------------------------------------
# Training


def time_training(target: Target, settings: Settings) -> tuple[list[dict], Drafter]:
    """A line for each phase of a run, and the drafter. On CUDA, the dry run's forecast stands beside each phase."""
    on_cuda = target.device.type == "cuda"
    forecasts = forecast(settings, target_layers) if on_cuda else {}
    lines = []

    def note(phase: str, took: float) -> None:
        line = {"training": phase, "ms": took}
        if on_cuda:
            line["peak, GiB"] = torch.cuda.max_memory_allocated() / GIB
            torch.cuda.reset_peak_memory_stats()
        if phase in forecasts:
            line["H100's floor, ms"] = forecasts[phase]["nanoseconds"] / 1e6
            line["forecast, GiB"] = forecasts[phase]["peak"] / GIB
        lines.append(line)

    batch = full_batch(target, settings)
    note("writing a token", milliseconds(batch.step, Backlog.LENGTH))
    del batch
    release_memory()

    step = Step(target, settings)
    row = made_up_row(target, settings)
    note("the update", milliseconds(step.update))
    note("the target's pass", milliseconds(partial(step.states, row)))
    note("drafter and losses", milliseconds(partial(step.learn, row, step.states(row))))
    step.drafter.zero_grad()
    return lines, step.drafter.eval()


# ---------------------------------------------------------------------------------------------------------------------
# Decoding


def room(tokens_a_round: int) -> int:
    """Tokens enough for all the rounds."""
    return (2 + WARM_UP + rounds) * tokens_a_round


def time_round(drafter: Drafter, prompt: list[int], method: str, budget: int) -> float:
    longest = room(max(drafter.config.block_size, budget + 1))  # lookup can fill the budget with one chain
    passes = ddtree.generate(drafter.target, drafter, prompt, longest, tree_budget=budget, method=method)
    ends = [clock() for _ in islice(passes, 1 + WARM_UP + rounds)]  # the first is the prompt's
    return median(end - start for start, end in pairwise(ends[WARM_UP:]))


def time_parts(drafter: Drafter, prompt: list[int], method: str, budget: int) -> dict[str, float]:
    """These rounds wait for the device around each part, so the parts can add up to more than a round left alone."""
    times = defaultdict(list)

    def timed(part: str, function: Callable) -> Callable:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = clock()
            result = function(*args, **kwargs)
            times[part].append(clock() - start)
            return result

        return call

    with (
        patch.object(ddtree, "next_tree", timed("- draft and tree", ddtree.next_tree)),
        patch.object(Target, "verify", timed("- verify", Target.verify)),
        patch.object(Target, "commit", timed("- commit", Target.commit)),
    ):
        whole = time_round(drafter, prompt, method, budget)
    parts = {part: median(each[-rounds:]) for part, each in times.items()}
    return parts | {"- pick and walk": whole - sum(parts.values())}


@contextmanager
def pass_times(target: Target) -> Iterator[list[float]]:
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


def time_generate(target: Target, prompt: list[int]) -> float:
    """A token of transformers' own loop."""
    ids = torch.tensor([prompt], device=target.device)
    with pass_times(target) as times:
        target.model.generate(ids, max_new_tokens=room(1), do_sample=False, eos_token_id=None, pad_token_id=0)
    return median(times)


def time_zlab(drafter: Drafter, prompt: list[int]) -> float | None:
    """A round of z-lab's loop. It needs the dflash package, and a target with no recurrent layers."""
    target = drafter.target
    if target.is_recurrent or not importlib.util.find_spec("dflash"):
        return None
    from dflash.model import dflash_generate

    theirs = zlab_drafter(drafter).eval()
    ids = torch.tensor([prompt], device=target.device)
    target.head.requires_grad_(True)  # as transformers loads it: PyTorch sends a slice through a frozen head slowly
    with pass_times(target) as times:
        dflash_generate(theirs, target.model, ids, room(theirs.block_size), None)
    target.head.requires_grad_(False)
    return median(times)


def time_decoding(drafter: Drafter, context: int, settings: Settings) -> list[dict]:
    """Milliseconds for a plain token, a chain and a tree: ours in each mode, beside the two loops that people have."""
    base = drafter.target
    prompt = torch.randint(base.config.vocab_size, (context,)).tolist()
    modes = CUDA_MODES if base.device.type == "cuda" else {"ours": dict(kernel=settings.kernel)}
    token = "a plain token"
    chain = f"a chain of {drafter.config.block_size - 1}"
    tree = f"a tree of {tree_budget} nodes"

    lines: dict[str, dict] = defaultdict(dict)
    for mode, options in modes.items():
        drafter.target = Target(base.model, **options)
        drafter.target.stop_ids = []
        with patch.object(attention, "ENOUGH_BLOCKS", 0 if mode == UNSPLIT else attention.ENOUGH_BLOCKS):
            column = {
                token: time_round(drafter, prompt, "plain", 0),
                chain: time_round(drafter, prompt, "chain", drafter.config.block_size - 1),
                tree: time_round(drafter, prompt, "all", tree_budget),
                **time_parts(drafter, prompt, "all", tree_budget),
            }
        fell_back = options.get("graphs") and drafter.target.graphs.told  # a reason why there are no graphs
        heading = f"{mode}, fell back to eager" if fell_back else mode
        for name, took in column.items():
            lines[name][heading] = took
        drafter.target = base
        release_memory()
    lines[token]["transformers' generate"] = time_generate(base, prompt)
    lines[chain]["z-lab's loop"] = time_zlab(drafter, prompt)
    return [{f"ms, after {context:,} tokens": name} | line for name, line in lines.items()]


def main(settings: Settings) -> None:
    check_made_up_run(settings)
    settings.refuse_unused(dict.fromkeys(("data", "eval_data", "server"), "the tokens are random"))
    settings.refuse_unused({"graphs": "CUDA is timed with and without them"})
    if min(rounds, tree_budget, min(contexts, default=0)) < 1:
        raise Refusal("rounds, tree_budget and each of contexts must be 1 or more")
    device = pick_device(settings.device)
    target = random_target(settings.target, device, training_dtype(settings.dtype, device), target_layers)
    longest = target.max_length - room(settings.block_size or 16)
    if max(contexts) > longest:
        raise Refusal(f"{target.name} has room for a prompt of {longest} tokens: lower contexts or rounds")

    hardware = torch.cuda.get_device_name() if device.type == "cuda" else device.type
    fla = "with fla" if importlib.util.find_spec("fla") else "without fla"
    print(f"{hardware}, torch {torch.__version__}, transformers {transformers.__version__}, {fla}")
    print(f"{' '.join(sys.argv[1:])}, {target.dtype}, random weights\n")
    lines, drafter = time_training(target, settings)
    print(table(lines), flush=True)
    release_memory()
    for context in contexts:
        print(table(time_decoding(drafter, context, settings)), flush=True)


if __name__ == "__main__":
    if all(argument.startswith("-") for argument in sys.argv[1:]):
        sys.argv[1:1] = recipe_for_gpu()
    configurator.run(main, globals(), also="train.py", stored=saved_settings, spare="target_layers or contexts")

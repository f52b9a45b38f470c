"""`make gpu`: run the CUDA tests, time the real shapes on random weights, and print one table to send us.

It downloads nothing, and takes train.py's config files and settings. With no config file, it times the largest recipe
that fits the GPU.
"""

import importlib.util
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch
import transformers

import configurator
from common.devices import pick_device, release_memory
from common.messages import Refusal
from configurator import Settings
from evaluation.scores import table
from model import Drafter
from target import Target
from target.deltanet import Backlog
from tools.dry_run import GIB, forecast
from tools.time_round import make_prompt, time_generate, time_round, time_zlab
from tools.workload import Step, check_made_up_run, full_batch, made_up_row, milliseconds, random_target
from training.state import saved_settings

ranks = 1  # hold one rank's share of the optimiser
target_layers: int | None = None  # keep only this many of the target's layers
tests: str | None = "tests/test_cuda.py"  # for pytest

ROUNDS = 10
MODES = {
    "eager": dict(graphs=False),
    "graphs": dict(graphs=True),
    "compile": dict(graphs=True, compile=True),
}
RECIPES = {  # by the GiB that they need
    78: "config/ddtree.py --ranks=8",
    22: "config/gpu24.py",
    0: "config/gpu24.py --target_layers=4 --target_layer_ids=[0,1,2] --layers=1 --write_batch_size=8",
}


def has_gpu() -> bool:
    return torch.accelerator.current_accelerator(check_available=True) == torch.device("cuda")


def recipe_for_gpu() -> list[str]:
    memory = torch.cuda.get_device_properties().total_memory if has_gpu() else 0
    return next(recipe for needed, recipe in RECIPES.items() if memory >= needed * GIB).split()


def time_decoders(drafter: Drafter, prompt: list[int]) -> list[dict]:
    """Milliseconds for a plain token, a chain and a tree: ours in each mode, beside the two loops that people have."""
    base = drafter.target
    block = f"a chain of {drafter.config.block_size - 1}"
    work = {"a plain token": ("plain", 0), block: ("chain", 0), "a tree of 64 nodes": ("all", 64)}
    lines: dict[str, dict] = {name: {"ms": name} for name in work}
    for mode, options in MODES.items():
        drafter.target = Target(base.model, **options)
        drafter.target.stop_ids = []
        for name, (method, budget) in work.items():
            lines[name][mode] = time_round(drafter, prompt, method, budget, ROUNDS)
            if drafter.target.graphs.told:  # a reason why the target or the drafter has no graphs
                lines[name][mode] = f"{lines[name][mode]:.2f}, fell back to eager"
        drafter.target = base
        release_memory()
    lines["a plain token"]["transformers' generate"] = time_generate(base, prompt, ROUNDS)
    lines[block]["z-lab's loop"] = time_zlab(drafter, prompt, ROUNDS)
    return list(lines.values())


def main(settings: Settings) -> None:
    if not has_gpu():
        raise Refusal("PyTorch sees no CUDA GPU: check the driver with nvidia-smi, or see `python -m tools.dry_run -h`")
    check_made_up_run(settings)
    if settings.device != "cuda":
        settings.refuse_unused({"device": "this report is on CUDA"})
    verdict = "not run"
    if tests:  # first, and in a process of their own, which gives the GPU back
        pytest = [sys.executable, "-m", "pytest", "-q", tests]
        output = subprocess.run(pytest, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True).stdout
        print(output, file=sys.stderr)
        verdict = (output.strip().splitlines() or ["pytest did not start"])[-1]
    floors = forecast(settings, target_layers)
    lines = []
    target = random_target(settings.target, pick_device("cuda"), settings.dtype, target_layers)

    def note(name: str, took: float) -> None:
        line = {"": name, "ms": took, "peak, GiB": torch.cuda.max_memory_allocated() / GIB}
        if name in floors:
            line |= {"H100's floor, ms": floors[name]["nanoseconds"] / 1e6, "forecast, GiB": floors[name]["peak"] / GIB}
        lines.append(line)
        torch.cuda.reset_peak_memory_stats()

    batch = full_batch(target, settings)
    note("writing a token", milliseconds(batch.step, Backlog.LENGTH))
    del batch
    release_memory()
    step = Step(target, settings)
    row = made_up_row(target, settings)
    note("the update", milliseconds(step.update))
    note("the target's pass", milliseconds(partial(step.states, row)))
    note("drafter and losses", milliseconds(partial(step.learn, row, step.states(row))))
    drafter = step.drafter.eval()
    drafter.zero_grad()
    del step
    release_memory()
    decoders = time_decoders(drafter, make_prompt(target, min(512, row.input_ids.numel())))

    fla = "with fla" if importlib.util.find_spec("fla") else "without fla"
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}, {fla}")
    print(f"{' '.join(sys.argv[1:])}, {target.dtype}, random weights\nCUDA tests: {verdict}\n")
    print(table(lines), table(decoders), sep="\n")


if __name__ == "__main__":
    if all(argument.startswith("-") for argument in sys.argv[1:]):
        sys.argv[1:1] = recipe_for_gpu()
    configurator.run(main, globals(), also="train.py", stored=saved_settings, spare="target_layers")

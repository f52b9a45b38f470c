"""A fork adds a head: one field, one setting, and its own code. Whatever it adds is trained, saved and resumed."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from defaults import PLAIN
from safetensors.torch import load_file
from scripts import ROOT, TINY, flags, run, state
from tiny import save_target

HEAD = """

class Head(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.down = nn.Linear(config.hidden_size, config.markov_rank)
        self.up = nn.Linear(config.markov_rank, config.hidden_size)
        self.tied = self.up
        self.slots = nn.Embedding(config.block_size, config.hidden_size)
        self.sometimes = nn.Parameter(torch.zeros(()))
        self.never = nn.Parameter(torch.ones(3))
        self.frozen = nn.Parameter(torch.rand(3), requires_grad=False)
        self.register_buffer("calls", torch.tensor(1001))
        self.register_buffer("mean", torch.zeros(config.hidden_size))
        self.register_buffer("ramp", torch.linspace(0, 1, config.hidden_size), persistent=False)

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.mean.lerp_(x.detach().mean((0, 1)), 0.1)
            if self.calls % 3 == 0:
                x = x * (1 + self.sometimes)
        change = self.up(F.dropout(self.down(x - self.mean), 0.5, self.training)) + self.slots.weight[: x.shape[1]]
        return x + 0.1 * self.ramp * change


class Drafter(Drafter):
    def __init__(self, config, target):
        super().__init__(config, target)
        if config.markov_rank:
            self.head = Head(config)
            self.norm.register_forward_hook(lambda module, inputs, output: self.head(output))
"""
# Runs train.py several times in one process. With --stop, a run is stopped after its second step.
DRIVER = """
import json, runpy, signal, sys
import torch.distributed
from training.log import Log

torch.distributed.destroy_process_group = lambda: None
start = torch.distributed.init_process_group
torch.distributed.init_process_group = lambda *a, **k: torch.distributed.is_initialized() or start(*a, **k)
log_step = Log.step
for arguments in json.loads(sys.argv[1]):
    def log_and_stop(log, *step):
        log_step(log, *step)
        if "--stop" in arguments and log.progress.step == 1 and log.path.parent.name != ".trial":
            signal.raise_signal(signal.SIGTERM)
    Log.step = log_and_stop
    sys.argv = ["train.py", *(each for each in arguments if each != "--stop")]
    try:
        runpy.run_path("train.py", run_name="__main__")
    except SystemExit as end:
        print("ended with", end.code, file=sys.stderr)
"""


def insert(file, before, line):
    source = file.read_text(encoding="utf-8")
    assert before in source
    file.write_text(source.replace(before, f"{line}\n{before}", 1), encoding="utf-8")


@pytest.fixture(scope="module")
def fork(tmp_path_factory):
    """A copy of the project with the head in it, and a run from before the head was added."""
    folder = tmp_path_factory.mktemp("fork")
    for path in (*ROOT.glob("*.py"), *ROOT.glob("[!.]*/*.py")):
        (folder / path.relative_to(ROOT)).parent.mkdir(exist_ok=True)
        shutil.copy(path, folder / path.relative_to(ROOT))
    insert(folder / "checkpoint/config.py", "    selector_rank: int", "    markov_rank: int = 0")
    insert(folder / "train.py", "# the loss", "markov_rank = 4")
    with (folder / "model.py").open("a") as file:
        file.write(HEAD)
    (folder / "driver.py").write_text(DRIVER)

    rows = [{"prompt": f"Count to {n}.", "completion": " ".join(map(str, range(n)))} for n in range(3, 17)]
    (folder / "chats.json").write_text(json.dumps(rows))
    settings = (
        PLAIN | TINY | dict(target=save_target(folder / "t"), data=folder / "chats.json", max_iters=4, eval_interval=4)
    )
    run("train.py", **settings, out_dir=folder / "before")
    return folder, settings


def in_fork(folder, ranks, *commands):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc_per_node={ranks}"]
    command = [sys.executable, *(launcher if ranks > 1 else []), "driver.py", json.dumps(commands)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(folder)}
    ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=400)
    assert ended.returncode == 0, ended.stderr
    return ended.stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_head_is_added_to_a_drafter_trained_saved_and_resumed(fork, ranks):
    folder, settings = fork
    whole, broken = folder / f"whole{ranks}", folder / f"broken{ranks}"
    tuning = flags(**settings | dict(dtype="bfloat16", optimizer="muon"), init_from="before")
    resume = flags(init_from="resume", out_dir=broken)
    commands = [[*tuning, f"--out_dir={whole}"], [*tuning, f"--out_dir={broken}", "--stop"], resume]
    if ranks == 1:
        commands += [[*resume, "--markov_rank=8"], flags(init_from="resume", out_dir="before", max_iters=5)]
    said = in_fork(folder, ranks, *commands)

    assert "start fresh: head.sometimes, head.never" in said and "Saved at step 2" in said
    torch.testing.assert_close(state(broken), state(whole), atol=0, rtol=0)
    saved = load_file(whole / "drafter/model.safetensors")
    assert json.loads((whole / "drafter/config.json").read_text())["markov_rank"] == 4
    assert saved["head.calls"] == 1001 + 4 * -(-TINY["rows_per_step"] // ranks) and saved["head.mean"].any()
    assert saved["head.sometimes"] != 0 and state(whole)["head.slots.weight/exp_avg"].any()
    if ranks == 1:
        assert said.count("ended with") == 2 and "markov_rank cannot change within a run: keep it at 4" in said
        assert state(folder / "before")["norm.weight/step"] == 5 and "head.never/weight" not in state(folder / "before")

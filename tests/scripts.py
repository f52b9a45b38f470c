"""Running the scripts as users do: in this process where that will do, as starting Python takes seconds."""

import json
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from training.log import Log

ROOT = Path(__file__).parents[1]
TINY = dict(
    device="cpu", dtype="float32", layers=2, sliding_layers=1, sliding_window=16, block_size=4, row_length=96,
    rows_per_step=3, max_anchors=12, chunk_anchors=5, eval_prompts=2, eval_tokens=8, learning_rate=3e-3,
)  # fmt: skip


def downloaded(name):
    """Skips the test if the hub cannot be reached. A model that is there and does not load is a failure."""
    try:
        hf_hub_download(name, "model.safetensors")
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    return name


def flags(**settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def run(script, *files, **settings):
    with patch.object(sys, "argv", [script, *files, *flags(**settings)]):
        runpy.run_path(str(ROOT / script), run_name="__main__")


def torchrun(nodes, ranks, *files, **settings):
    """train.py under one launcher a node, all on loopback. Returns what they wrote to stderr."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = flags(nnodes=nodes, nproc_per_node=ranks, master_addr="127.0.0.1", master_port=free.getsockname()[1])
    start = [sys.executable, "-m", "torch.distributed.run", *meeting]
    script = [ROOT / "train.py", *files, *flags(**settings)]
    options = dict(env=os.environ | {"OMP_NUM_THREADS": "1"}, stderr=subprocess.PIPE, text=True)
    launchers = [subprocess.Popen([*start, f"--node_rank={node}", *script], **options) for node in range(nodes)]
    try:
        output = "".join(launcher.communicate(timeout=400)[1] for launcher in launchers)
    finally:
        for launcher in launchers:
            launcher.terminate()
    assert not any(launcher.returncode for launcher in launchers), output
    return output


def state(out_dir):
    """The fp32 weights and the optimiser's state."""
    folder = out_dir / "state" / json.loads((out_dir / "state" / "progress.json").read_text())["folder"]
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def log_lines(out_dir):
    return [json.loads(line) for line in (out_dir / "log.jsonl").read_text().splitlines()]


def log(out_dir):
    """The evaluations."""
    return [line for line in log_lines(out_dir) if "tau_tree" in line]


def after_steps(monkeypatch, steps, action):
    """Call `action` after that step's update, before any evaluation. A signal that it sends stops the next step."""
    log_step = Log.step

    def hooked(self, *arguments):
        log_step(self, *arguments)
        if self.progress.step == steps and self.path.parent.name != ".trial":
            action()

    monkeypatch.setattr(Log, "step", hooked)
